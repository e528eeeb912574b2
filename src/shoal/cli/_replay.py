from pathlib import Path
from typing import Annotated

import typer

from shoal._names import Names
from shoal.cli._findings import say
from shoal.cli._outputs import FINDING
from shoal.errors import UsageError


def replay(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="A SHOAL_TRACE folder, or one of flight-recorder dumps.")
    ],
    hang: Annotated[
        bool, typer.Option("--hang", help="Force the order of a potential deadlock, not the recorded one.")
    ] = False,
    backend: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="gloo or shoal. By default the recorded one, or else gloo."),
    ] = None,
    stall_after: Annotated[
        float,
        typer.Option(min=0.1, metavar="SECONDS", help="It is stuck once no rank has moved for this long."),
    ] = 5.0,
) -> None:
    """Issue a trace's communication again on local ranks, with dummy tensors. Exit 3 if it gets stuck."""
    from shoal.diagnose import Fact, as_recorded, facts_of, to_a_hang
    from shoal.report import fact_lines
    from shoal.trace import open_trace

    backend = backend and Names(("gloo", "shoal")).get(backend, "--backend")
    trace = open_trace([folder])
    backend = backend or (
        "shoal" if {group.backend for group in trace.groups.values()} == {"shoal"} else "gloo"
    )
    strands = to_a_hang(trace) if hang else as_recorded(trace)
    if strands is None:
        raise UsageError(
            "--hang: this trace has no potential deadlock; a hang that happened is replayed without it"
        )
    from shoal.diagnose import replay

    outcome = replay(trace, strands, backend, stall_after)
    facts = [Fact(ranks=[rank], text=text) for rank, text in sorted(outcome.errors.items())]
    facts += facts_of(trace, outcome.waits, "stopped in" if facts else "waits in")
    result = "failed" if outcome.errors else "is stuck" if facts else "finished"
    summary = f"shoal: the replay on {backend} {result} after {outcome.issued} calls of {trace.size} ranks"
    say([summary, *fact_lines(facts), *(f"  Note: {note}" for note in trace.all_notes)])
    if facts:
        raise typer.Exit(FINDING)
