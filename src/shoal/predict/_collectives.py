"""Estimates for every combination of some operations, sizes and numbers of ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal.errors import UsageError
from shoal.predict._model import LatencyModel
from shoal.units import KIB

_DEFAULT_SIZES = tuple(KIB << power for power in range(0, 21, 4))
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


def estimate_collectives(
    model: LatencyModel,
    operations: Sequence[str],
    sizes: Sequence[int],
    ranks: Sequence[int],
    dtype: str | None,
) -> list[Answer]:
    """An empty list gets a default: all_reduce if it was measured and otherwise every measured operation, sizes
    from 1 KiB to 1 GiB, and the measured numbers of ranks.
    """
    measured = dict.fromkeys(point.operation for point in model._system.points)
    operations = operations or (["all_reduce"] if "all_reduce" in measured else list(measured))
    sizes, ranks = sizes or _DEFAULT_SIZES, ranks or sorted({point.ranks for point in model._system.points})
    if len(operations) * len(sizes) * len(ranks) > _MAX_ANSWERS:
        raise UsageError(
            f"that is more than the limit of {_MAX_ANSWERS} estimates; use shoal.predict.LatencyModel"
        )
    answers = []
    for operation in operations:
        nbytes = [0] if operation == "barrier" else sizes
        for count in ranks:
            found = model.estimate(operation, nbytes, count, dtype=dtype)
            columns = (each.tolist() for each in (found.seconds, found.low, found.high, found.basis))
            answers += [Answer(operation, count, *row) for row in zip(nbytes, *columns, strict=True)]
    return answers
