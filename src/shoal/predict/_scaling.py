"""Time against the number of ranks, from one operation's curves, either all within a node or all across nodes.

An estimate rescales a nearby measured curve with the alpha-beta model: the latency term by the algorithm's steps,
and the bandwidth term by the bytes that a rank moves. The *residual* is the logarithm of what that rescaling misses
from one measured curve to the next, as when ranks share PCIe links. It is interpolated between the two curves, and
decays beyond them.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from shoal.ops import IN_BLOCKS
from shoal.predict._alpha_beta import DEFAULT_NORM, bandwidth_term_of, steps, total_time, traffic
from shoal.predict._curve import Curve, running_median
from shoal.predict._prediction import INTERPOLATED, Array, Prediction

# The exponents of the alpha-beta model that are tried. Each has a factor for its error, which favours the default.
_NORM_PENALTIES = {DEFAULT_NORM: 1, 1.0: 1.2, 2.0: 1.2, 4.0: 1.2}
_LOG_SIZES = np.arange(0, 45, 1.0)  # Residuals are kept for these powers of two.
_RESIDUAL_NOISE = 0.3  # A smaller residual is more likely a switch of protocol than a trend, and is damped.
# The first doubling of ranks beyond the data keeps 90% of the residual, and each further one 60% of the previous.
_RESIDUAL_KEPT, _RESIDUAL_DECAY = 0.9, 0.6
# With k times the ranks the chunks are smaller, so a call gets the bandwidth of a size k ** 0.25 times smaller.
_CHUNK_EXPONENT = 0.25
# The uncertainty for a doubling of the ranks within a node and across nodes, and per unit of residual.
_INTRA_NODE_UNCERTAINTY, _INTER_NODE_UNCERTAINTY, _RESIDUAL_UNCERTAINTY = 0.1, 0.21, 0.4


class ScalingModel:
    def __init__(self, operation: str, curves: Mapping[int, Curve], ranks_per_node: float | None) -> None:
        """`curves` maps a number of ranks to its curve. `ranks_per_node` is None within one node."""
        self.operation, self.ranks_per_node = operation, ranks_per_node
        self.ranks = np.array(sorted(curves))
        self._curves = [curves[ranks] for ranks in sorted(curves)]
        self._uncertainty = _INTRA_NODE_UNCERTAINTY if ranks_per_node is None else _INTER_NODE_UNCERTAINTY
        self._cached_fit = cache(self._fit)

    def _steps(self, ranks: Any) -> Any:
        nodes = self.ranks_per_node and np.maximum(ranks / self.ranks_per_node, 2)
        return steps(self.operation, ranks, nodes)

    def _default_step_fraction(self) -> float:
        """The fraction of the latency that the steps are assumed to cause, if the curves do not show it."""
        if self.ranks_per_node is None:
            return 0.7 if self.operation in IN_BLOCKS | {"all_reduce"} else 0.25
        # Across nodes each peer costs a message of its own, while a tree has few levels.
        return 1.0 if self.operation == "all_to_all" else 0.7 if self.operation in IN_BLOCKS else 0.25

    def _latency_per_step(self, low: int, high: int) -> float:
        lower, upper = self._curves[low], self._curves[high]
        added_steps = self._steps(self.ranks[high]) - self._steps(self.ranks[low])
        limit = upper.latency / self._steps(self.ranks[high])
        if added_steps <= 0 or not (lower.is_latency_measured and upper.is_latency_measured):
            return float(limit * self._default_step_fraction())
        return float(np.clip((upper.latency - lower.latency) / added_steps, 0, limit))

    def _rescale(self, index: int, sizes: Array, ranks: Any, per_step: float, norm: float) -> Array:
        """The times on `ranks` ranks, by the alpha-beta model alone, from the curve at `index`."""
        curve, measured = self._curves[index], self.ranks[index]
        latency = curve.latency + per_step * (self._steps(ranks) - self._steps(measured))
        chunking = (ranks / measured) ** _CHUNK_EXPONENT
        # A bump would count as part of the bandwidth term and grow with it, so it is faded out instead.
        fading = 1 - np.minimum(chunking, 1 / chunking) ** 2
        times = curve.trend(sizes / chunking) / curve.bumps(sizes / chunking) ** fading
        bandwidth_term = bandwidth_term_of(times, curve.latency, norm) * chunking
        bandwidth_term = bandwidth_term * traffic(self.operation, ranks) / traffic(self.operation, measured)
        return total_time(np.maximum(latency, curve.latency / measured), bandwidth_term, norm)

    def _fit(self, low: int, high: int) -> tuple[float, float, Array]:
        """For the curves at two indices, returns the latency per step, the best norm, and the residuals."""
        per_step = self._latency_per_step(low, high)
        if low == high:
            return per_step, DEFAULT_NORM, np.zeros(len(_LOG_SIZES))
        sizes, upper = 2**_LOG_SIZES, self._curves[high]
        is_near_data = (sizes >= upper.sizes[0] / 2) & (sizes <= 2 * max(upper.sizes[-1], 1))
        residuals = {
            norm: np.log(upper.trend(sizes) / self._rescale(low, sizes, self.ranks[high], per_step, norm))
            for norm in _NORM_PENALTIES
        }
        best = min(
            residuals, key=lambda norm: np.abs(residuals[norm][is_near_data]).sum() * _NORM_PENALTIES[norm]
        )
        return per_step, best, residuals[best]

    def _interpolate(self, low: int, sizes: Array, ranks: Array) -> Prediction:
        per_step, norm, residuals = self._cached_fit(low, low + 1)
        ratio = self.ranks[low + 1] / self.ranks[low]
        fraction = np.log(ranks / self.ranks[low]) / np.log(ratio)
        residual = np.interp(np.log2(np.maximum(sizes, 1)), _LOG_SIZES, residuals)
        seconds = self._rescale(low, sizes, ranks, per_step, norm) * np.exp(residual * fraction)
        uncertainty = self._uncertainty * np.log2(ratio) ** 0.5 + _RESIDUAL_UNCERTAINTY * np.abs(residual)
        uncertainty *= np.sqrt(2 * fraction * (1 - fraction))  # It is largest midway between the curves.
        return self._curves[low + 1].predict(sizes).derive(seconds, uncertainty, INTERPOLATED)

    def _extrapolate(self, nearest: int, sizes: Array, ranks: Array) -> Prediction:
        low, high = (nearest - 1, nearest) if nearest else (0, min(1, len(self.ranks) - 1))
        per_step, norm, residuals = self._cached_fit(low, high)
        # The residuals per doubling are smoothed, because a protocol's bump moves with the number of ranks.
        residuals = running_median(residuals, 3) / max(np.log2(self.ranks[high] / self.ranks[low]), 1)
        trend = residuals * residuals**2 / (residuals**2 + _RESIDUAL_NOISE**2)
        if self.ranks_per_node and ranks[0] > self.ranks[-1]:
            trend = np.maximum(trend, 0)  # Adding nodes does not keep making a call faster.
        log_sizes, doublings = np.log2(np.maximum(sizes, 1)), np.log2(ranks / self.ranks[nearest])
        weight = _RESIDUAL_KEPT * (1 - _RESIDUAL_DECAY ** np.abs(doublings)) / (1 - _RESIDUAL_DECAY)
        seconds = self._rescale(nearest, sizes, ranks, per_step, norm)
        seconds *= np.exp(np.interp(log_sizes, _LOG_SIZES, trend) * weight * np.sign(doublings))
        of_residual = _RESIDUAL_UNCERTAINTY * np.abs(np.interp(log_sizes, _LOG_SIZES, residuals))
        uncertainty = self._uncertainty * (2 if low == high else 1) + of_residual
        return self._curves[nearest].predict(sizes).derive(seconds, uncertainty * np.abs(doublings) ** 0.7)

    def predict(self, sizes: Array, ranks: Array) -> Prediction:
        prediction, last = Prediction.zeros(len(sizes)), len(self.ranks) - 1
        # Bin 2i + 1 is the measured number of ranks at index i, and the even bins are the ranges around those.
        bins = np.searchsorted(self.ranks, ranks, "left") + np.searchsorted(self.ranks, ranks, "right")
        for number in np.bincount(bins).nonzero()[0].tolist():
            selected, (index, is_measured) = (bins == number).nonzero()[0], divmod(number, 2)
            if is_measured:
                part = self._curves[index].predict(sizes[selected])
            elif 0 < index <= last:
                part = self._interpolate(index - 1, sizes[selected], ranks[selected])
            else:
                part = self._extrapolate(min(index, last), sizes[selected], ranks[selected])
            prediction.put(selected, part)
        return prediction
