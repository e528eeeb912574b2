"""The one vocabulary for operations and their sizes.

A size is bytes as nccl-tests counts them: the larger of one rank's send and receive buffer.
"""

from typing import Literal

Operation = Literal[
    "all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter", "gather", "scatter", "all_to_all"
]
Reduction = Literal["sum", "product", "min", "max", "avg", "band", "bor", "bxor"]


def bus_bandwidth(operation: Operation, nbytes: int, ranks: int, seconds: float) -> float:
    """Bytes per second, scaled as in nccl-tests so that it compares with a link's speed at any rank count."""
    if operation in ("broadcast", "reduce"):
        return nbytes / seconds
    passes = 2 if operation == "all_reduce" else 1
    return passes * (ranks - 1) / ranks * nbytes / seconds
