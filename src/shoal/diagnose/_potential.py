"""Looks for another order of threads, or another matching of receives, in which a finished run would hang."""

from dataclasses import dataclass

from shoal.diagnose._finding import Fact, Finding, finding
from shoal.diagnose._machine import Choice, Clash, Machine
from shoal.diagnose._program import MAX_EVENTS, Operation, Strand, fix_choices, program_of
from shoal.diagnose._rules import RULES
from shoal.diagnose._wording import describe
from shoal.trace import ANY_SOURCE, Trace

MAX_WORK = 3_000_000
_MAX_CHOICES_TOLD = 3
_SENDERS = "a receive from any source can take another sender"
_THREADS = "threads can make their calls in another order"
_RULES = "its calls would pair up or queue otherwise"
_REFUSAL = "it has no receive from any source"
_FIXES = {
    _SENDERS: "Name the sender, or give the kinds of message different tags.",
    _THREADS: "Give each thread a group of its own, or order the threads' calls.",
    _RULES: "Issue calls in one order on all ranks, also asynchronous ones, and batch messages that cross.",
    _REFUSAL: "Name the sender.",
}


@dataclass(frozen=True)
class _Path:
    choice: Choice
    before: "_Path | None"


@dataclass
class Hang:
    machine: Machine  # as it stands then
    choices: list[Choice]
    clash: Clash | None

    def as_program(self) -> list[Strand]:
        """One that has no other way to run."""
        order = [choice.operation for choice in self.choices if not choice.send]
        senders = {choice.operation: choice.send.rank for choice in self.choices if choice.send}
        fix_choices(self.machine.strands, order, senders)
        return self.machine.strands


def _hang(machine: Machine, path: _Path | None, clash: Clash | None) -> Hang:
    choices = []
    while path:
        choices.append(path.choice)
        path = path.before
    return Hang(machine, choices[::-1], clash)


def _search(strands: list[Strand], trace: Trace, notes: list[str]) -> Hang | None:
    stack: list[tuple[Machine, _Path | None]] = [(Machine(strands, trace.groups), None)]
    seen: set[int] = set()
    work = 0
    while stack:
        parent, path = stack.pop()
        machine = parent.copy()
        machine.work = work + 20 + 4 * len(strands)
        try:
            if path:
                machine.choose(path.choice)
            machine.run(MAX_WORK)
        except Clash as clash:
            return _hang(machine, path, clash)
        if (work := machine.work) >= MAX_WORK:
            notes.append(
                f"the search of other orders was cut short after {len(seen)} states, with no hang found"
            )
            return None
        if not machine.blocked() or (state := machine.state()) in seen:
            continue
        seen.add(state)
        if not (choices := machine.choices()):
            return _hang(machine, path, None)
        stack += [(machine, _Path(choice, path)) for choice in choices]
    return None


def _has_choices(trace: Trace) -> bool:
    calls = (call for rank in trace.ranks.values() for call in rank.calls)
    return any(call.is_any_source or (call.thread and call.channel) for call in calls)


def search_for_a_hang(trace: Trace, backend: str | None, notes: list[str]) -> Hang | None:
    if trace.from_dumps or len(trace.ranks) < trace.size or not (backend or _has_choices(trace)):
        notes += [f"it was not judged as {backend}: that takes Shoal's trace of every rank"] * bool(backend)
        return None
    ranks = trace.ranks.values()
    if not all(rank.has_finished for rank in ranks):
        notes.append("other orders were not searched, since the run did not finish")
        return None
    if any(rank.first_serial for rank in ranks) or trace.events > MAX_EVENTS:
        notes.append(
            f"other orders were not searched: that takes a whole trace of at most {MAX_EVENTS} events"
        )
        return None
    strands = program_of(trace, RULES[backend] if backend else None)
    operations = (step.operation for strand in strands for step in strand.steps)
    if any(operation.call.is_any_source and operation.peer != ANY_SOURCE for operation in operations):
        notes.append("other senders were not tried where the calls after a receive depend on its message")
    return _search(strands, trace, notes)


def waits_of(machine: Machine) -> list[Operation]:
    """What each thread is held up by, unless that is another thread."""
    steps = [step for step in machine.blocked() if machine.at[step.strand] >= step.steps]
    return [(step.kind == "post" and machine.held_up_by(step.operation)) or step.operation for step in steps]


def report(trace: Trace, hang: Hang, backend: str | None) -> Finding:
    def fact(operation: Operation, text: str) -> Fact:
        call, peer = operation.call, hang.machine.peer(operation)
        call = call.with_peer(peer) if operation.follows else call
        waits_for = hang.machine.needs(operation) if "for ever" in text else []
        return Fact(
            ranks=[operation.rank],
            text=f"{text} {describe(trace, call)}",
            site=call.site,
            waits_for=waits_for,
        )

    facts = [
        fact(receive, f"could get rank {send.rank}'s message, not rank {receive.source}'s, in")
        for receive, _, send in hang.choices
        if send and send.rank != receive.source
    ][:_MAX_CHOICES_TOLD]
    cause = _SENDERS if facts else _THREADS if any(not choice.send for choice in hang.choices) else _RULES
    if hang.clash and len(hang.clash.operations) == 1:
        facts, cause = [fact(hang.clash.operations[0], "would be refused")], _REFUSAL
    elif hang.clash:
        facts += [fact(operation, "would meet the others with") for operation in hang.clash.operations]
    else:
        facts += [fact(operation, "would wait for ever in") for operation in waits_of(hang.machine)]
    where = f"on {backend} it could hang" if backend else "it could hang"
    return finding("potential_deadlock", f"the run finished, but {where}: {cause}", [], facts, _FIXES[cause])
