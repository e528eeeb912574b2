"""The arrays of times and uncertainties that the parts of the model pass to each other."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
# What an estimate is based on, from the most reliable to the least.
BASES = ("measured", "interpolated", "extrapolated")
MEASURED, INTERPOLATED, EXTRAPOLATED = range(3)


class Prediction(NamedTuple):
    seconds: Array
    uncertainty: Array  # The 80% interval is from seconds / exp(uncertainty) to seconds * exp(uncertainty).
    basis: Array  # indices into BASES

    @classmethod
    def zeros(cls, count: int) -> "Prediction":
        return cls(np.zeros(count), np.zeros(count), np.zeros(count, np.int8))

    def put(self, indices: Any, part: "Prediction") -> None:
        for whole, values in zip(self, part, strict=True):
            whole[indices] = values

    def derive(self, seconds: Array, uncertainty: Any, basis: int = EXTRAPOLATED) -> "Prediction":
        """Returns `seconds` as a prediction that builds on this one. Independent uncertainties add as squares."""
        return Prediction(
            seconds, np.sqrt(self.uncertainty**2 + uncertainty**2), np.maximum(self.basis, basis)
        )
