"""The `shoal reproduce` command."""

from pathlib import Path
from typing import Annotated

import typer

from shoal._names import Names
from shoal.cli._findings import StallAfter, print_lines
from shoal.cli._outputs import FINDING
from shoal.errors import UsageError


def reproduce(
    folder: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="A SHOAL_TRACE folder, or a folder of flight-recorder dumps."),
    ],
    hang: Annotated[
        bool, typer.Option("--hang", help="Force the order of a potential deadlock, not the recorded order.")
    ] = False,
    backend: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Run on gloo or shoal. Default: shoal if the job used it, else gloo."
        ),
    ] = None,
    stall_after: StallAfter = 5.0,
) -> None:
    """Reproduce a hang: issue a trace's calls on local ranks, with dummy tensors. Exit 3 if they get stuck."""
    from shoal import diagnose
    from shoal.report import fact_lines
    from shoal.trace import open_trace

    backend = backend and Names(("gloo", "shoal")).get(backend, "--backend")
    trace = open_trace([folder])
    backend = backend or ("shoal" if {one.backend for one in trace.groups.values()} == {"shoal"} else "gloo")
    graph = diagnose.hanging_order(trace) if hang else diagnose.recorded_order(trace)
    if graph is None:
        raise UsageError(
            "this trace has no potential deadlock; to reproduce a recorded hang, leave out --hang"
        )
    result, calls, facts = diagnose.reproduce(trace, graph, backend, stall_after)
    summary = f"shoal: the reproduction on {backend} {result} after {calls} calls of {trace.size} ranks"
    print_lines([summary, *fact_lines(facts), *(f"  Note: {note}" for note in trace.all_notes)])
    if facts:
        raise typer.Exit(FINDING)
