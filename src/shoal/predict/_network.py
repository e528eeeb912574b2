"""Estimates for layouts across nodes that were not measured, from the NICs."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.errors import UsageError
from shoal.ops import IN_BLOCKS
from shoal.predict._family import Family
from shoal.predict._guess import Array, Guess
from shoal.predict._structure import (
    PAIRWISE,
    USUAL_NORM,
    joined,
    rest_of,
    steps,
    traffic,
    traffic_between_nodes,
)

MAX_RANKS = 1 << 24
_PAYLOAD_SHARE = 0.9  # of a NIC's line rate
_HOP_SECONDS = 5e-6  # a step between nodes, with its software
_RATE_DOUBT, _FLOOR_DOUBT, _LAYOUT_DOUBT = 0.5, 1.0, 0.25


def _is_count(value: Any) -> bool:
    return isinstance(value, int | np.integer) and 1 <= int(value) <= MAX_RANKS


@dataclass(frozen=True)
class Topology:
    """What is known of a system's nodes."""

    ranks_per_node: int | None = None
    nics_per_node: int | None = None
    nic_gbps: float | None = None

    def __post_init__(self) -> None:
        for name in ("ranks_per_node", "nics_per_node"):
            if (value := getattr(self, name)) is not None and not _is_count(value):
                raise UsageError(f"{name} must be a whole number from 1 to {MAX_RANKS}, not {value!r}")
        if self.nic_gbps is not None and not (
            isinstance(self.nic_gbps, int | float) and 1e-3 <= self.nic_gbps <= 1e6
        ):
            raise UsageError(f"a NIC's speed must be from 0.001 to 1000000 Gbit/s, not {self.nic_gbps!r}")

    @property
    def has_network(self) -> bool:
        return self.nics_per_node is not None and self.nic_gbps is not None

    def nics_for(self, operation: str, per_node: float, busy: float) -> float:
        """What a group with `per_node` ranks on a node gets, while `busy` ranks there send. A rank drives one."""
        of_a_rank = min((self.nics_per_node or math.inf) / busy, 1)
        return of_a_rank if operation in PAIRWISE else of_a_rank * per_node


def from_the_nics(
    inside: Family, topology: Topology, sizes: Array, ranks: Array, per_node: int, busy: int
) -> Guess:
    """The slower of the NICs and the links inside a node sets the rate. Both add their steps to the floor."""
    operation, nodes = inside.operation, np.ceil(ranks / per_node)
    assert topology.nic_gbps
    rate = topology.nics_for(operation, per_node, busy) * topology.nic_gbps * 1e9 / 8 * _PAYLOAD_SHARE
    rest = sizes * traffic_between_nodes(operation, ranks, nodes) / rate
    local = max(per_node, 2)
    empty, doubled = inside.at(np.zeros(2), np.array([local, 2 * local])).seconds
    guess = inside.at(sizes, np.full(len(sizes), local))
    if per_node > 1:
        # What leaves a node passes its links too.
        more = traffic(operation, ranks) / traffic(operation, local)
        rest = np.maximum(rest, rest_of(guess.seconds, empty, USUAL_NORM) * more)
    if operation in IN_BLOCKS:  # a step for each rank
        floor = empty + (doubled - empty) / local * (ranks - local) + _HOP_SECONDS * (nodes - 1)
    else:
        floor = empty + _HOP_SECONDS * steps(operation, ranks, nodes) * np.ceil(traffic(operation, ranks))
    seconds = joined(floor, rest, USUAL_NORM)
    return guess.with_doubt(seconds, _RATE_DOUBT + (_FLOOR_DOUBT - _RATE_DOUBT) * floor / seconds)


def from_another_layout(
    across: Family, topology: Topology, sizes: Array, ranks: Array, per_node: int, busy: int
) -> Guess:
    """The rate follows the NICs that the group can use."""
    operation, theirs = across.operation, across.ranks_per_node
    assert theirs
    slowdown = topology.nics_for(operation, theirs, theirs) / topology.nics_for(operation, per_node, busy)
    if theirs == per_node and slowdown == 1:
        return across.at(sizes, ranks)
    # Steps count ranks in a ring, and nodes in a tree.
    alike = ranks if operation in IN_BLOCKS else np.ceil(np.ceil(ranks / per_node) * theirs)
    measured = across.ranks[-1]
    leaving = traffic_between_nodes(operation, ranks, np.ceil(ranks / per_node)) / traffic(operation, alike)
    leaving_there = traffic_between_nodes(operation, measured, max(measured / theirs, 2)) / traffic(
        operation, measured
    )
    guess = across.at(sizes * slowdown * leaving / leaving_there, alike)
    return guess.with_doubt(guess.seconds, _LAYOUT_DOUBT * (1 + abs(math.log2(slowdown))) ** 0.5)
