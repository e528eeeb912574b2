"""Makes a recorded call again, on dummy tensors."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.trace import ANY_SOURCE, Call, Shape

Issue = Callable[[int], Any]  # takes a message's peer, and gives the Work
# gloo has neither, and they move the same data as a sum.
_LIKE_A_SUM = ("avg", "premul_sum", "")


def _dtype(call: Call) -> torch.dtype:
    dtype = getattr(torch, call.dtype, None)
    if not isinstance(dtype, torch.dtype):
        return torch.float32
    return torch.uint8 if call.dtype.startswith("float8") else dtype


def _count(shapes: tuple[Shape, ...]) -> int:
    return sum(map(math.prod, shapes))


def bytes_of(call: Call) -> int:
    return (_count(call.inputs) + _count(call.outputs)) * _dtype(call).itemsize


def prepare(call: Call, group: Any, rank: int) -> Issue:
    def zeros(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=_dtype(call))

    def blocks(shapes: tuple[Shape, ...], count: int) -> list[Tensor]:
        """One for each rank."""
        counts = (
            list(map(math.prod, shapes))
            if len(shapes) == size and len(call.inputs) + len(call.outputs) == size + 1
            else []
        )
        return [zeros(own) for own in counts or [count] * size]

    size, operation = group.size(), call.operation
    root = dist.get_global_rank(group, 0) if call.peer is None else call.peer
    op = (
        dist.ReduceOp.SUM if call.reduction in _LIKE_A_SUM else getattr(dist.ReduceOp, call.reduction.upper())
    )
    how: dict[str, Any] = {"group": group, "async_op": True}
    if operation == "all_to_all":
        if call.splits and call.inputs and call.outputs:
            tensors, splits = [zeros(*call.outputs[0]), zeros(*call.inputs[0])], call.splits[::-1]
        else:
            lists = call.outputs or ((0,),) * size, call.inputs or ((0,),) * size
            tensors = [zeros(_count(shapes)) for shapes in lists]
            splits = tuple(map(math.prod, lists[0])), tuple(map(math.prod, lists[1]))
        return lambda _: dist.all_to_all_single(
            tensors[0], tensors[1], list(splits[0]), list(splits[1]), **how
        )
    own = zeros(_count(call.outputs if operation in ("scatter", "reduce_scatter") else call.inputs))
    is_root = rank == root
    if operation in ("all_gather", "gather"):
        many = blocks(call.outputs, own.numel()) if is_root or operation == "all_gather" else None
    elif operation in ("reduce_scatter", "scatter"):
        many = blocks(call.inputs, own.numel()) if is_root or operation == "reduce_scatter" else None
    issues: dict[str, Issue] = {
        "send": lambda peer: dist.isend(own, peer, group, call.tag),
        "recv": lambda peer: dist.irecv(own, None if peer == ANY_SOURCE else peer, group, call.tag),
        "all_reduce": lambda _: dist.all_reduce(own, op, **how),
        "reduce": lambda _: dist.reduce(own, root, op, **how),
        "broadcast": lambda _: dist.broadcast(own, root, **how),
        "all_gather": lambda _: dist.all_gather(many or [], own, **how),
        "gather": lambda _: dist.gather(own, many, root, **how),
        "scatter": lambda _: dist.scatter(own, many, root, **how),
        "reduce_scatter": lambda _: dist.reduce_scatter(own, many or [], op, **how),
    }
    # The groups are made beforehand, so making one is a barrier too.
    return issues.get(operation, lambda _: dist.barrier(**how))
