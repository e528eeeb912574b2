"""Searches for another order of threads, or other senders for receives, with which a finished run would hang."""

from typing import NamedTuple

from shoal.diagnose._actions import ExecutionGraph, Invocation
from shoal.diagnose._execution_graph import MAX_EVENTS, build_graph, pin_order
from shoal.diagnose._finding import Finding, make_finding
from shoal.diagnose._rules import RULES
from shoal.diagnose._simulator import Choice, Conflict, Simulator
from shoal.trace import ANY_SOURCE, Trace

_MAX_COST = 3_000_000  # The search stops after about this many simulated actions.
_MAX_CHOICES_LISTED = 3
# Each of these is a cause and its fix.
_OTHER_SENDER = (
    "a receive from any source can take another sender",
    "Name the sender, or give each kind of message its own tag.",
)
_THREAD_RACE = (
    "threads can make their calls in another order",
    "Give each thread a group of its own, or order the threads' calls.",
)
_OTHER_RULES = (
    "that backend would match or queue the calls differently",
    "Issue calls in one order on all ranks, asynchronous ones too, and batch sends that cross each other.",
)
_UNSUPPORTED = "that backend cannot receive from any source", "Name the sender."

# The latest choice and the path before it, so that paths share their beginnings.
_Path = tuple[Choice, "_Path"] | None


class Hang(NamedTuple):
    simulator: Simulator  # in the stuck state
    choices: list[Choice]
    conflicting: tuple[Invocation, ...] = ()  # the calls of a `Conflict`


def _choices_on(path: _Path) -> list[Choice]:
    choices = []
    while path:
        choice, path = path
        choices.append(choice)
    return choices[::-1]


def _depth_first_search(graph: ExecutionGraph, trace: Trace, notes: list[str]) -> Hang | None:
    stack: list[tuple[Simulator, _Path]] = [(Simulator(graph, trace.groups), None)]
    seen: set[int] = set()
    cost = 0
    while stack:
        parent, path = stack.pop()
        simulator = parent.copy()
        simulator.cost = cost + 20 + 4 * len(graph)  # A copy takes about as long as this many actions.
        try:
            if path:
                simulator.choose(path[0])
            simulator.run(_MAX_COST)
        except Conflict as conflict:
            return Hang(simulator, _choices_on(path), conflict.invocations)
        if (cost := simulator.cost) >= _MAX_COST:
            notes.append(f"the search of other orders found no hang, but stopped after {len(seen)} states")
            return None
        if not simulator.next_actions() or (state := simulator.state()) in seen:
            continue
        seen.add(state)
        if not (choices := simulator.choices()):
            return Hang(simulator, _choices_on(path))
        stack += [(simulator, (choice, path)) for choice in choices]
    return None


def _search(trace: Trace, backend: str | None, notes: list[str]) -> Hang | None:
    ranks = trace.ranks.values()
    calls = (call for rank in ranks for call in rank.calls)
    if trace.from_dumps or len(ranks) < trace.size:
        if backend:
            notes.append(f"the rules of {backend} were not checked: that needs Shoal's trace of every rank")
        return None
    if not backend and not any(call.is_any_source or (call.thread and call.channel) for call in calls):
        return None  # There is no other order.
    if not all(rank.has_finished for rank in ranks):
        notes.append("other orders were not searched, since the run did not finish")
        return None
    if any(rank.first_serial for rank in ranks) or trace.events > MAX_EVENTS:
        notes.append(f"other orders were not searched: that needs a whole trace of up to {MAX_EVENTS} events")
        return None
    graph = build_graph(trace, RULES[backend] if backend else None)
    invocations = (action.invocation for thread in graph for action in thread.actions)
    if any(invocation.call.is_any_source and invocation.peer != ANY_SOURCE for invocation in invocations):
        notes.append("other senders were not tried where the calls after a receive depend on its message")
    return _depth_first_search(graph, trace, notes)


def hanging_order(trace: Trace, backend: str | None = None) -> ExecutionGraph | None:
    """A graph that can only run into the potential deadlock, or None if the search finds none."""
    if not (hang := _search(trace, backend, notes=[])):
        return None
    racing = [choice.invocation for choice in hang.choices if not choice.send]
    senders = {choice.invocation: choice.send.rank for choice in hang.choices if choice.send}
    return pin_order(hang.simulator.graph, racing, senders)


def find_potential_deadlock(trace: Trace, backend: str | None, notes: list[str]) -> Finding | None:
    """Uses the rules of `backend` if one is given, and adds to `notes` what could not be searched."""
    if not (hang := _search(trace, backend, notes)):
        return None
    simulator, choices, conflicting = hang
    facts = [
        receive.as_fact(trace, f"could get rank {send.rank}'s message, not rank {receive.source}'s, in")
        for receive, _, send in choices
        if send and send.rank != receive.source
    ][:_MAX_CHOICES_LISTED]
    has_race = any(not choice.send for choice in choices)
    cause, fix = _OTHER_SENDER if facts else _THREAD_RACE if has_race else _OTHER_RULES
    if len(conflicting) == 1:
        facts, (cause, fix) = [conflicting[0].as_fact(trace, "would get an error from")], _UNSUPPORTED
    elif conflicting:
        facts += [
            one.as_fact(trace, "would cause a mismatch with", simulator.peer(one)) for one in conflicting
        ]
    else:
        for blocked in simulator.blocking_calls():
            facts.append(blocked.as_fact(trace, "would wait for ever in", simulator.peer(blocked)))
            facts[-1].waits_for = simulator.waits_for(blocked)
    where = f"on {backend} it could hang" if backend else "it could hang"
    return make_finding("potential_deadlock", f"the run finished, but {where}: {cause}", [], facts, fix)
