"""The one way through a trace that a replay takes, and its steps in words."""

from collections.abc import Iterator
from itertools import groupby

from shoal.diagnose._finding import Fact, folded
from shoal.diagnose._machine import Clash, LoggingMachine
from shoal.diagnose._potential import search_for_a_hang, waits_of
from shoal.diagnose._program import MAX_EVENTS, Operation, Strand, fix_choices, program_of
from shoal.diagnose._wording import describe
from shoal.errors import UsageError
from shoal.trace import Trace


def _check_size(trace: Trace) -> None:
    if trace.events > MAX_EVENTS:
        raise UsageError(f"the trace has {trace.events} events, and a replay takes at most {MAX_EVENTS}")


def as_recorded(trace: Trace) -> list[Strand]:
    _check_size(trace)
    fix_choices(strands := program_of(trace, with_unfinished=True))
    return strands


def to_a_hang(trace: Trace, backend: str | None = None) -> list[Strand] | None:
    """Of a run that finished."""
    hang = search_for_a_hang(trace, backend, [])
    return hang.as_program() if hang else None


def facts_of(trace: Trace, operations: list[Operation] | tuple[Operation, ...], verb: str) -> list[Fact]:
    facts = []
    for operation in operations:
        call = (
            operation.call
            if operation.call.is_collective or not operation.call.group
            else operation.call.with_peer(operation.peer)
        )
        facts.append(Fact(ranks=[operation.rank], text=f"{verb} {describe(trace, call)}", site=call.site))
    return folded(facts)


def steps_of(trace: Trace, strands: list[Strand], most: int) -> Iterator[tuple[str, list[Fact]]]:
    """The latest matches in turn, repeats as one, and then what is left."""
    machine, clash = LoggingMachine(strands, trace.groups), None
    try:
        machine.run()
    except Clash as error:
        clash = error
    alike = groupby(machine.matches, key=lambda match: {(one.rank, id(one.call), one.peer) for one in match})
    runs = [list(matches) for _, matches in alike]
    if done := sum(map(len, runs[:-most])):
        yield f"steps 1-{done} are left out", []
    for run in runs[-most:]:
        yield (
            f"steps {done + 1}-{done + len(run)}" if run[1:] else f"step {done + 1}",
            facts_of(trace, run[0], "gets through"),
        )
        done += len(run)
    if clash:
        yield "stuck", facts_of(trace, clash.operations, "clashes with")
        return
    waits = waits_of(machine)
    # Nobody was seen to wait for a call from C++.
    for rank in set(trace.ranks) - {operation.rank for operation in waits}:
        unseen = [operation for operation in machine.pending(rank) if operation.call.role == "native"]
        waits += sorted(unseen, key=lambda operation: operation.serial)[:1]
    yield ("stuck", facts_of(trace, waits, "waits in")) if waits else ("end: no rank waits", [])
