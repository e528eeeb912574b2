"""Whether measurements are plausible: among themselves, and beside those of a baseline."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from shoal.errors import UsageError
from shoal.predict._curve import SPIKE
from shoal.predict._holdout import every_second_size, largest_sizes, most_ranks, run_trial
from shoal.predict._model import BeyondOneNodeError, Estimate, LatencyModel
from shoal.predict._systems import Point, operation_of, point_of
from shoal.results import Measurement, Results

_TRIALS = {
    "every second size": every_second_size,
    "the 4 largest sizes": largest_sizes,
    "the most ranks": most_ranks,
}


@dataclass(frozen=True)
class Suspect:
    point: Point
    expected_seconds: float
    why: str


@dataclass(frozen=True)
class HoldOut:
    held_out: str
    rows: int
    median_error: float
    p90_error: float
    in_interval: float


@dataclass(frozen=True)
class Unusual:
    row: Measurement
    estimate: Estimate

    @property
    def ratio(self) -> float:
        return float((self.row.time_seconds or 0) / self.estimate.seconds)


@dataclass
class Normality:
    system: str
    judged: int = 0
    unusual: list[Unusual] = field(default_factory=list)
    unjudged: dict[str, int] = field(default_factory=dict)  # by why

    def has_slow_rows(self, tolerance: float) -> bool:
        return any(
            (each.row.time_seconds or 0) > each.estimate.high * (1 + tolerance) for each in self.unusual
        )


def _at_the_neighbours_rate(sizes: list[int], times: list[float], index: int) -> float:
    near = [other for other in range(max(index - 2, 0), min(index + 2, len(sizes))) if other != index]
    return max(times[other] * sizes[index] / max(sizes[other], 1) for other in near)


def _suspects_in_curve(points: list[Point]) -> Iterator[Suspect]:
    by_size = defaultdict(list)
    for point in points:
        by_size[point.size_bytes].append(point)
    sizes = sorted(by_size)
    times = [median(point.seconds for point in by_size[size]) for size in sizes]
    for index, size in enumerate(sizes):
        before, after = times[max(index - 2, 0) : index], times[index + 1 : index + 3]
        for point in by_size[size]:
            # Both of two neighbours must disagree, lest one bad row cast doubt on those beside it.
            if len(after) > 1 and point.seconds > SPIKE * max(after):
                yield Suspect(point, max(after), "slower than larger sizes")
            elif len(before) > 1 and point.seconds * SPIKE < min(before):
                yield Suspect(point, min(before), "faster than smaller sizes")
            elif point.seconds > SPIKE * (least := min(other.seconds for other in by_size[size])):
                yield Suspect(point, least, "slower than its repeat")
            elif index and point.seconds > SPIKE * (bound := _at_the_neighbours_rate(sizes, times, index)):
                yield Suspect(point, bound, "slower by the byte than its neighbours")


def suspects_in(points: Sequence[Point]) -> list[Suspect]:
    curves = defaultdict(list)
    for point in points:
        curves[point.operation, point.dtype, point.ranks, point.nodes].append(point)
    return [suspect for curve in curves.values() for suspect in _suspects_in_curve(curve)]


def hold_outs(model: LatencyModel) -> list[HoldOut]:
    found = []
    for name, hold_out in _TRIALS.items():
        if trial := run_trial(model._system, model._topology, *hold_out(model._system.points)):
            middle, high = np.quantile(trial.errors, [0.5, 0.9]).tolist()
            found.append(HoldOut(name, len(trial.errors), middle, high, float(trial.is_inside.mean())))
    return found


def judge(runs: Sequence[Results], baseline: LatencyModel) -> Normality:
    normality = Normality(baseline.system)
    known = {point.operation for point in baseline._system.points}
    for row in (row for results in runs for row in results.measurements):
        if not (point := point_of(row)):
            continue
        try:
            if operation_of(row.operation) not in known:
                raise UsageError(f"the baseline has no {row.operation}")
            estimate = baseline.estimate(
                row.operation, row.size_bytes, row.ranks, point.ranks_per_node, dtype=point.known_dtype
            )
        except UsageError as error:
            is_beyond = isinstance(error, BeyondOneNodeError)  # Its remedy names flags of `shoal predict`.
            why = (
                "the baseline was measured within one node, and these ranks span several"
                if is_beyond
                else str(error)
            )
            normality.unjudged[why] = normality.unjudged.get(why, 0) + 1
            continue
        normality.judged += 1
        if not estimate.low <= point.seconds <= estimate.high:
            normality.unusual.append(Unusual(row, estimate))
    return normality
