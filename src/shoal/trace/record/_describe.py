"""Reduces a call's arguments to what a trace keeps of them, such as shapes and the dtype."""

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
    """The tensors of an in-place collective or of a receive count as inputs."""
    shapes = [tuple(tensor.shape for tensor in tensors) for tensors in (inputs, outputs)]
    dtype = (inputs or outputs)[0].dtype if inputs or outputs else None
    rows = tuple(tuple(map(int, side)) for side in splits)
    return Description(operation, dtype, shapes[0], shapes[1], reduction, peer, tag, rows)


def describe_rows(operation: str, width: int, sent: list[int], received: list[int]) -> Description:
    """Describes an exchange of shoal.ep, which sends and receives rows of `width` bytes."""
    inputs, outputs = ((sum(sent), width),), ((sum(received), width),)
    splits = tuple(sent), tuple(received)
    return Description("all_to_all", "uint8", inputs, outputs, splits=splits, keys=(operation,))
