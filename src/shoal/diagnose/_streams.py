"""All calls have been issued. But a device's stream runs them in order, and may never get to the needed one."""

from collections import defaultdict, deque

import numpy as np

from shoal.diagnose._matching import Need
from shoal.diagnose._rules import has_streams
from shoal.diagnose._waits import Thread, is_on_a_stream
from shoal.trace import DONE, Event, Trace

# A host cannot run far ahead of its device.
_MAX_QUEUED = 2000
_MAX_IN_ALL = 500_000

Meeting = tuple[str, int, int, int]  # group, position, and for a message its sender and receiver


def _meeting(rank: int, event: Event) -> Meeting:
    call = event.call
    ends = (-1, -1) if call.is_collective else (rank, call.peer or 0)
    return call.group, event.position, *(ends[::-1] if call.operation == "recv" else ends)


def _queues(trace: Trace, threads: list[Thread]) -> dict[Thread, deque[Event]]:
    queues, count = {}, max(min(_MAX_QUEUED, _MAX_IN_ALL // len(threads)), 8)
    for thread in threads:
        rank = trace.ranks[thread.rank]
        queue: dict[Meeting, Event] = {}
        for event in rank.events_at(np.arange(len(rank.events))[-count:]):
            # The members of a batch go on together, so only a message that stands alone holds the stream up.
            is_alone = event.call.is_collective or (event.ref < 0 and not trace.from_dumps)
            is_over = trace.from_dumps and event.state & DONE
            if (
                event.call.thread == thread.number
                and is_alone
                and not is_over
                and is_on_a_stream(trace, event)
            ):
                queue.setdefault(_meeting(thread.rank, event), event)
        queues[thread] = deque(queue.values())
    return queues


def waits_in_stream_order(trace: Trace, threads: list[Thread]) -> list[Thread]:
    """Empty if every stream gets to its end."""
    if not (trace.from_dumps or has_streams(trace.groups.values())):
        return []
    queues = _queues(trace, threads)
    coming: dict[Meeting, set[Thread]] = defaultdict(set)
    arrived: dict[Meeting, list[Thread]] = defaultdict(list)
    for thread, queue in queues.items():
        for event in queue:
            coming[_meeting(thread.rank, event)].add(thread)
    moving = [thread for thread, queue in queues.items() if queue]
    while moving:
        thread = moving.pop()
        coming[meeting := _meeting(thread.rank, queues[thread][0])].discard(thread)
        arrived[meeting].append(thread)
        for member in () if coming[meeting] else arrived.pop(meeting):
            queues[member].popleft()
            moving += [member] * bool(queues[member])
    needs = {meeting: Need(tuple(sorted(thread.rank for thread in coming[meeting]))) for meeting in arrived}
    return [
        Thread(thread.rank, thread.number, thread.frames, queue[0], needs[_meeting(thread.rank, queue[0])])
        for thread, queue in queues.items()
        if queue
    ]
