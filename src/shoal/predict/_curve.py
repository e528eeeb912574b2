"""Time against size, for one operation on one layout of ranks."""

from collections.abc import Sequence

import numpy as np

from shoal.predict._guess import EXTRAPOLATED, INTERPOLATED, MEASURED, Array, Guess

MIN_NOISE = 0.025
# Past the largest size, the slope on logarithmic axes closes this share of its gap to 1 with each doubling.
_CLOSING = 0.45
_CREEP = 0.15
_TAIL_DOUBT, _GAP_DOUBT = 0.03, 0.45
SPIKE = 1.5  # times the median of a point and its neighbours
_FLAT = 0.05  # a slope
_BEND_DOUBT = 0.65
_USUAL_KNEE = 1 << 17  # the size whose bytes take as long as the floor, within a factor of ten or so
_USUAL_BEND = 0.15  # for a curve too short to show its own


def running_median(values: Array, reach: int = 1) -> Array:
    """It takes out spikes, and leaves a rising sequence as it is."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(values, reach, "edge"), 2 * reach + 1)
    smooth: Array = np.median(windows, 1)
    return smooth


def misses_by_neighbours(sizes: Array, times: Array) -> Array:
    """For each inner point, the logarithm of its time over what a line between its neighbours says."""
    share = (sizes[1:-1] - sizes[:-2]) / (sizes[2:] - sizes[:-2])
    misses: Array = np.log(times[1:-1] / (times[:-2] + share * (times[2:] - times[:-2])))
    return misses


class Curve:
    def __init__(self, sizes: Sequence[float] | Array, times: Sequence[float] | Array, noise: float) -> None:
        """`sizes` rise. `noise` is the spread of a repeated measurement."""
        self.sizes, self.times = np.array(sizes, float), np.array(times, float)
        self.noise = max(noise, MIN_NOISE)
        usual = running_median(self.times)
        self._smooth = np.where(np.abs(np.log(self.times / usual)) > np.log(SPIKE), usual, self.times)
        self._is_flat = np.diff(np.log(self._smooth), prepend=0) < _FLAT * np.diff(
            np.log1p(self.sizes), prepend=0
        )
        self._rising = np.minimum.accumulate(self._smooth[::-1])[::-1]
        self._bends = self._bends_by_point()
        self.floor, self.is_floor_seen = self._find_floor()
        self._gap = self._find_gap()

    def _bends_by_point(self) -> Array:
        """How far a straight line misses, near each point and anywhere on the curve."""
        if len(self.sizes) < 4:
            return np.full(len(self.sizes), _USUAL_BEND)
        misses = np.pad(np.abs(misses_by_neighbours(self.sizes, self.times)), 1, "edge")
        bends: Array = (misses + np.quantile(misses, 0.8)) / 2
        return bends

    def _between(self, sizes: Array | float) -> Array:
        return np.asarray(np.interp(sizes, self.sizes, self._smooth))

    def _find_floor(self) -> tuple[float, bool]:
        """The time of a call that moves nothing, and whether the curve reaches down to it."""
        first = float(self._smooth[0])
        later = min(4 * max(self.sizes[0], 1), self.sizes[-1])
        rise = max(float(self._between(later)) - first, 0) / max(later - self.sizes[0], 1)
        if rise * self.sizes[0] < 0.1 * first and (len(self.sizes) > 1 or self.sizes[0] < 1 << 14):
            return float(np.median(self.times[:3][self.times[:3] < 1.3 * first])), True
        return max(first - rise * self.sizes[0] if rise else 0, first / 50), False

    def _find_gap(self) -> float:
        """By how much the slope at the largest size falls short of 1."""
        last = self.sizes[-1]
        if last <= max(self.sizes[0], 1):
            return 1.0 if self.is_floor_seen else 0.3
        earlier = np.maximum([last / 2, last / 4], max(self.sizes[0], 1))
        slopes = np.log(self._smooth[-1] / self._between(earlier)) / np.log(last / earlier)
        # The slope over two doublings is less noisy, but older.
        gap = np.clip(np.mean((1 - slopes) * [1, 1 - _CLOSING / 2]), 0, 1)
        # A small gap is less a latency's, which halves at once, than a bandwidth's that still creeps up.
        return float(gap + _CREEP * np.sqrt(gap) * (1 - gap))

    def _lost_by_gap(self, doublings: Array) -> Array:
        keeping = 1 - _CLOSING
        lost: Array = np.log(2) * self._gap * keeping * (1 - keeping**doublings) / _CLOSING
        return lost

    def trend(self, sizes: Array) -> Array:
        """Without the spikes, and continued at both ends."""
        times, first, last = self._between(sizes), self.sizes[0], max(self.sizes[-1], 1)
        if (is_below := sizes < first).any():
            times[is_below] = self.floor + (self._smooth[0] - self.floor) * sizes[is_below] / first
        if (is_above := sizes > last).any():
            # A curve that ends while it is flat need not begin to rise just there.
            knee = last * max(_USUAL_KNEE / last, 1) ** self._gap**3
            ratio = np.maximum(sizes[is_above] / knee, 1)
            times[is_above] *= ratio * np.exp(-self._lost_by_gap(np.log2(ratio)))
        return times

    def bumps(self, sizes: Array) -> Array:
        """How many times slower the trend is than at any larger size, and 1 at least."""
        ratios: Array = np.interp(sizes, self.sizes, self._smooth / self._rising)
        return ratios

    def at(self, sizes: Array) -> Guess:
        seconds, last = self.trend(sizes), len(self.sizes) - 1
        index = np.searchsorted(self.sizes, sizes).clip(max=last)
        is_measured = self.sizes[index] == sizes
        # Where a curve is flat its ups and downs are noise, and both neighbours count alike.
        is_flat = self._is_flat[index] & (index > 0) & (sizes < self.sizes[-1])
        seconds[is_flat] = np.interp(np.log1p(sizes[is_flat]), np.log1p(self.sizes), self._smooth)
        doubt = _BEND_DOUBT * (self._bends[index] + self._bends[(index - 1).clip(0)]) / 2
        basis = np.full(len(sizes), INTERPOLATED, np.int8)
        if (is_below := sizes < self.sizes[0]).any():
            unseen = np.log(self._smooth[0] / seconds[is_below])
            doubt[is_below], basis[is_below] = (
                self.noise + (not self.is_floor_seen) * unseen / 2,
                EXTRAPOLATED,
            )
        if (is_above := sizes > self.sizes[-1]).any():
            doublings = np.log2(sizes[is_above] / max(self.sizes[-1], 1))
            # A curve that has hardly begun to rise says little about the bandwidth.
            doubt[is_above] = (
                _GAP_DOUBT * self._lost_by_gap(doublings) + (_TAIL_DOUBT + self._gap**3 / 2) * doublings**0.5
            )
            basis[is_above] = EXTRAPOLATED
        seconds[is_measured], doubt[is_measured], basis[is_measured] = (
            self.times[index[is_measured]],
            0,
            MEASURED,
        )
        return Guess(seconds, np.sqrt(doubt**2 + self.noise**2), basis)
