"""Turns points into families of curves."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import median

import numpy as np

from shoal.ops import ELEMENT_BYTES, TABLE
from shoal.predict._curve import Curve
from shoal.predict._family import Family
from shoal.predict._structure import PAIRWISE, USUAL_NORM, joined, rest_of, traffic, traffic_between_nodes
from shoal.predict._systems import Point

# The operations whose curves stand in for one that has none, in the order of preference.
_FALLBACKS = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "broadcast", "reduce", "send_recv")
STAND_IN_DOUBT, _DTYPE_DOUBT = 0.4, 0.06


def stand_ins_for(operation: str) -> list[str]:
    preferred = TABLE[operation].predicted_like or operation
    return list(dict.fromkeys([operation, preferred, *_FALLBACKS, "gather", "scatter"]))


def _noise_of(points: Iterable[Point]) -> float:
    """From rows that repeat, and from their own iterations."""
    repeats, spreads = defaultdict(list), []
    for point in points:
        repeats[point.ranks, point.dtype, point.size_bytes].append(point.seconds)
        spreads.append(point.spread)
    differences = [np.log(times[0] / times[-1]) for times in repeats.values() if len(times) > 1]
    between_runs = float(np.quantile(np.abs(differences), 0.8)) if len(differences) >= 5 else 0.0
    return max(between_runs / 2**0.5, min(median(spreads), 0.5))


def _likest_dtype(points: Sequence[Point], dtype: str | None) -> str:
    """Some devices reduce int8 more slowly, so dtypes are not averaged. Training mostly moves 16 bits."""
    counts, width = Counter(point.dtype for point in points), ELEMENT_BYTES.get(dtype or "", 2)
    return max(
        counts, key=lambda own: (own == dtype, ELEMENT_BYTES.get(own) == width, "float" in own, counts[own])
    )


def _curve_of(points: Sequence[Point], dtype: str | None, noise: float) -> Curve:
    """Other dtypes count by their bytes, where the one that is asked for has nothing near."""
    asked, dtype = dtype, _likest_dtype(points, dtype)
    if asked and ELEMENT_BYTES[asked] != ELEMENT_BYTES.get(dtype):
        noise = math.hypot(noise, _DTYPE_DOUBT)
    own = [point.size_bytes for point in points if point.dtype == dtype]
    least, most = min(own), max(own)
    by_size = defaultdict(list)
    for point in points:
        if point.dtype == dtype or not least <= point.size_bytes <= most:
            by_size[point.size_bytes].append(point.seconds)
    sizes = sorted(by_size)
    return Curve(sizes, [median(by_size[size]) for size in sizes], noise)


def _load(operation: str, ranks: int, per_node: float | None) -> float:
    """The share of the size that passes the slowest link. Across nodes that is a NIC, and a ring uses them all."""
    if per_node is None:
        return float(traffic(operation, ranks))
    leaving = traffic_between_nodes(operation, ranks, max(ranks / per_node, 2))
    return float(leaving if operation in PAIRWISE else leaving / per_node)


def _standing_in(curve: Curve, theirs: str, ours: str, ranks: int, per_node: float | None) -> Curve:
    if ours == "barrier":
        return Curve([0], [curve.floor], curve.noise)
    times = curve.trend(curve.sizes) / curve.bumps(curve.sizes)  # A bump would be scaled as if it were bytes.
    passes = [1 + (operation == "all_reduce") / 2 for operation in (ours, theirs)]
    rest = (
        rest_of(times, curve.floor, USUAL_NORM)
        * _load(ours, ranks, per_node)
        / _load(theirs, ranks, per_node)
    )
    return Curve(curve.sizes, joined(curve.floor * passes[0] / passes[1], rest, USUAL_NORM), curve.noise)


def family_of(
    points: Sequence[Point], operation: str, dtype: str | None, ranks_per_node: float | None
) -> Family:
    """The `points` are all of one operation, which may be a stand-in."""
    by_ranks, noise, theirs = defaultdict(list), _noise_of(points), points[0].operation
    for point in points:
        by_ranks[point.ranks].append(point)
    curves = {ranks: _curve_of(own, dtype, noise) for ranks, own in by_ranks.items()}
    if theirs != operation:
        curves = {
            ranks: _standing_in(curve, theirs, operation, ranks, ranks_per_node)
            for ranks, curve in curves.items()
        }
    return Family(operation, curves, ranks_per_node)
