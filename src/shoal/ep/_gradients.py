"""Each of dispatch and combine is the other's backward pass.

All that a call moves hangs on one node of the graph, so every rank makes the same calls on the way back,
whichever of the results it has used.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shoal.ep._planning import Plan
from shoal.ep._routing import ThroughputRouting
from shoal.ep._throughput import Throughput, terms_of, weights_of_rows


def _dense(gradient: Tensor) -> Tensor:
    """No check has seen a gradient. It may be sparse, or a wrapper with no memory of its own."""
    if type(gradient) is Tensor and gradient.layout is torch.strided:
        return gradient
    dense = torch.empty(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    return dense.copy_(gradient if gradient.layout is torch.strided else gradient.to_dense())


class DispatchNode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        mode: Throughput,
        planned: Plan,
        x: Tensor,
        scales: Tensor | None,
        weights: Tensor | None,
        anchor: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The `anchor` puts the node into the graph of a rank whose own inputs need no gradient."""
        routing = planned.routing
        rows = mode.spread(routing, x) if scales is None else mode.spread(routing, x, scales)
        if ctx is not None:
            ctx.mode, ctx.routing, ctx.is_fp8 = mode, routing, scales is not None
            ctx.mark_non_differentiable(*(rows if ctx.is_fp8 else ()))
        return rows[0], None if scales is None else rows[1], weights_of_rows(planned, x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_rows: Tensor, _: None, of_weights: Tensor | None) -> tuple[Tensor | None, ...]:
        mode, routing = ctx.mode, ctx.routing
        mode.wire.agree("combine", {"call": "backward of dispatch", "routing": routing._name})
        of_x = None if ctx.is_fp8 else mode.fold(routing, _dense(of_rows))
        return (
            None,
            None,
            of_x,
            None,
            None if of_weights is None else mode.fold_weights(routing, _dense(of_weights)),
            None,
        )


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
            ctx.save_for_backward(x if ctx.needs_input_grad[3] else None, weights)
        return mode.fold(routing, x, weights, [] if bias is None else [bias])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_tokens: Tensor) -> tuple[Tensor | None, ...]:
        mode, routing, (x, weights) = ctx.mode, ctx.routing, ctx.saved_tensors
        mode.wire.agree("dispatch", terms_of("backward of combine", of_tokens) | {"routing": routing._name})
        (of_rows,), of_weights = mode.spread(routing, _dense(of_tokens)), None
        if x is not None:
            of_weights = (of_rows.float() * x).sum(1)
            if routing.grouping:  # Padding may hold anything.
                of_weights[torch.from_numpy(routing.grouping.padding)] = 0
        if weights is not None:
            of_rows.mul_(weights[:, None])
        return None, None, of_rows, of_weights, of_tokens if ctx.needs_input_grad[4] else None, None
