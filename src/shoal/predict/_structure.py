"""What the usual algorithms do: how many steps they take, and how many bytes they move.

A time has two parts. The *floor* is that of a call that moves nothing, and grows with the steps. The *rest* grows
with the bytes. They overlap in part, so the time is their p-norm: a sum at p = 1, and nearly the larger one at p
= 4.
"""

from typing import Any

import numpy as np

from shoal.ops import IN_BLOCKS, bus_factor
from shoal.predict._guess import Array

USUAL_NORM = 1.5
# Each rank has partners of its own, so it gains nothing from the other NICs of its node.
PAIRWISE = frozenset({"all_to_all", "send_recv"})


def steps(operation: str, ranks: Any, nodes: Any) -> Any:
    """`nodes` is None within one."""
    if operation == "send_recv":
        return np.ones_like(ranks, float)
    if operation in IN_BLOCKS or (operation == "all_reduce" and nodes is None):
        return ranks - 1.0
    return np.log2(ranks if nodes is None else nodes)


def traffic(operation: str, ranks: Any) -> Any:
    """The bus factor, for an array of rank counts."""
    return bus_factor(operation, ranks) * np.ones_like(ranks, float)


def traffic_between_nodes(operation: str, ranks: Any, nodes: Any) -> Any:
    """The share of the size that leaves a rank if the operation is pairwise, and else a node."""
    return 1 - 1 / nodes if operation == "all_to_all" else traffic(operation, ranks)


def rest_of(times: Array, floor: float, norm: float) -> Array:
    rest: Array = np.maximum(times**norm - floor**norm, 0) ** (1 / norm)
    return rest


def joined(floor: Any, rest: Any, norm: float) -> Array:
    time: Array = (floor**norm + rest**norm) ** (1 / norm)
    return time
