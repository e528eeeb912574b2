import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shoal.cli._findings import As, Files, Html, Json, Perfetto, StallAfter, backend_named, say
from shoal.cli._outputs import FINDING
from shoal.errors import UsageError

if TYPE_CHECKING:
    from shoal.diagnose import Finding
    from shoal.trace import Trace

_MAX_STEPS = 200


def _steps(trace: "Trace", found: "Finding", backend: str | None) -> Iterator[str]:
    from shoal.diagnose import as_recorded, steps_of, to_a_hang
    from shoal.report import fact_lines

    strands = to_a_hang(trace, backend) if found.verdict == "potential_deadlock" else None
    for title, facts in steps_of(trace, strands or as_recorded(trace), _MAX_STEPS):
        yield title
        yield from fact_lines(facts)


def diagnose(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="A SHOAL_TRACE folder, or flight-recorder dumps.")
    ],
    json: Json = None,
    html: Html = None,
    perfetto: Perfetto = None,
    backend: As = None,
    replay: Annotated[
        bool, typer.Option("--replay", help="First list the steps that lead to the stuck state.")
    ] = False,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep looking until there is a finding, or the job ends.")
    ] = False,
    stall_after: StallAfter = 300.0,
) -> None:
    """Say from its trace why a job is or was stuck: which rank, and which line. Exit 3 on a finding."""
    from shoal.diagnose import Follower, Live, is_running
    from shoal.diagnose import diagnose as diagnose_trace
    from shoal.report import finding_lines
    from shoal.trace import files_among, open_trace

    backend, files = backend_named(backend), Files(json, html, perfetto)
    files.check(files_among(paths))
    if follow and (paths[1:] or not paths[0].is_dir()):
        raise UsageError("--follow takes one folder")
    found = Follower(paths[0], stall_after).follow() if follow else None
    trace = open_trace(paths)
    if not found:
        live = Live(time.time_ns(), stall_after) if is_running(trace) else None
        found = diagnose_trace(trace, live, backend)
        found.notes += [
            f"the job is still running, and a wait counts as a stall after {stall_after:g} s"
        ] * bool(live)
    files.write(found, trace)
    say([*(_steps(trace, found, backend) if replay else ()), *finding_lines(found)])
    if found.verdict != "ok":
        raise typer.Exit(FINDING)
