"""Finds deadlocks in which all calls were issued, but device streams run them in orders that block each other."""

from collections import defaultdict, deque

import numpy as np

from shoal.diagnose._matching import Dependency
from shoal.diagnose._rules import has_streams
from shoal.diagnose._threads import Thread, is_on_a_stream
from shoal.trace import DONE, Event, Trace

# A host cannot run far ahead of its device, so only a rank's latest calls can still be queued.
_MAX_QUEUED = 2000
_MAX_QUEUED_IN_TOTAL = 500_000

MatchKey = tuple[str, int, int, int]  # the group, the position, and a message's sender and receiver


def _match_key(rank: int, event: Event) -> MatchKey:
    call = event.call
    ends = (-1, -1) if call.is_collective else (rank, call.peer or 0)
    return call.group, event.position, *(ends[::-1] if call.operation == "recv" else ends)


def _queues(trace: Trace, threads: list[Thread]) -> dict[Thread, deque[Event]]:
    queues, count = {}, max(min(_MAX_QUEUED, _MAX_QUEUED_IN_TOTAL // len(threads)), 8)
    for thread in threads:
        rank = trace.ranks[thread.rank]
        queue: dict[MatchKey, Event] = {}
        for event in rank.events_at(np.arange(len(rank.events))[-count:]):
            # The messages of a batch run together, so only an unbatched message blocks the stream.
            blocks_stream = event.call.is_collective or (event.ref < 0 and not trace.from_dumps)
            is_pending = is_on_a_stream(trace, event) and not (trace.from_dumps and event.state & DONE)
            if event.call.thread == thread.number and blocks_stream and is_pending:
                queue.setdefault(_match_key(thread.rank, event), event)
        queues[thread] = deque(queue.values())
    return queues


def blocked_by_stream_order(trace: Trace, threads: list[Thread]) -> list[Thread]:
    """Simulates the streams, and returns the threads whose stream does not get to its end."""
    if not (trace.from_dumps or has_streams(trace.groups.values())):
        return []
    queues = _queues(trace, threads)
    absent: dict[MatchKey, set[Thread]] = defaultdict(set)  # the streams that have not reached each call
    arrived: dict[MatchKey, list[Thread]] = defaultdict(list)
    for thread, queue in queues.items():
        for event in queue:
            absent[_match_key(thread.rank, event)].add(thread)
    runnable = [thread for thread, queue in queues.items() if queue]
    while runnable:
        thread = runnable.pop()
        absent[key := _match_key(thread.rank, queues[thread][0])].discard(thread)
        arrived[key].append(thread)
        for member in () if absent[key] else arrived.pop(key):
            queues[member].popleft()
            if queues[member]:
                runnable.append(member)
    dependencies = {key: Dependency(tuple(sorted(thread.rank for thread in absent[key]))) for key in arrived}
    heads = ((thread, queue[0]) for thread, queue in queues.items() if queue)
    return [
        Thread(thread.rank, thread.number, thread.frames, event, dependencies[_match_key(thread.rank, event)])
        for thread, event in heads
    ]
