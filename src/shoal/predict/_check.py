"""Checks whether measurements are plausible, both against their neighbours and against the model of a baseline."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import inf
from statistics import median

from shoal.errors import UsageError
from shoal.predict._curve import OUTLIER_FACTOR
from shoal.predict._model import BeyondOneNodeError, Estimate, LatencyModel
from shoal.predict._systems import Point, operation_of, point_of
from shoal.results import Measurement, Results


@dataclass(frozen=True)
class Suspect:
    point: Point
    expected_seconds: float
    why: str


@dataclass(frozen=True)
class Unusual:
    """A measurement that lies outside the 80% interval of its estimate."""

    row: Measurement
    estimate: Estimate

    @property
    def ratio(self) -> float:
        return float((self.row.time_seconds or 0) / self.estimate.seconds)


@dataclass
class Normality:
    """How a run compares with the model of a baseline."""

    system: str
    judged: int = 0
    unusual: list[Unusual] = field(default_factory=list)
    unjudged: dict[str, int] = field(default_factory=dict)  # counts the rows with no estimate, by reason

    def has_slow_rows(self, tolerance: float) -> bool:
        return any(
            (each.row.time_seconds or 0) > each.estimate.high * (1 + tolerance) for each in self.unusual
        )


def _time_at_neighbours_bandwidth(sizes: list[int], times: list[float], index: int) -> float:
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
        fastest = min(point.seconds for point in by_size[size])
        by_bandwidth = _time_at_neighbours_bandwidth(sizes, times, index) if index else inf
        for point in by_size[size]:
            # Two neighbours must disagree with a row, so that one bad row does not make its neighbours suspect.
            if len(after) > 1 and point.seconds > OUTLIER_FACTOR * max(after):
                yield Suspect(point, max(after), "slower than larger sizes")
            elif len(before) > 1 and point.seconds * OUTLIER_FACTOR < min(before):
                yield Suspect(point, min(before), "faster than smaller sizes")
            elif point.seconds > OUTLIER_FACTOR * fastest:
                yield Suspect(point, fastest, "slower than its repeat")
            elif point.seconds > OUTLIER_FACTOR * by_bandwidth:
                yield Suspect(point, by_bandwidth, "slower by the byte than its neighbours")


def suspects_in(points: Sequence[Point]) -> list[Suspect]:
    curves = defaultdict(list)
    for point in points:
        curves[point.operation, point.dtype, point.ranks, point.nodes].append(point)
    return [suspect for curve in curves.values() for suspect in _suspects_in_curve(curve)]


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
            why = str(error)
            if isinstance(error, BeyondOneNodeError):  # Its message names flags that only `predict` has.
                why = "the baseline was measured within one node, and these ranks span several"
            normality.unjudged[why] = normality.unjudged.get(why, 0) + 1
            continue
        normality.judged += 1
        if not estimate.low <= point.seconds <= estimate.high:
            normality.unusual.append(Unusual(row, estimate))
    return normality
