"""Where a job's communication time went.

A call *waits* until the last rank of its exchange has made its own, and from then on *moves* data. The time of an
asynchronous one that stands behind an earlier one of its group counts once, for the earlier.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shoal.trace._exchanges import Exchanges, Parts, match_up
from shoal.trace._frames import Frame
from shoal.trace._model import Trace

_QUEUEING = ("nccl", "xccl")
_FEWEST_FOR_A_HABIT = 8
_ONE_OFFS = 3  # such as loading a model, or writing a checkpoint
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
    size_bytes: int = 0
    waiting_seconds: float = 0
    moving_seconds: float = 0
    ranks: set[int] = field(default_factory=set)

    @property
    def seconds(self) -> float:
        return self.waiting_seconds + self.moving_seconds

    def add(self, other: "Cost") -> None:
        self.calls, self.untimed = self.calls + other.calls, self.untimed + other.untimed
        self.size_bytes += other.size_bytes
        self.waiting_seconds += other.waiting_seconds
        self.moving_seconds += other.moving_seconds
        self.ranks |= other.ranks


class Lateness(NamedTuple):
    rank: int
    host: str
    collectives: int
    times_last: int
    lead_seconds: float  # by which it came after all the others, in all
    usual_lead_seconds: float  # without its longest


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
    def habitually_late(self) -> Lateness | None:
        """One-offs aside, it causes most of the delay, and enough to matter."""
        if not self.lateness or (first := self.lateness[0]).times_last < _FEWEST_FOR_A_HABIT:
            return None
        total = sum(each.usual_lead_seconds for each in self.lateness)
        return first if first.usual_lead_seconds > max(0.75 * total, 0.01 * self.seconds) else None


def _times(trace: Trace, exchanges: Exchanges, own: Parts) -> tuple[Any, Any, Any]:
    """For each part: whether it is timed, and the seconds that it waited and moved."""
    calls, begin = own.rank.calls, own.start.copy()
    queues = np.array(
        [call.group in trace.groups and trace.groups[call.group].backend in _QUEUEING for call in calls], bool
    )
    is_timed = (own.end > 0) & (trace.from_dumps | ~queues[own.calls])
    lines = np.array([call.group * call.is_collective for call in calls])[own.calls]
    for line in filter(None, np.unique(lines)):
        here = np.flatnonzero(lines == line)
        begin[here[1:]] = np.maximum(begin[here[1:]], np.maximum.accumulate(own.end[here[:-1]]))
    length = np.maximum(own.end - begin, 0) * is_timed
    waiting = np.clip(exchanges.last_start[own.exchanges] - begin, 0, length)
    return is_timed, waiting / 1e9, (length - waiting) / 1e9


def _costs(trace: Trace, exchanges: Exchanges, own: Parts) -> Iterable[tuple[Kind, Cost]]:
    is_timed, waiting, moving = _times(trace, exchanges, own)
    kinds, which = np.unique(
        np.stack([own.calls, exchanges.size_bytes[own.exchanges]]), axis=1, return_inverse=True
    )
    sums = (np.bincount(which.ravel(), weights).tolist() for weights in (None, ~is_timed, waiting, moving))
    for (number, size), count, untimed, waited, moved in zip(kinds.T.tolist(), *sums, strict=True):
        call = own.rank.calls[number]
        kind = Kind(call.site, call.group, call.operation, call.dtype, size)
        yield kind, Cost(count, round(untimed), count * size, waited, moved, {own.rank.rank})


def _lateness(exchanges: Exchanges) -> list[Lateness]:
    second_last, collectives = np.zeros_like(exchanges.last_start), {}
    for rank, own in exchanges.parts.items():
        is_collective = np.array([call.is_collective for call in own.rank.calls], bool)[own.calls]
        collectives[rank] = numbers = own.exchanges[is_collective]
        starts = own.start[is_collective] * (exchanges.last_rank[numbers] != rank)
        second_last[numbers] = np.maximum(second_last[numbers], starts)
    found = []
    for rank, numbers in collectives.items():
        last = numbers[exchanges.last_rank[numbers] == rank]
        leads, host = (
            np.sort(exchanges.last_start[last] - second_last[last]) / 1e9,
            exchanges.parts[rank].rank.host,
        )
        if len(numbers):
            found.append(
                Lateness(
                    rank, host, len(numbers), len(last), float(leads.sum()), float(leads[:-_ONE_OFFS].sum())
                )
            )
    return sorted(found, key=lambda each: (-each.usual_lead_seconds, -each.lead_seconds))


def profile_of(trace: Trace) -> Profile:
    exchanges = match_up(trace)
    costs: dict[Kind, Cost] = defaultdict(Cost)
    for own in exchanges.parts.values():
        for kind, cost in _costs(trace, exchanges, own) if len(own.events) else ():
            costs[kind].add(cost)
    notes, untimed = list(trace.all_notes), Counter[str]()
    for kind, cost in costs.items():
        untimed[trace.groups[kind.group].server] += cost.untimed
    for backend, count in (+untimed).items():
        why = (
            "only queues its calls"
            if backend in _QUEUEING
            else "does not tell when a call from C++, such as DDP's, ends"
        )
        notes.append(
            f"{count} calls have no time: {backend} {why}"
            if backend != "shoal"
            else f"{count} calls were never waited for"
        )
    if exchanges.unmatched:
        notes.append(f"{exchanges.unmatched} calls are left out, as not all their ranks recorded them")
    if any(rank.first_serial for rank in trace.ranks.values()):
        notes.append("the trace keeps only the job's latest calls")
    busy = [own for own in exchanges.parts.values() if len(own.events)]
    span = max(int(max(own.start.max(), own.end.max())) for own in busy) - min(
        int(own.start.min()) for own in busy
    )
    return Profile(trace, span / 1e9, dict(costs), _lateness(exchanges), notes)
