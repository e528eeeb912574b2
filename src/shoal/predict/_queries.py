"""A table of estimates, from lists of what is asked."""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal.errors import UsageError
from shoal.predict._model import LatencyModel
from shoal.units import KIB

USUAL_SIZES = tuple(KIB << power for power in range(0, 21, 4))
_MAX_ANSWERS = 10_000


@dataclass(frozen=True)
class Answer:
    operation: str
    ranks: int
    size_bytes: int
    seconds: float
    low_seconds: float
    high_seconds: float
    basis: str


def answer(
    model: LatencyModel,
    operations: Sequence[str],
    sizes: Sequence[int],
    ranks: Sequence[int],
    dtype: str | None,
) -> list[Answer]:
    """An empty list stands for all_reduce or else what was measured, for some usual sizes, and for the measured
    ranks.
    """
    measured = dict.fromkeys(point.operation for point in model._system.points)
    operations = operations or (["all_reduce"] if "all_reduce" in measured else list(measured))
    sizes, ranks = sizes or USUAL_SIZES, ranks or sorted({point.ranks for point in model._system.points})
    if len(operations) * len(sizes) * len(ranks) > _MAX_ANSWERS:
        raise UsageError(
            f"that is more than the limit of {_MAX_ANSWERS} estimates; use shoal.predict.LatencyModel"
        )
    answers = []
    for operation in operations:
        own = [0] if operation == "barrier" else sizes
        for count in ranks:
            found = model.estimate(operation, own, count, dtype=dtype)
            columns = (each.tolist() for each in (found.seconds, found.low, found.high, found.basis))
            answers += [Answer(operation, count, *row) for row in zip(own, *columns, strict=True)]
    return answers
