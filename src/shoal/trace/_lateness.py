"""Which ranks keep the others waiting.

A rank's *delay* in an exchange is by how much it came after the earlier half of the ranks. What it had itself lost
by waiting elsewhere is taken off, and so is what nobody waited for.
"""

from collections.abc import Mapping
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np

from shoal.trace._exchanges import Exchanges, Parts

ONE_OFFS = 3  # such as loading a model, or writing a checkpoint
_FEWEST_FOR_A_HABIT = 8


class Times(NamedTuple):
    """For each of a rank's parts, in nanoseconds."""

    is_timed: Any
    waiting: Any
    moving: Any
    is_overlapped: Any  # Most of it went by before its wait.


class Lateness(NamedTuple):
    rank: int
    host: str
    calls: int
    times_late: int
    delay_seconds: float
    usual_delay_seconds: float  # without its longest


def _waited_elsewhere(own: Parts, waiting: Any) -> Any:
    """Since the rank last met the same group or peer."""
    numbers: dict[object, int] = {}
    partners = np.array(
        [
            numbers.setdefault((call.group, None if call.is_collective else call.peer), len(numbers))
            for call in own.rank.calls
        ]
    )[own.calls]
    order, so_far = np.argsort(partners, kind="stable"), np.cumsum(waiting)
    is_again = partners[order[1:]] == partners[order[:-1]]
    waited = so_far - waiting
    waited[order[1:][is_again]] -= so_far[order[:-1][is_again]]
    return waited


def _after_the_median(exchanges: Any, times: Any) -> Any:
    counts = np.bincount(exchanges)
    medians = times[np.lexsort((times, exchanges))][np.cumsum(counts) - counts + (counts - 1) // 2]
    return times - medians[exchanges]


def _longest_wait(exchanges: Exchanges, times: Mapping[int, Times]) -> Any:
    """A collective without a time is taken to wait for all its ranks. A message need not."""
    longest = np.zeros_like(exchanges.last_start)
    for rank, (is_timed, waiting, *_) in times.items():
        own = exchanges.parts[rank]
        is_collective = np.array([call.is_collective for call in own.rank.calls], bool)[own.calls]
        waits = np.where(is_collective & ~is_timed, exchanges.last_start[own.exchanges] - own.start, waiting)
        longest[own.exchanges] = np.maximum(longest[own.exchanges], waits)
    return longest


def lateness_of(exchanges: Exchanges, times: Mapping[int, Times]) -> list[Lateness]:
    """The latest rank first."""
    parts = [exchanges.parts[rank] for rank in times]
    numbers = np.concatenate([own.exchanges for own in parts])
    starts = np.concatenate([own.start for own in parts])
    excused = np.concatenate([_waited_elsewhere(own, times[own.rank.rank].waiting) for own in parts])
    delays = np.minimum(_after_the_median(numbers, starts), _after_the_median(numbers, starts - excused))
    delays = np.minimum(delays, _longest_wait(exchanges, times)[numbers])
    found = []
    for own, its in zip(parts, np.split(delays, np.cumsum([len(own.events) for own in parts])), strict=False):
        late = np.sort(its[its > 0]) / 1e9
        sums = float(late.sum()), float(late[:-ONE_OFFS].sum())
        found.append(Lateness(own.rank.rank, own.rank.host, len(its), len(late), *sums))
    return sorted(found, key=lambda each: (-each.usual_delay_seconds, -each.delay_seconds))


def habitually_late(lateness: list[Lateness], job_seconds: float) -> list[Lateness]:
    """One-offs aside, they stand out from the usual rank, and by enough to matter."""
    delays = [each.usual_delay_seconds for each in lateness]
    least = max(3 * median_low(delays), max(delays) / 3, 0.01 * job_seconds)
    return [
        each
        for each in lateness
        if each.usual_delay_seconds > least and each.times_late >= _FEWEST_FOR_A_HABIT
    ]
