"""Lists the steps by which a run gets to its end or gets stuck, for `shoal diagnose --steps`.

A step is one collective that all its ranks have joined, or one send that has met its receive.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby

from shoal.diagnose._actions import ExecutionGraph, Invocation
from shoal.diagnose._finding import Fact, merge_facts
from shoal.diagnose._simulator import Conflict, Simulator
from shoal.trace import Trace

_MAX_LISTED = 200


def list_steps(trace: Trace, graph: ExecutionGraph) -> Iterator[tuple[str, list[Fact]]]:
    """Yields a title and facts for each of the latest steps, and then for the end. Repeats of a step are merged."""

    def facts(verb: str, invocations: Iterable[Invocation]) -> list[Fact]:
        return merge_facts([invocation.as_fact(trace, verb) for invocation in invocations])

    steps: list[tuple[Invocation, ...]] = []
    simulator, conflict = Simulator(graph, trace.groups, on_match=steps.append), None
    try:
        simulator.run()
    except Conflict as error:
        conflict = error
    alike = groupby(steps, key=lambda step: {(one.rank, id(one.call), one.peer) for one in step})
    runs = [list(repeats) for _, repeats in alike]
    if done := sum(map(len, runs[:-_MAX_LISTED])):
        yield f"steps 1-{done} are left out", []
    for run in runs[-_MAX_LISTED:]:
        title = f"steps {done + 1}-{done + len(run)}" if run[1:] else f"step {done + 1}"
        yield title, facts("completes", run[0])
        done += len(run)
    if conflict:
        yield "stuck", facts("causes a mismatch with", conflict.invocations)
        return
    waits = simulator.blocking_calls()
    # The trace has no waits for calls from C++, so a rank's oldest pending call counts as its wait.
    for rank in set(trace.ranks) - {invocation.rank for invocation in waits}:
        from_cpp = [invocation for invocation in simulator.pending(rank) if invocation.call.role == "native"]
        waits += sorted(from_cpp, key=lambda invocation: invocation.serial)[:1]
    yield ("stuck", facts("waits in", waits)) if waits else ("end: no rank waits", [])
