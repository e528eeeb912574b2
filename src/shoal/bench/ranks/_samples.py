"""Holds a rank's times and errors, and merges those of all ranks into a summary whose size is bounded."""

import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np

from shoal.results import Status, Timing

_MAX_BINS = 256
_MAX_SAMPLES = 1000


class Summary(TypedDict):
    slowest: list[float]  # for each iteration, the time of the slowest rank
    last: list[list[Any]]  # for each round, [seconds, rank] of the rank that finished last
    bins: dict[str, float]  # for each bin of neighbouring ranks, the highest median
    wrong_ranks: int
    wrong: list[Any]  # [rank, error] of the lowest rank with a wrong result, or []
    apart: dict[str, float]  # the times apart from the calls: the highest `other_seconds` of any rank


def _ranks_per_bin(ranks: int) -> int:
    return -(-ranks // _MAX_BINS)


def max_by_key(one: dict[str, float], other: dict[str, float]) -> dict[str, float]:
    return one | {key: max(value, one.get(key, value)) for key, value in other.items()}


def _larger_of_each(one: list[Any], other: list[Any]) -> list[Any]:
    return list(map(max, one, other)) if one and other else one or other


def merge(one: Summary, other: Summary) -> Summary:
    return Summary(
        slowest=_larger_of_each(one["slowest"], other["slowest"]),
        last=_larger_of_each(one["last"], other["last"]),
        bins=max_by_key(one["bins"], other["bins"]),
        wrong_ranks=one["wrong_ranks"] + other["wrong_ranks"],
        wrong=min(filter(None, (one["wrong"], other["wrong"])), default=[]),
        apart=max_by_key(one["apart"], other["apart"]),
    )


@dataclass
class Samples:
    """What one rank has measured on one backend."""

    rounds: list[list[float]] = field(default_factory=list)  # the seconds of each iteration, by round
    first_error: str = ""
    other_seconds: dict[str, float] = field(default_factory=dict)  # times outside the calls, such as set-up

    def note_error(self, error: str) -> None:
        self.first_error = self.first_error or error

    def summary(self, rank: int, ranks: int) -> Summary:
        times = [seconds for calls in self.rounds for seconds in calls]
        return Summary(
            slowest=times,
            last=[[sum(calls), rank] for calls in self.rounds],
            bins={str(rank // _ranks_per_bin(ranks)): statistics.median(times)} if times else {},
            wrong_ranks=int(bool(self.first_error)),
            wrong=[rank, self.first_error] if self.first_error else [],
            apart=self.other_seconds,
        )


def status_of(summary: Summary, verified: bool) -> tuple[Status, str]:
    if not summary["wrong"]:
        return "correct" if verified else "unchecked", ""
    rank, error = summary["wrong"]
    others = f" (and {summary['wrong_ranks'] - 1} more)" if summary["wrong_ranks"] > 1 else ""
    return "wrong", f"on rank {rank}{others}: {error}"


def timing_of(summary: Summary, ranks: int, host_of: Callable[[int], str]) -> tuple[float, Timing]:
    """Returns the median time, and the other statistics."""
    times = summary["slowest"]
    low, median, high, p99 = np.percentile(times, [25, 50, 75, 99])
    median = max(median, 1e-9)
    ((straggler, rounds),) = Counter(rank for _, rank in summary["last"]).most_common(1)
    bins = -(-ranks // _ranks_per_bin(ranks))
    return float(median), Timing(
        iterations=len(times),
        min_seconds=min(times),
        p99_seconds=p99,
        max_seconds=max(times),
        mean_seconds=statistics.fmean(times),
        spread=(high - low) / median,
        straggler_rank=straggler,
        straggler_host=host_of(straggler),
        straggler_rounds=rounds,
        rounds=len(summary["last"]),
        samples_seconds=times[:_MAX_SAMPLES],
        ranks_per_bin=_ranks_per_bin(ranks),
        by_rank_seconds=[summary["bins"].get(str(index)) for index in range(bins)],
    )
