"""The latency model: which measurements answer a question, and the shapes of its arguments."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from shoal.errors import UsageError
from shoal.ops import DTYPES, OPERATIONS
from shoal.predict._family import Family
from shoal.predict._fit import STAND_IN_DOUBT, family_of, stand_ins_for
from shoal.predict._guess import BASES, Array, Guess
from shoal.predict._network import MAX_RANKS, Topology, from_another_layout, from_the_nics
from shoal.predict._systems import Point, System, choose_system, operation_of, read_systems

USUAL_NODE = 8
_MAX_BYTES = 1 << 60
_WITHIN = 0.0  # in place of the ranks per node

File = str | os.PathLike[str]


class BeyondOneNodeError(UsageError):
    """Neither a measurement nor the topology says what lies between nodes."""


@dataclass(frozen=True)
class Estimate:
    """Numbers and a string if all arguments were scalars, and else arrays of their common shape."""

    seconds: Any
    low: Any  # the ends of the 80% interval
    high: Any
    basis: Any  # "measured", "interpolated" or "extrapolated"


def _numbers(name: str, values: npt.ArrayLike, least: int, most: int, is_whole: bool) -> Array:
    try:
        numbers = np.asarray(values, float)
    except (TypeError, ValueError, OverflowError):
        raise UsageError(f"{name} must be a number or an array of numbers, not {values!r:.60}") from None
    is_good = (numbers >= least) & (numbers <= most) & (not is_whole or numbers == np.floor(numbers))
    if not is_good.all():
        raise UsageError(
            f"{name} must be {'whole and ' * is_whole}from {least} to {most}, not {numbers[~is_good][0]:g}"
        )
    return numbers


class LatencyModel:
    """Estimates the time of collectives on one system. Make it with `from_files`."""

    def __init__(self, system: System, topology: Topology) -> None:
        self._system, self._topology = system, topology
        self._has_large_table = any(point.ranks > USUAL_NODE and not point.nodes for point in system.points)
        self._node = topology.ranks_per_node or self._node_of_measurements()
        self._estimate_one = lru_cache(1 << 16)(self._estimate)
        self._layouts = cache(self._sort_by_layout)
        self._family = cache(self._fit_family)

    @classmethod
    def from_files(
        cls,
        paths: File | Iterable[File],
        *,
        system: str | None = None,
        mix: bool = False,
        ranks_per_node: int | None = None,
        nics_per_node: int | None = None,
        nic_gbps: float | None = None,
    ) -> "LatencyModel":
        """From Shoal's results, nccl-tests logs and nccl_perf tables.

        Of several devices, backends or versions, `system` picks one by words of its name, and `mix` pools them. The
        other arguments describe its nodes, with each NIC's speed in Gbit/s.
        """
        files = [Path(paths)] if isinstance(paths, str | os.PathLike) else list(map(Path, paths))
        topology = Topology(ranks_per_node, nics_per_node, nic_gbps)
        return cls(choose_system(read_systems(files), system, mix), topology)

    @property
    def system(self) -> str:
        """The backend, version and device."""
        return str(self._system)

    @property
    def _is_on_cpu(self) -> bool:
        return self._system.backend in ("shoal", "gloo")

    def _node_of_measurements(self) -> int | None:
        """Only a run on several nodes shows where one ends. It need not fill them, so a table may show more."""
        labelled = [point for point in self._system.points if point.nodes]
        if not any(point.nodes != 1 for point in labelled):
            return None
        most = max(point.ranks_per_node or 1 for point in labelled)
        if self._has_large_table:
            return most if most > 1 else None
        return max([most, *(point.ranks for point in self._system.points if not point.nodes)])

    @cached_property
    def _largest_node(self) -> int:
        alone = [point.ranks for point in self._system.points if point.nodes == 1]
        return self._node or max([USUAL_NODE, *alone])

    def _sort_by_layout(self, node: int) -> dict[str, dict[float, list[Point]]]:
        """By operation and ranks per node. Tables record no nodes, so theirs count as full ones."""
        layouts: dict[str, dict[float, list[Point]]] = defaultdict(lambda: defaultdict(list))
        for point in self._system.points:
            if point.nodes:
                per_node = float(point.ranks_per_node or 1) if point.nodes > 1 else _WITHIN
            else:
                per_node = node if point.ranks > node else _WITHIN
            layouts[point.operation][per_node].append(point)
        return layouts

    def _fit_family(
        self, operation: str, theirs: str, dtype: str | None, node: int, per_node: float
    ) -> Family:
        return family_of(self._layouts(node)[theirs][per_node], operation, dtype, per_node or None)

    def _node_of_tables(self, asked: int | None) -> int:
        """A table that goes past one node of the usual size is taken to have the nodes that are asked about."""
        return self._node or (asked if asked and self._has_large_table and asked > 1 else USUAL_NODE)

    def _within(self, operation: str, dtype: str | None, node: int) -> tuple[Family, bool] | None:
        """And whether it is a stand-in's."""
        for theirs in stand_ins_for(operation):
            if _WITHIN in self._layouts(node).get(theirs, ()):
                return self._family(operation, theirs, dtype, node, _WITHIN), theirs != operation
        return None

    def _across(
        self, operation: str, dtype: str | None, node: int, per_node: int
    ) -> tuple[Family, bool] | None:
        for theirs in stand_ins_for(operation):
            if layouts := [layout for layout in self._layouts(node).get(theirs, ()) if layout != _WITHIN]:
                nearest = min(layouts, key=lambda layout: (abs(math.log(layout / per_node)), -layout))
                return self._family(operation, theirs, dtype, node, nearest), theirs != operation
        return None

    def _guess(
        self,
        operation: str,
        dtype: str | None,
        node: int,
        sizes: Array,
        ranks: Array,
        per_node: int | None,
        busy: int | None,
    ) -> Guess:
        """`per_node` is None for groups within a node."""
        if per_node is not None and (found := self._across(operation, dtype, node, per_node)):
            guess = from_another_layout(found[0], self._topology, sizes, ranks, per_node, busy or per_node)
        elif not (found := self._within(operation, dtype, node)):
            has_any = self._across(operation, dtype, node, 1)
            raise UsageError(
                f"{self.system} has no measurement {'within one node' if has_any else 'that moves data'}; "
                f"add one of {operation}{' on the ranks of a single node' if has_any else ''}"
            )
        elif per_node is None:
            guess = found[0].at(sizes, ranks)
        elif self._topology.has_network:
            guess = from_the_nics(found[0], self._topology, sizes, ranks, per_node, busy or per_node)
        else:
            raise BeyondOneNodeError(
                f"{ranks.min():.0f} ranks at {per_node} per node span several nodes, but {self.system} "
                "was measured within "
                "one. Add a measurement across nodes, or give the topology: --ranks-per-node, --nics-per-node and "
                "--nic-gbps (in Python, those arguments of from_files)"
            )
        return guess.with_doubt(guess.seconds, STAND_IN_DOUBT) if found[1] else guess

    def _estimate(
        self,
        op: str,
        nbytes: npt.ArrayLike,
        ranks: npt.ArrayLike,
        per_node: Any,
        dtype: str | None,
        busy: int | None = None,
    ) -> Estimate:
        """`busy` ranks of a node send at once, in this group and others like it."""
        operation = operation_of(OPERATIONS.get(op, "the operation"))
        dtype = None if dtype is None else DTYPES.get(str(dtype).removeprefix("torch."), "the dtype")
        arguments = (
            _numbers("the size", nbytes, 0, _MAX_BYTES, False),
            _numbers("ranks", ranks, 1, MAX_RANKS, True),
            _numbers(
                "ranks_per_node", self._largest_node if per_node is None else per_node, 1, MAX_RANKS, True
            ),
        )
        try:
            shape = np.broadcast_shapes(*(argument.shape for argument in arguments))
        except ValueError:
            raise UsageError(
                f"the arguments' shapes do not fit together: {[each.shape for each in arguments]}"
            ) from None
        sizes, counts, nodes = (np.broadcast_to(argument, shape).ravel() for argument in arguments)
        sizes = sizes * (operation != "barrier")
        guess = Guess.zeros(len(sizes))
        for size in map(int, np.unique(arguments[2])):
            node = self._node_of_tables(None if per_node is None or busy else size)
            for layout, is_there in ((None, counts <= size), (size, counts > size)):
                if len(here := (is_there & (nodes == size) & (counts > 1)).nonzero()[0]):
                    guess.put(
                        here, self._guess(operation, dtype, node, sizes[here], counts[here], layout, busy)
                    )
        factor = np.exp(guess.spread)
        fields = guess.seconds, guess.seconds / factor, guess.seconds * factor, np.array(BASES)[guess.basis]
        return Estimate(*(field.reshape(shape) if shape else field.item() for field in fields))

    def estimate(
        self,
        op: str,
        nbytes: npt.ArrayLike,
        ranks: npt.ArrayLike,
        ranks_per_node: npt.ArrayLike | None = None,
        *,
        dtype: str | None = None,
    ) -> Estimate:
        """`nbytes` is the larger of a rank's send and receive buffer. By default, the ranks fill whole nodes."""
        return self._estimate(op, nbytes, ranks, ranks_per_node, dtype)
