"""What a rank found, in a form that merges up the tree without growing with the number of ranks."""

import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np

from shoal.results import Status, Timing

MAX_BINS = 256
_MAX_SAMPLES = 1000


class Summary(TypedDict):
    slowest: list[float]  # by iteration
    last: list[list[Any]]  # by round: its time, and the rank that took it
    bins: dict[str, float]
    wrong_ranks: int
    wrong: list[Any]  # the lowest such rank, and what it saw
    apart: dict[str, float]


def ranks_per_bin(ranks: int) -> int:
    return -(-ranks // MAX_BINS)


def highest(one: dict[str, float], other: dict[str, float]) -> dict[str, float]:
    return one | {key: max(value, one.get(key, value)) for key, value in other.items()}


def _larger_of_each(one: list[Any], other: list[Any]) -> list[Any]:
    return list(map(max, one, other)) if one and other else one or other


def merge(one: Summary, other: Summary) -> Summary:
    return Summary(
        slowest=_larger_of_each(one["slowest"], other["slowest"]),
        last=_larger_of_each(one["last"], other["last"]),
        bins=highest(one["bins"], other["bins"]),
        wrong_ranks=one["wrong_ranks"] + other["wrong_ranks"],
        wrong=min(filter(None, (one["wrong"], other["wrong"])), default=[]),
        apart=highest(one["apart"], other["apart"]),
    )


@dataclass
class Tally:
    """One rank's, for one backend."""

    rounds: list[list[float]] = field(default_factory=list)
    wrong: str = ""
    apart: dict[str, float] = field(default_factory=dict)  # set-up and other times that are not the call's

    def note_error(self, error: str) -> None:
        self.wrong = self.wrong or error

    def summary(self, rank: int, ranks: int) -> Summary:
        times = [seconds for calls in self.rounds for seconds in calls]
        return Summary(
            slowest=times,
            last=[[sum(calls), rank] for calls in self.rounds],
            bins={str(rank // ranks_per_bin(ranks)): statistics.median(times)} if times else {},
            wrong_ranks=int(bool(self.wrong)),
            wrong=[rank, self.wrong] if self.wrong else [],
            apart=self.apart,
        )


def verdict(summary: Summary, verified: bool) -> tuple[Status, str]:
    if not summary["wrong"]:
        return "correct" if verified else "unchecked", ""
    rank, error = summary["wrong"]
    others = f" (and {summary['wrong_ranks'] - 1} more)" if summary["wrong_ranks"] > 1 else ""
    return "wrong", f"on rank {rank}{others}: {error}"


def timing_of(summary: Summary, ranks: int, host_of: Callable[[int], str]) -> tuple[float, Timing]:
    """The median, and the rest."""
    times = summary["slowest"]
    low, median, high, p99 = np.percentile(times, [25, 50, 75, 99])
    median = max(median, 1e-9)
    ((straggler, rounds),) = Counter(rank for _, rank in summary["last"]).most_common(1)
    bins = -(-ranks // ranks_per_bin(ranks))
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
        ranks_per_bin=ranks_per_bin(ranks),
        by_rank_seconds=[summary["bins"].get(str(index)) for index in range(bins)],
    )
