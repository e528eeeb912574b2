"""The autograd functions of dispatch and combine, each of which is the other's backward pass.

All outputs of a call belong to one node of the graph, so every rank makes the same calls in the backward pass,
whichever outputs it has used. The `anchor` is an empty tensor that requires a gradient. It puts the node into the
graph of a rank whose own inputs need no gradient. If no rank needs one, `forward` is called with `ctx=None`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shoal.ep._checks import signature_of
from shoal.ep._routing import ThroughputRouting
from shoal.ep._throughput import DispatchPlan, Throughput


def _dense(gradient: Tensor) -> Tensor:
    """Unlike the checked arguments, a gradient may be sparse, or a subclass with no memory of its own."""
    if type(gradient) is Tensor and gradient.layout is torch.strided:
        return gradient
    dense = torch.empty(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    return dense.copy_(gradient if gradient.layout is torch.strided else gradient.to_dense())


class DispatchNode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        mode: Throughput,
        plan: DispatchPlan,
        x: Tensor,
        scales: Tensor | None,
        weights: Tensor | None,
        anchor: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        routing = plan.routing
        rows = mode.finish_dispatch(plan, x, scales)
        if ctx is not None:
            ctx.mode, ctx.routing, ctx.is_fp8 = mode, routing, scales is not None
            ctx.mark_non_differentiable(*(rows if ctx.is_fp8 else ()))
        return rows[0], None if scales is None else rows[1], plan.weights_of_rows()

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, row_grads: Tensor, _: None, weight_grads: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        mode, routing = ctx.mode, ctx.routing
        mode.group.exchange_headers("combine", {"call": "backward of dispatch", "routing": routing._name})
        x_grads = None if ctx.is_fp8 else mode.combine(routing, _dense(row_grads))
        if weight_grads is not None:
            weight_grads = mode.combine_weights(routing, _dense(weight_grads))
        return None, None, x_grads, None, weight_grads, None


class CombineNode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        mode: Throughput,
        routing: ThroughputRouting,
        x: Tensor,
        weights: Tensor | None,
        bias: Tensor | None,
        anchor: Tensor | None = None,
    ) -> Tensor:
        if ctx is not None:
            ctx.mode, ctx.routing = mode, routing
            ctx.save_for_backward(x if ctx.needs_input_grad[3] else None, weights)  # Input 3 is `weights`.
        return mode.combine(routing, x, weights, [] if bias is None else [bias])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, token_grads: Tensor) -> tuple[Tensor | None, ...]:
        mode, routing, (x, weights) = ctx.mode, ctx.routing, ctx.saved_tensors
        signature = signature_of("backward of combine", token_grads) | {"routing": routing._name}
        mode.group.exchange_headers("dispatch", signature)
        (row_grads,), weight_grads = mode.dispatch(routing, _dense(token_grads)), None
        if x is not None:
            weight_grads = (row_grads.float() * x).sum(1)
            if routing.grouping:  # The padding rows of x may hold any values.
                weight_grads.masked_fill_(routing.experts_of_rows() < 0, 0)
        if weights is not None:
            row_grads.mul_(weights[:, None])
        return None, None, row_grads, weight_grads, token_grads if ctx.needs_input_grad[4] else None, None
