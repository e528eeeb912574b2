"""The `shoal reproduce` command."""

from pathlib import Path
from typing import Annotated

import typer

from shoal import diagnose, report
from shoal._names import Names
from shoal.cli._findings import StallAfter
from shoal.cli._outputs import FINDING, argument, option, print_lines
from shoal.errors import UsageError

_HANG_HELP = "Force the order of a potential deadlock, not the recorded order."
_BACKEND_HELP = "Run on gloo or shoal. Default: shoal if the job used it, else gloo."


def reproduce(
    folder: Annotated[Path, argument("DIR", "A SHOAL_TRACE folder, or a folder of flight-recorder dumps.")],
    hang: Annotated[bool, option("--hang", None, _HANG_HELP)] = False,
    backend: Annotated[str | None, option("--backend", "NAME", _BACKEND_HELP)] = None,
    stall_after: StallAfter = 5.0,
) -> None:
    """Reproduce a hang: issue a trace's calls on local ranks, with dummy tensors. Exit 3 if they get stuck."""
    from shoal.trace import open_trace

    backend = backend and Names(("gloo", "shoal")).get(backend, "--backend")
    trace = open_trace([folder])
    job_backends = {group.backend for group in trace.groups.values()}
    backend = backend or ("shoal" if job_backends == {"shoal"} else "gloo")
    graph = diagnose.hanging_order(trace) if hang else diagnose.recorded_order(trace)
    if graph is None:
        raise UsageError(
            "this trace has no potential deadlock; to reproduce a recorded hang, leave out --hang"
        )
    result, calls, facts = diagnose.reproduce(trace, graph, backend, stall_after)
    summary = f"shoal: the reproduction on {backend} {result} after {calls} calls of {trace.size} ranks"
    print_lines([summary, *report.fact_lines(facts), *(f"  Note: {note}" for note in trace.all_notes)])
    if facts:
        raise typer.Exit(FINDING)
