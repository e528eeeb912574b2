"""Works out what each thread is waiting in, if anything."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from shoal.diagnose._matching import Matching, Need
from shoal.diagnose._rules import rules_of
from shoal.trace import (
    AWAITED,
    BLOCKS,
    DONE,
    FAILED,
    HAS_TIMEOUT,
    Event,
    Frame,
    RankTrace,
    ThreadStatus,
    Trace,
    users_frame,
)

# Where a thread stands while torch's C++ waits for a call of its own.
_WAITS_INSIDE = re.compile(
    r"/torch/(autograd/|nn/parallel/|distributed/|futures/|_ops\.py|_tensor\.py|_inductor/)|/torchinductor_"
)
_BOOKKEEPING = ("after", "store_set", "skip_group")


@dataclass(eq=False)
class Thread:
    rank: int
    number: int
    frames: list[Frame] = field(default_factory=list)
    event: Event | None = None  # what it waits in
    need: Need | None = None  # None if that has all it takes
    is_certain: bool = False
    joins: int | None = None
    is_parked: bool = False  # until another thread wakes it
    groups: frozenset[str] = frozenset()  # that it has used


def is_on_a_stream(trace: Trace, event: Event) -> bool:
    """Such a call has returned, whether or not it has run."""
    if not event.state & BLOCKS or not event.call.channel or event.call.operation == "new_group":
        return False
    return trace.from_dumps or rules_of(trace.groups[event.call.group].backend).queues_on_a_stream


def _last_events(rank: RankTrace, from_dumps: bool) -> dict[int, Event]:
    """By thread. Tidying up after an error does not count, nor what callbacks do while the main one waits."""
    threads = np.array(
        [-1 if call.operation in _BOOKKEEPING else call.thread for call in rank.calls], np.int64
    )
    destroys = np.array([call.operation == "destroy" for call in rank.calls], bool)
    calls = rank.events["call"]
    of_events = np.where(destroys[calls] & (rank.events["state"] & DONE != 0), -1, threads[calls])
    is_open = rank.events["state"] & (BLOCKS | DONE | FAILED) == BLOCKS
    if not from_dumps and len(open_calls := np.flatnonzero(is_open & (of_events == 0))):
        later = of_events[open_calls[-1] + 1 :]
        later[later == 0] = -1
    lasts = {thread: np.flatnonzero(of_events == thread)[-1:] for thread in set(threads.tolist()) - {-1}}
    return {thread: rank.events_at(last)[0] for thread, last in lasts.items() if len(last)}


def _settle(
    thread: Thread,
    rank: RankTrace,
    last: Event,
    unmatched: list[Event],
    asleep: bool,
    trace: Trace,
    matching: Matching,
) -> None:
    is_inside_torch = bool(thread.frames and _WAITS_INSIDE.search(thread.frames[0][0]))
    is_in_last = last.state & (BLOCKS | DONE) == BLOCKS and (
        not last.state & FAILED or rank.has_failed or rank.has_left
    )
    for event in [*(event for event in unmatched if event.call.thread == thread.number), last]:
        is_open = not event.state & DONE and not is_in_last and bool(event.call.channel)
        if is_on_a_stream(trace, event) or (event is last and is_in_last):
            certain = not event.state & HAS_TIMEOUT
        elif is_open and (
            event.state & AWAITED or (event.call.role == "native" and (is_inside_torch or not thread.frames))
        ):
            certain = asleep and is_inside_torch
        else:
            continue
        if need := matching.need(rank.rank, event):
            thread.event, thread.need = event, need
            thread.is_certain = certain and matching.is_certain(rank.rank, event.call, need)
            return
    if is_in_last and not trace.from_dumps:
        thread.event = last


def _may_act(frames: list[Frame], is_known_to: bool) -> bool:
    """Libraries keep threads of their own, which will never make the call that is missing."""
    if frames and frames[0][2] == "_worker" and frames[0][0].endswith("concurrent/futures/thread.py"):
        return False  # It has no task, and can only get one from another thread.
    return (
        is_known_to
        or users_frame(frames) is not None
        or any("/torch/distributed/" in frame[0] for frame in frames)
    )


def _threads_of(rank: RankTrace, trace: Trace, matching: Matching) -> Iterator[Thread]:
    lasts, unmatched = _last_events(rank, trace.from_dumps), matching.unmatched(rank)
    seen, ending = {status.number: status for status in rank.threads}, rank.status.ending
    for number in {0} | (set(seen) if rank.is_still else set(lasts)):
        status = seen.get(number) or ThreadStatus(
            number=number, name="", frames=ending.frames if ending and not number else []
        )
        if number and not _may_act(status.frames, number in lasts or status.is_users):
            continue
        groups = (
            frozenset(call.group for call in rank.calls if call.thread == number) if number else frozenset()
        )
        thread = Thread(
            rank.rank, number, status.frames, joins=status.joins, is_parked=status.parked, groups=groups
        )
        if number in lasts and not rank.has_finished and not rank.status.stopped:
            _settle(thread, rank, lasts[number], unmatched, status.asleep, trace, matching)
        # Without a look at its threads, there may be one that has yet to make its first call.
        thread.is_certain &= rank.is_still
        if not number or number in seen or thread.event:
            yield thread


def find_waits(trace: Trace, matching: Matching) -> list[Thread]:
    return [thread for rank in trace.ranks.values() for thread in _threads_of(rank, trace, matching)]
