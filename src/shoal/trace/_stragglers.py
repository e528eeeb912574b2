"""Finds the stragglers: the ranks that keep the others waiting.

A rank's *delay* in a collective or message is how long after the median rank it made its call. The time that the
rank had itself spent waiting in other groups does not count, nor does time for which no rank waited.
"""

from collections.abc import Mapping
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np

from shoal.trace._matching import MatchedCalls, RankCalls
from shoal.trace._model import Call

IGNORED_LONGEST_DELAYS = 3  # A few long delays are normal, as when a rank writes a checkpoint.
_MIN_TIMES_LATE = 8


class Times(NamedTuple):
    """Arrays with an entry for each of a rank's matched calls. Times are in nanoseconds."""

    is_timed: Any
    waiting: Any
    moving: Any
    is_overlapped: Any  # whether most of the call ran before the rank waited for it


class Lateness(NamedTuple):
    rank: int
    host: str
    calls: int
    times_late: int
    delay_seconds: float
    recurring_delay_seconds: float  # without the longest few delays


def _partner(call: Call) -> object:
    return call.group, None if call.is_collective else call.peer


def _waited_elsewhere(own: RankCalls, waiting: Any) -> Any:
    """For each call, how long the rank has waited since its previous call with the same group or peer."""
    numbers: dict[object, int] = {}
    partners = own.map(lambda call: numbers.setdefault(_partner(call), len(numbers)), int)
    order, cumulative = np.argsort(partners, kind="stable"), np.cumsum(waiting)
    is_repeat = partners[order[1:]] == partners[order[:-1]]
    waited = cumulative - waiting
    waited[order[1:][is_repeat]] -= cumulative[order[:-1][is_repeat]]
    return waited


def _after_the_median(match_ids: Any, times: Any) -> Any:
    """Subtracts from each time the median of the times in its match."""
    counts = np.bincount(match_ids)
    medians = times[np.lexsort((times, match_ids))][np.cumsum(counts) - counts + (counts - 1) // 2]
    return times - medians[match_ids]


def _longest_wait(matches: MatchedCalls, times: Mapping[int, Times]) -> Any:
    """The longest wait in each match. Of the untimed calls, only collectives are assumed to wait."""
    longest = np.zeros_like(matches.last_start)
    for rank, (is_timed, waiting, *_) in times.items():
        own = matches.by_rank[rank]
        is_collective = own.map(lambda call: call.is_collective)
        waits = np.where(is_collective & ~is_timed, matches.last_start[own.match_ids] - own.start, waiting)
        longest[own.match_ids] = np.maximum(longest[own.match_ids], waits)
    return longest


def lateness_of(matches: MatchedCalls, times: Mapping[int, Times]) -> list[Lateness]:
    """Returns an entry for each rank, with the most delayed rank first."""
    ranks = [matches.by_rank[rank] for rank in times]
    ids = np.concatenate([own.match_ids for own in ranks])
    starts = np.concatenate([own.start for own in ranks])
    inherited = np.concatenate([_waited_elsewhere(own, times[own.rank.rank].waiting) for own in ranks])
    delays = np.minimum(_after_the_median(ids, starts), _after_the_median(ids, starts - inherited))
    delays = np.minimum(delays, _longest_wait(matches, times)[ids])
    found, ends = [], np.cumsum([len(own.events) for own in ranks])
    for own, own_delays in zip(ranks, np.split(delays, ends), strict=False):
        late = np.sort(own_delays[own_delays > 0]) / 1e9
        sums = float(late.sum()), float(late[:-IGNORED_LONGEST_DELAYS].sum())
        found.append(Lateness(own.rank.rank, own.rank.host, len(own_delays), len(late), *sums))
    return sorted(found, key=lambda each: (-each.recurring_delay_seconds, -each.delay_seconds))


def stragglers_among(lateness: list[Lateness], job_seconds: float) -> list[Lateness]:
    """A straggler's recurring delay is far above the median rank's, and over 1% of the job's time."""
    delays = [each.recurring_delay_seconds for each in lateness]
    threshold = max(3 * median_low(delays), max(delays) / 3, 0.01 * job_seconds)
    often_late = [each for each in lateness if each.times_late >= _MIN_TIMES_LATE]
    return [each for each in often_late if each.recurring_delay_seconds > threshold]
