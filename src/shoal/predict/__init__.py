"""Estimates of communication time, from a few measurements to any size and number of ranks."""

from shoal.predict._model import Estimate, LatencyModel

__all__ = ["Estimate", "LatencyModel"]
