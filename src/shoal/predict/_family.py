"""Time against the number of ranks, from the curves of one operation: all within a node, or all across nodes.

An estimate starts from the nearest measured curve, its *anchor*. The floor is moved along a line in the algorithm's
steps, and the rest by the bytes that a rank moves. What that structure misses between two measured curves is their
*drift*, as when PCIe links are shared: it is spread evenly between them, and fades beyond them.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from shoal.ops import IN_BLOCKS
from shoal.predict._curve import Curve, running_median
from shoal.predict._guess import INTERPOLATED, Array, Guess
from shoal.predict._structure import USUAL_NORM, joined, rest_of, steps, traffic

_NORMS = (USUAL_NORM, 1.0, 2.0, 4.0)
_GRID = np.arange(0, 45, 1.0)  # of sizes, as powers of two
_CHANCE_DRIFT = 0.3  # Less than this is more likely a switch of protocol than a trend.
_DRIFT_KEPT, _DRIFT_FADING = 0.9, 0.6  # in the first doubling, and from each to the next
_SLICING = 0.25  # More ranks cut a buffer finer, and small slices are slower: by this power of their number.
_DOUBT_WITHIN, _DOUBT_ACROSS, _DRIFT_DOUBT = 0.1, 0.21, 0.4


class Family:
    def __init__(self, operation: str, curves: Mapping[int, Curve], ranks_per_node: float | None) -> None:
        """`curves` are by their ranks. `ranks_per_node` is None within one node."""
        self.operation, self.ranks_per_node = operation, ranks_per_node
        self.ranks = np.array(sorted(curves))
        self._curves = [curves[ranks] for ranks in sorted(curves)]
        self._pair = cache(self._fit_pair)

    def _nodes(self, ranks: Any) -> Any:
        return self.ranks_per_node and np.maximum(ranks / self.ranks_per_node, 2)

    def _steps(self, ranks: Any) -> Any:
        return steps(self.operation, ranks, self._nodes(ranks))

    def _traffic(self, ranks: Any) -> Any:
        return traffic(self.operation, ranks)

    @property
    def _usual_share(self) -> float:
        """Of a floor that is due to the steps, where the curves do not tell."""
        if self.ranks_per_node is None:
            return 0.7 if self.operation in IN_BLOCKS | {"all_reduce"} else 0.25
        # Across nodes each partner costs a message of its own, and a tree's levels are few.
        return 1.0 if self.operation == "all_to_all" else 0.7 if self.operation in IN_BLOCKS else 0.25

    def _floor_line(self, low: int, high: int) -> float:
        """What a step adds to the floor."""
        one, other = self._curves[low], self._curves[high]
        added = self._steps(self.ranks[high]) - self._steps(self.ranks[low])
        at_most = other.floor / self._steps(self.ranks[high])
        if added <= 0 or not (one.is_floor_seen and other.is_floor_seen):
            return float(at_most * self._usual_share)
        return float(np.clip((other.floor - one.floor) / added, 0, at_most))

    def _moved(self, anchor: int, sizes: Array, ranks: Any, per_step: float, norm: float) -> Array:
        curve, own = self._curves[anchor], self.ranks[anchor]
        floor = np.maximum(
            curve.floor + per_step * (self._steps(ranks) - self._steps(own)), curve.floor / own
        )
        finer = (ranks / own) ** _SLICING
        # A bump above the floor would count as bytes, and be carried to other ranks. So it fades instead.
        times = curve.trend(sizes / finer) / curve.bumps(sizes / finer) ** (
            1 - np.minimum(finer, 1 / finer) ** 2
        )
        rest = rest_of(times, curve.floor, norm) * finer
        return joined(floor, rest * self._traffic(ranks) / self._traffic(own), norm)

    def _fit_pair(self, low: int, high: int) -> tuple[float, float, Array]:
        """The floor's line, the norm that fits best, and the drift at each size of the grid."""
        per_step = self._floor_line(low, high)
        if low == high:
            return per_step, USUAL_NORM, np.zeros(len(_GRID))
        sizes, upper = 2**_GRID, self._curves[high]
        is_seen = (sizes >= upper.sizes[0] / 2) & (sizes <= 2 * max(upper.sizes[-1], 1))
        drifts = {
            norm: np.log(upper.trend(sizes) / self._moved(low, sizes, self.ranks[high], per_step, norm))
            for norm in _NORMS
        }
        norm = min(
            _NORMS, key=lambda norm: np.abs(drifts[norm][is_seen]).sum() * (1 if norm == USUAL_NORM else 1.2)
        )
        return per_step, norm, drifts[norm]

    def _between(self, low: int, sizes: Array, ranks: Array) -> Guess:
        per_step, norm, drift = self._pair(low, low + 1)
        share = np.log(ranks / self.ranks[low]) / np.log(self.ranks[low + 1] / self.ranks[low])
        here = np.interp(np.log2(np.maximum(sizes, 1)), _GRID, drift)
        seconds = self._moved(low, sizes, ranks, per_step, norm) * np.exp(here * share)
        span = np.log2(self.ranks[low + 1] / self.ranks[low])
        doubt = (self._doubt * span**0.5 + _DRIFT_DOUBT * np.abs(here)) * np.sqrt(2 * share * (1 - share))
        return self._curves[low + 1].at(sizes).with_doubt(seconds, doubt, INTERPOLATED)

    @property
    def _doubt(self) -> float:
        return _DOUBT_WITHIN if self.ranks_per_node is None else _DOUBT_ACROSS

    def _beyond(self, anchor: int, sizes: Array, ranks: Array) -> Guess:
        low, high = (max(anchor - 1, 0), anchor) if anchor else (0, min(1, len(self.ranks) - 1))
        per_step, norm, drift = self._pair(low, high)
        # By doubling, and smoothed, since a protocol's bump lies elsewhere at another number of ranks.
        drift = running_median(drift, 3) / max(np.log2(self.ranks[high] / self.ranks[low]), 1)
        trend = drift * drift**2 / (drift**2 + _CHANCE_DRIFT**2)
        if self.ranks_per_node and ranks[0] > self.ranks[-1]:
            trend = np.maximum(trend, 0)  # More nodes do not go on making a call faster.
        powers, doublings = np.log2(np.maximum(sizes, 1)), np.log2(ranks / self.ranks[anchor])
        reach = _DRIFT_KEPT * (1 - _DRIFT_FADING ** np.abs(doublings)) / (1 - _DRIFT_FADING)
        seconds = self._moved(anchor, sizes, ranks, per_step, norm)
        seconds *= np.exp(np.interp(powers, _GRID, trend) * reach * np.sign(doublings))
        doubt = self._doubt * (1 + (low == high)) + _DRIFT_DOUBT * np.abs(np.interp(powers, _GRID, drift))
        return self._curves[anchor].at(sizes).with_doubt(seconds, doubt * np.abs(doublings) ** 0.7)

    def at(self, sizes: Array, ranks: Array) -> Guess:
        guess, last = Guess.zeros(len(sizes)), len(self.ranks) - 1
        # Odd places are the measured numbers of ranks, and even ones the ranges around them.
        places = np.searchsorted(self.ranks, ranks, "left") + np.searchsorted(self.ranks, ranks, "right")
        for place in np.bincount(places).nonzero()[0].tolist():
            here = (places == place).nonzero()[0]
            if place % 2:
                part = self._curves[place // 2].at(sizes[here])
            elif 0 < place // 2 <= last:
                part = self._between(place // 2 - 1, sizes[here], ranks[here])
            else:
                part = self._beyond(min(place // 2, last), sizes[here], ranks[here])
            guess.put(here, part)
        return guess
