"""Where a job's communication time went.

A call *waits* until the last rank of its exchange has made its own, and from then on *moves* data. If only a wait
shows that it is over, it counts from that wait on. Otherwise, time behind an earlier call of its group counts once,
for the earlier.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shoal._backends import queues_on_a_stream
from shoal.trace._exchanges import Exchanges, Parts, match_up
from shoal.trace._format import AWAITED
from shoal.trace._frames import Frame
from shoal.trace._lateness import Lateness, Times, habitually_late, lateness_of
from shoal.trace._model import Trace

_BRIEF_NS = 10**6
Key = TypeVar("Key", bound=Hashable)


class Kind(NamedTuple):
    site: Frame | None
    group: str
    operation: str
    dtype: str
    size_bytes: int


@dataclass
class Cost:
    """Sums over all ranks."""

    calls: int = 0
    untimed: int = 0
    overlapped: int = 0
    size_bytes: int = 0
    waiting_seconds: float = 0
    moving_seconds: float = 0
    ranks: set[int] = field(default_factory=set)

    @property
    def seconds(self) -> float:
        return self.waiting_seconds + self.moving_seconds

    def add(self, other: "Cost") -> None:
        self.calls, self.untimed = self.calls + other.calls, self.untimed + other.untimed
        self.overlapped += other.overlapped
        self.size_bytes += other.size_bytes
        self.waiting_seconds += other.waiting_seconds
        self.moving_seconds += other.moving_seconds
        self.ranks |= other.ranks


@dataclass
class Profile:
    trace: Trace
    seconds: float  # from the first call to the last
    costs: dict[Kind, Cost]
    lateness: list[Lateness]  # the latest first
    notes: list[str]

    def by(self, key_of: Callable[[Kind], Key]) -> dict[Key, Cost]:
        sums: dict[Key, Cost] = defaultdict(Cost)
        for kind, cost in self.costs.items():
            sums[key_of(kind)].add(cost)
        return sums

    @property
    def habitually_late(self) -> list[Lateness]:
        return habitually_late(self.lateness, self.seconds)


def _time_to_the_wait(own: Parts) -> Any:
    """From each part's start to the first wait for it, or -1."""
    events = own.rank.events
    waits = events[np.array([call.role == "wait" for call in own.rank.calls], bool)[events["call"]]]
    awaited, first = np.unique(waits["ref"] - own.rank.first_serial, return_index=True)
    is_kept = (awaited >= 0) & (awaited < len(events))
    times = np.full(len(events), -1)
    times[awaited[is_kept]] = waits["start"][first[is_kept]] - events["start"][awaited[is_kept]]
    return times[own.events]


def _times(trace: Trace, exchanges: Exchanges, own: Parts) -> Times:
    calls = own.rank.calls
    groups = [trace.groups.get(call.group) for call in calls]
    queues = np.array([bool(group and queues_on_a_stream(group.backend)) for group in groups])[own.calls]
    is_timed = (own.end > 0) & (trace.from_dumps | ~queues)
    # Shoal notes when a future is done, whoever waits for it.
    is_shoal = np.array([bool(group and group.server == "shoal") for group in groups])[own.calls]
    to_wait = _time_to_the_wait(own)
    from_wait = (to_wait >= 0) & ~(is_shoal & (own.rank.events["state"][own.events] & AWAITED != 0))
    begin = own.start + to_wait * from_wait
    lines = np.array([call.group * call.is_collective for call in calls])[own.calls]
    for line in filter(None, np.unique(lines)):
        here = np.flatnonzero((lines == line) & ~from_wait)
        begin[here[1:]] = np.maximum(begin[here[1:]], np.maximum.accumulate(own.end[here[:-1]]))
    length = np.maximum(own.end - begin, 0) * is_timed
    waiting = np.clip(exchanges.last_start[own.exchanges] - begin, 0, length)
    return Times(is_timed, waiting, length - waiting, is_timed & from_wait & (to_wait > length + _BRIEF_NS))


def _costs(exchanges: Exchanges, own: Parts, times: Times) -> Iterable[tuple[Kind, Cost]]:
    is_timed, waiting, moving = times.is_timed, times.waiting / 1e9, times.moving / 1e9
    kinds, which = np.unique(
        np.stack([own.calls, exchanges.size_bytes[own.exchanges]]), axis=1, return_inverse=True
    )
    sums = (
        np.bincount(which.ravel(), weights).tolist()
        for weights in (None, ~is_timed, times.is_overlapped, waiting, moving)
    )
    for (number, size), count, untimed, overlapped, waited, moved in zip(
        kinds.T.tolist(), *sums, strict=True
    ):
        call = own.rank.calls[number]
        kind = Kind(call.site, call.group, call.operation, call.dtype, size)
        yield (
            kind,
            Cost(count, round(untimed), round(overlapped), count * size, waited, moved, {own.rank.rank}),
        )


def profile_of(trace: Trace) -> Profile:
    exchanges = match_up(trace)
    costs: dict[Kind, Cost] = defaultdict(Cost)
    busy = [own for own in exchanges.parts.values() if len(own.events)]
    times = {own.rank.rank: _times(trace, exchanges, own) for own in busy}
    for own in busy:
        for kind, cost in _costs(exchanges, own, times[own.rank.rank]):
            costs[kind].add(cost)
    notes, untimed = list(trace.all_notes), Counter[str]()
    for kind, cost in costs.items():
        untimed[trace.groups[kind.group].server] += cost.untimed
    for backend, count in (+untimed).items():
        why = (
            "only queues its calls"
            if queues_on_a_stream(backend)
            else "does not tell when a call from C++, such as DDP's, ends"
        )
        notes.append(
            f"{count} calls have no time: {backend} {why}"
            if backend != "shoal"
            else f"{count} calls were never waited for"
        )
    if overlapped := sum(cost.overlapped for cost in costs.values()):
        notes.append(f"{overlapped} calls ran mostly beside other work, and only the wait for them is timed")
    notes += exchanges.notes
    if any(rank.first_serial for rank in trace.ranks.values()):
        notes.append("the trace keeps only the job's latest calls")
    span = max(int(max(own.start.max(), own.end.max())) for own in busy) - min(
        int(own.start.min()) for own in busy
    )
    return Profile(trace, span / 1e9, dict(costs), lateness_of(exchanges, times), notes)
