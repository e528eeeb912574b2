"""Issues a recorded call again through torch.distributed, on tensors of zeros."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.ops import TABLE
from shoal.trace import ANY_SOURCE, Call, Shape

Issue = Callable[[int], Any]  # It takes the peer of a send or receive, and returns the Work.
# gloo lacks avg and premul_sum, which move the same data as a sum.
_RUN_AS_SUM = ("avg", "premul_sum", "")


def _dtype(call: Call) -> torch.dtype:
    dtype = getattr(torch, call.dtype, None)
    if not isinstance(dtype, torch.dtype):
        return torch.float32
    return torch.uint8 if call.dtype.startswith("float8") else dtype


def _elements(shapes: tuple[Shape, ...]) -> int:
    return sum(map(math.prod, shapes))


def bytes_of(call: Call) -> int:
    return (_elements(call.inputs) + _elements(call.outputs)) * _dtype(call).itemsize


def dummy_call(call: Call, group: Any, rank: int) -> Issue:
    """Allocates the tensors, and returns a function that issues the call asynchronously."""

    def zeros(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=_dtype(call))

    def blocks(shapes: tuple[Shape, ...], count: int) -> list[Tensor]:
        """Returns a tensor for each rank."""
        has_own_shapes = len(shapes) == size and len(call.inputs) + len(call.outputs) == size + 1
        return [zeros(math.prod(shape)) for shape in (shapes if has_own_shapes else [(count,)] * size)]

    size, operation = group.size(), call.operation
    root = dist.get_global_rank(group, 0) if call.peer is None else call.peer
    op = getattr(dist.ReduceOp, "SUM" if call.reduction in _RUN_AS_SUM else call.reduction.upper())
    options: dict[str, Any] = {"group": group, "async_op": True}
    if operation == "all_to_all":
        if call.splits and call.inputs and call.outputs:
            tensors, splits = [zeros(*call.outputs[0]), zeros(*call.inputs[0])], call.splits[::-1]
        else:
            lists = call.outputs or ((0,),) * size, call.inputs or ((0,),) * size
            tensors = [zeros(_elements(shapes)) for shapes in lists]
            splits = tuple(map(math.prod, lists[0])), tuple(map(math.prod, lists[1]))
        (output, input), output_splits, input_splits = tensors, list(splits[0]), list(splits[1])
        return lambda _: dist.all_to_all_single(output, input, output_splits, input_splits, **options)
    row = TABLE.get(operation)
    own, many = zeros(_elements(call.outputs if row and row.has_input_blocks else call.inputs)), None
    if row and (row.has_input_blocks or row.has_output_blocks) and (rank == root or not row.is_rooted):
        many = blocks(call.inputs if row.has_input_blocks else call.outputs, own.numel())
    issues: dict[str, Issue] = {
        "send": lambda peer: dist.isend(own, peer, group, call.tag),
        "recv": lambda peer: dist.irecv(own, None if peer == ANY_SOURCE else peer, group, call.tag),
        "all_reduce": lambda _: dist.all_reduce(own, op, **options),
        "reduce": lambda _: dist.reduce(own, root, op, **options),
        "broadcast": lambda _: dist.broadcast(own, root, **options),
        "all_gather": lambda _: dist.all_gather(many or [], own, **options),
        "gather": lambda _: dist.gather(own, many, root, **options),
        "scatter": lambda _: dist.scatter(own, many, root, **options),
        "reduce_scatter": lambda _: dist.reduce_scatter(own, many or [], op, **options),
    }
    # The groups already exist, so a barrier also stands in for new_group.
    return issues.get(operation, lambda _: dist.barrier(**options))
