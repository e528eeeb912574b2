"""The data-parallel calls of one pipeline stage, as PyTorch's DDP and FSDP2 make them.

A *unit* is a set of weights that FSDP gathers together: one layer, or the *root* unit of embedding and head.
"""

from collections import Counter
from collections.abc import Iterator

from shoal.ops import ELEMENT_BYTES
from shoal.units import MIB
from shoal.workloads._actions import Action, Start, Wait
from shoal.workloads._layers import Layers
from shoal.workloads._model import Weight
from shoal.workloads._plan import Plan

Unit = list[Weight]
_FIRST_BUCKET = MIB  # DDP's first bucket is this small, unless the user sets a bucket size.


class DataParallel:
    """Hooks that a step calls, each of which returns actions. Here they return none, which suits decoding."""

    def __init__(self, plan: Plan, layers: Layers) -> None:
        self._plan, self._layers = plan, layers
        self._grad_dtype = plan.grad_dtype or plan.dtype
        self._pending: list[Start] = []

    def _wait_for_pending(self) -> Iterator[Action]:
        pending, self._pending = self._pending, []
        return map(Wait, pending)

    def before_unit(self, unit: Unit, following: Unit, backward: bool, microbatch: int) -> Iterator[Action]:
        return iter(())

    def gradients_ready(self, weights: list[Weight], microbatch: int) -> Iterator[Action]:
        return iter(())

    def after_backward(self, unit: Unit) -> Iterator[Action]:
        return iter(())

    def finish(self) -> Iterator[Action]:
        return self._wait_for_pending()


class Ddp(DataParallel):
    """DDP and ZeRO-1: in the last microbatch, a bucket of gradients is reduced as soon as it is full."""

    def __init__(self, plan: Plan, layers: Layers) -> None:
        super().__init__(plan, layers)
        self._open_buckets: Counter[str] = Counter()  # elements by group
        self._sent: list[tuple[str, int]] = []  # the group and the elements of each reduced bucket

    def _send(self, group: str) -> Iterator[Action]:
        self._sent.append((group, elements := self._open_buckets.pop(group)))
        operation = "all_reduce" if self._plan.sharding == "ddp" else "reduce_scatter"
        starts = list(map(Start, self._layers.transfer(group, operation, elements, self._grad_dtype)))
        self._pending += starts
        return iter(starts)

    def gradients_ready(self, weights: list[Weight], microbatch: int) -> Iterator[Action]:
        if microbatch + 1 < self._plan.microbatches:
            return
        for weight in reversed(weights):
            group = self._plan.gradient_group(weight)
            self._open_buckets[group] += self._layers.local_shard(weight).elements
            is_first = not any(sent == group for sent, _ in self._sent)
            limit = _FIRST_BUCKET if is_first and self._plan.bucket == Plan.bucket else self._plan.bucket
            if self._open_buckets[group] * ELEMENT_BYTES[self._grad_dtype] >= limit:
                yield from self._send(group)

    def finish(self) -> Iterator[Action]:
        for group in list(self._open_buckets):
            yield from self._send(group)
        yield from self._wait_for_pending()
        if self._plan.sharding == "zero1":
            for group, elements in reversed(self._sent):
                yield from self._layers.transfer(group, "all_gather", elements)


class Fsdp(DataParallel):
    """FSDP gathers each unit for every pass, and prefetches the following unit. ZeRO-2 gathers it once per step."""

    _prefetched: list[Start] | None = None  # the all_gathers of the next unit, once they have started

    def _starts(self, unit: Unit, operation: str, dtype: str) -> list[Start]:
        starts: list[Start] = []
        for name, group in self._plan.groups().items():
            weights = (weight for weight in unit if self._plan.gradient_group(weight) == name)
            parts = list(map(self._layers.local_shard, weights))
            # Each weight's rows are padded to a multiple of the ranks.
            padding = sum(-part.rows * max(part.experts, 1) % group.size * part.columns for part in parts)
            elements = sum(part.elements for part in parts) + padding
            starts += map(Start, self._layers.transfer(name, operation, elements, dtype))
        return starts

    def before_unit(self, unit: Unit, following: Unit, backward: bool, microbatch: int) -> Iterator[Action]:
        if self._plan.sharding == "zero2" and (backward or microbatch):
            return
        if self._prefetched is None:
            self._prefetched = self._starts(unit, "all_gather", self._plan.dtype)
            yield from self._prefetched
        yield from map(Wait, self._prefetched)
        self._prefetched = self._starts(following, "all_gather", self._plan.dtype) if following else None
        yield from self._prefetched or ()

    def after_backward(self, unit: Unit) -> Iterator[Action]:
        if unit:
            yield from self._wait_for_pending()
            self._pending = self._starts(unit, "reduce_scatter", self._grad_dtype)
            yield from self._pending


def data_parallel_for(plan: Plan, layers: Layers) -> DataParallel:
    if plan.step == "decode":
        return DataParallel(plan, layers)
    return (Ddp if plan.sharding in ("ddp", "zero1") else Fsdp)(plan, layers)
