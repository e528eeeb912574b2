"""Turns a call's arguments into what a trace keeps of them."""

from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor

from shoal.trace.record._recorder import Description

REDUCTIONS = {op.value: name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()}


def describe(
    operation: str,
    inputs: Sequence[Tensor] = (),
    outputs: Sequence[Tensor] = (),
    reduction: str = "",
    peer: int | None = None,
    tag: int = 0,
    splits: Sequence[Sequence[int]] = (),
) -> Description:
    """A call that works in place has only inputs, and so has a receive."""
    shapes = [tuple(tensor.shape for tensor in tensors) for tensors in (inputs, outputs)]
    dtype = (inputs or outputs)[0].dtype if inputs or outputs else None
    rows = tuple(tuple(map(int, side)) for side in splits)
    return Description(operation, dtype, shapes[0], shapes[1], reduction, peer, tag, rows)


def describe_rows(operation: str, width: int, sent: list[int], received: list[int]) -> Description:
    """An exchange of shoal.ep: rows of `width` bytes, to and from each rank."""
    inputs, outputs = ((sum(sent), width),), ((sum(received), width),)
    return Description(
        "all_to_all", "uint8", inputs, outputs, splits=(tuple(sent), tuple(received)), keys=(operation,)
    )
