"""Times with their uncertainty, as the parts of the model hand them on."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
BASES = ("measured", "interpolated", "extrapolated")
MEASURED, INTERPOLATED, EXTRAPOLATED = range(3)


class Guess(NamedTuple):
    seconds: Array
    spread: Array  # the 80% interval reaches exp(spread) times as far, each way
    basis: Array

    @classmethod
    def zeros(cls, count: int) -> "Guess":
        return cls(np.zeros(count), np.zeros(count), np.zeros(count, np.int8))

    def put(self, where: Any, part: "Guess") -> None:
        for whole, values in zip(self, part, strict=True):
            whole[where] = values

    def with_doubt(self, seconds: Array, doubt: Any, basis: int = EXTRAPOLATED) -> "Guess":
        return Guess(seconds, np.sqrt(self.spread**2 + doubt**2), np.maximum(self.basis, basis))
