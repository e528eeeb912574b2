"""Tests the model on points that it has not seen."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shoal.errors import UsageError
from shoal.predict._guess import Array
from shoal.predict._model import LatencyModel
from shoal.predict._network import Topology
from shoal.predict._systems import Point, System

Split = tuple[list[Point], list[Point]]  # those kept, and those held out


@dataclass(frozen=True)
class Trial:
    errors: Array  # as shares of the measured times
    is_inside: Array  # the interval


def _octave(point: Point) -> int:
    """Sizes that differ only by their rounding to whole blocks are one."""
    return round(8 * math.log2(max(point.size_bytes, 1)))


def _by_size(points: Sequence[Point], pick: Callable[[list[int]], list[int]]) -> Split:
    """A size is held out in all dtypes, which would else give it away."""
    sizes = defaultdict(set)
    for point in points:
        sizes[point.operation, point.ranks, point.nodes].add(_octave(point))
    held = {key: set(pick(sorted(own))) for key, own in sizes.items()}
    return split(points, lambda point: _octave(point) in held[point.operation, point.ranks, point.nodes])


def split(points: Sequence[Point], is_held: Callable[[Point], bool]) -> Split:
    return [point for point in points if not is_held(point)], list(filter(is_held, points))


def every_second_size(points: Sequence[Point]) -> Split:
    return _by_size(points, lambda sizes: sizes[1:-1:2])


def largest_sizes(points: Sequence[Point]) -> Split:
    return _by_size(points, lambda sizes: sizes[-4:] if len(sizes) >= 8 else [])


def most_ranks(points: Sequence[Point]) -> Split:
    most = max(point.ranks for point in points)
    return split(points, lambda point: point.ranks == most)


def run_trial(system: System, topology: Topology, kept: list[Point], held: list[Point]) -> Trial | None:
    """None if the points that are kept cannot answer."""
    if not (kept and held):
        return None
    model, groups = LatencyModel(replace(system, points=kept), topology), defaultdict(list)
    for point in held:
        groups[point.operation, point.known_dtype, point.ranks_per_node].append(point)
    errors, is_inside = [], []
    for (operation, dtype, per_node), points in groups.items():
        sizes, ranks, times = np.array([(point.size_bytes, point.ranks, point.seconds) for point in points]).T
        try:
            estimate = model.estimate(operation, sizes, ranks, per_node, dtype=dtype)
        except UsageError:
            return None
        errors.append(np.abs(estimate.seconds / times - 1))
        is_inside.append((estimate.low <= times) & (times <= estimate.high))
    return Trial(np.concatenate(errors), np.concatenate(is_inside))
