"""Says which ranks form the groups of a task."""

from dataclasses import dataclass
from functools import cached_property

from shoal.workloads import Strided


@dataclass(frozen=True)
class Topology:
    nodes: list[list[int]]  # the ranks of each node, with the nodes in the order of their lowest rank
    names: list[str]  # the host name of each node

    @cached_property
    def size(self) -> int:
        return sum(map(len, self.nodes))

    @cached_property
    def node_of(self) -> dict[int, int]:
        return {rank: node for node, ranks in enumerate(self.nodes) for rank in ranks}

    def local_index(self, rank: int) -> int:
        return self.nodes[self.node_of[rank]].index(rank)

    def count_nodes(self, ranks: list[int]) -> int:
        return len({self.node_of[rank] for rank in ranks})


@dataclass(frozen=True)
class AllRanks:
    """All ranks of the job, in groups with a regular stride. No particular nodes or devices are needed."""

    nodes = 0  # any number
    device_ids = ()

    name: str  # such as "tp", or empty
    groups: int
    pattern: Strided

    @classmethod
    def one_group(cls, ranks: int) -> "AllRanks":
        return cls("", 1, Strided(1, ranks))

    def __str__(self) -> str:
        return f"{self.groups} x {self.size} ranks"

    @property
    def size(self) -> int:
        return self.pattern.size

    def members(self, rank: int, topology: Topology) -> list[int]:
        return self.pattern.members(rank)

    def device_id(self, rank: int, topology: Topology) -> int | None:
        return None

    def skip_reason(self, topology: Topology) -> str:
        return ""


@dataclass(frozen=True)
class OnNodes:
    """The groups of a DLComm config. On each of the job's first `nodes` nodes, they use one rank per device id."""

    name: str  # flatview (one group), within_node (a group per node) or across_node (a group per device id)
    nodes: int
    device_ids: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.groups} x {self.size} ranks {self.name}"

    @property
    def groups(self) -> int:
        return {"flatview": 1, "within_node": self.nodes, "across_node": len(self.device_ids)}[self.name]

    @property
    def size(self) -> int:
        return self.nodes * len(self.device_ids) // self.groups

    def members(self, rank: int, topology: Topology) -> list[int]:
        """The ranks in the same group as `rank`. The list is empty if that rank takes no part."""
        node, index, per_node = topology.node_of[rank], topology.local_index(rank), len(self.device_ids)
        if node >= self.nodes or index >= per_node:
            return []
        if self.name == "within_node":
            return topology.nodes[node][:per_node]
        positions = slice(index, index + 1) if self.name == "across_node" else slice(per_node)
        return sorted(member for ranks in topology.nodes[: self.nodes] for member in ranks[positions])

    def device_id(self, rank: int, topology: Topology) -> int | None:
        index = topology.local_index(rank)
        return self.device_ids[index] if index < len(self.device_ids) else None

    def skip_reason(self, topology: Topology) -> str:
        fewest = min(map(len, topology.nodes[: self.nodes]))
        if len(topology.nodes) >= self.nodes and fewest >= len(self.device_ids):
            return ""
        return (
            f"it needs {self.nodes} x {len(self.device_ids)} (nodes x ranks), and the job has "
            f"{len(topology.nodes)} x {fewest}; "
            "start more ranks, simulate nodes with --ranks-per-node, or use --shrink"
        )


Placement = AllRanks | OnNodes
