"""The throughput mode. Arguments are checked by `route` before a dispatch, and `check_combine` before a combine."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal.ep._checks import (
    FLOATS,
    check_count,
    check_num_experts,
    check_routing,
    check_rows,
    check_tensor,
    check_tokens,
    name_of,
    on_host,
    read_experts,
)
from shoal.ep._group import ExpertGroup
from shoal.ep._layout import Array, DispatchLayout
from shoal.ep._planning import DispatchPlan, plan_dispatch
from shoal.ep._routing import Grouping, ThroughputRouting
from shoal.ep._transport import CombineArgs
from shoal.errors import UsageError


class RoutingRequest(NamedTuple):
    """The unchecked arguments from which a new routing is made."""

    experts: Any
    num_experts: Any
    grouped: bool = False
    align: Any = 1
    token_in_rank: Array | None = None  # bool [ranks, tokens], which overrides what the experts imply
    capacity: int | None = None


def contiguous(tensor: Tensor) -> Tensor:
    if tensor.requires_grad or tensor.is_neg() or not tensor.is_contiguous():
        tensor = tensor.detach().resolve_neg().contiguous()
    # A last dimension of length 1 counts as contiguous with any stride, but cannot be viewed as bytes.
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def signature_of(call: str, x: Tensor, scales: Tensor | None = None) -> dict[str, object]:
    dtype = name_of(x.dtype) + ("" if scales is None else f" with {name_of(scales.dtype)} scales")
    return {
        "call": call,
        "hidden size": x.shape[-1],
        "dtype": dtype,
        "device": "cpu" if x.is_cpu else x.device.type,
    }


def _to_device_of(numbers: Array, like: Tensor) -> Tensor:
    return torch.from_numpy(numbers) if like.is_cpu else torch.from_numpy(numbers).to(like.device)


class Throughput:
    def __init__(self, group: ExpertGroup) -> None:
        self.group = group

    def route(
        self, x: Any, scales: Any, weights: Any, request: Any, needs_gradient: bool = False
    ) -> DispatchPlan:
        """Checks a dispatch with all ranks and sends its weights. `request` is a RoutingRequest or a routing."""
        group, is_new = self.group, isinstance(request, RoutingRequest)
        with group.sharing_errors("dispatch"):
            if is_new:
                check_tokens(x, scales)
                num_experts = check_num_experts(request.num_experts, group.size)
                experts = read_experts(request.experts, x.shape[0], num_experts)
                align = check_count("the alignment", request.align, maximum=1 << 16)
            else:
                routing = check_routing(request, ThroughputRouting, group.process_group)
                check_tokens(x, scales, routing._tokens)
                experts = routing.experts
            if weights is not None:
                check_tensor("weights", weights, (x.shape[0], experts.shape[1]), FLOATS, x)
                weights = on_host(weights if weights.dtype is torch.float32 else weights.float())
        signature = signature_of("dispatch", x, scales) | {"use of weights": weights is not None}
        if not is_new:
            signature["routing"] = routing._name
            flags = group.exchange_headers("dispatch", signature, [(needs_gradient, 0, 0)] * group.size)
            received = None if weights is None else group.dispatch_array(routing.layouts, weights)
            return DispatchPlan(routing, received, any(flag for flag, _, _ in flags))
        signature |= {
            "number of experts": num_experts,
            "top-k": experts.shape[1],
            "grouping": bool(request.grouped),
            "use of spare rows": request.capacity is not None,
        }
        plan = plan_dispatch(
            group, experts, weights, num_experts, request.token_in_rank, signature, needs_gradient
        )
        routing = plan.routing
        if request.grouped:
            routing.grouping = Grouping.of(routing.experts, routing.counts, align)
        if request.capacity is not None:
            with group.sharing_errors("dispatch"):
                if routing.used_rows > request.capacity:
                    raise UsageError(
                        f"too many tokens: {routing.used_rows} arrive, but there is room for {request.capacity}"
                    )
            group.exchange_headers("dispatch", {})  # This raises if another rank had no room.
            routing.capacity = request.capacity
        return plan

    def _combine(
        self,
        layouts: Sequence[DispatchLayout],
        rows: Tensor,
        weights: Tensor | None,
        biases: Sequence[Tensor],
    ) -> Tensor:
        transport, rows = self.group.transport(rows.device), contiguous(rows)
        for layout in reversed(layouts):
            tokens = self.group.pool.empty((layout.num_tokens, rows.shape[1]), rows)
            added = list(map(contiguous, biases)) if layout is layouts[0] else []
            transport.combine(layout, CombineArgs(rows, tokens, weights, biases=added), is_async=False)()
            rows, weights = tokens, None
        return rows

    def dispatch(self, routing: ThroughputRouting, x: Tensor, scales: Tensor | None = None) -> list[Tensor]:
        """Returns the rows of `x`, followed by those of `scales` if it is given."""
        transport = self.group.transport(x.device)
        rows = [contiguous(x)] if scales is None else [contiguous(x), contiguous(scales)]
        for layout in routing.row_layouts:
            tokens = rows
            rows = [self.group.pool.empty((layout.num_rows, each.shape[1]), each) for each in tokens]
            transport.dispatch(layout, list(zip(tokens, rows, strict=True)))
        if routing.grouping and len(padding := routing.grouping.padding):
            for each in rows:
                each.view(torch.uint8).index_fill_(0, _to_device_of(padding, each), 0)
        return rows

    def combine(
        self,
        routing: ThroughputRouting,
        rows: Tensor,
        weights: Tensor | None = None,
        biases: Sequence[Tensor] = (),
    ) -> Tensor:
        weights = None if weights is None else contiguous(weights.float())
        return self._combine(routing.row_layouts, rows, weights, biases)

    def combine_weights(
        self, routing: ThroughputRouting, weights: Tensor, keep_remote: bool = False
    ) -> Tensor:
        """Sends top-k weights back to their tokens. Other ranks' experts get weight 0 unless `keep_remote`."""
        weights = weights.detach().float()
        if routing.grouping:
            indices = _to_device_of(routing.grouping.row_indices, weights)
            weights = torch.cat([weights, weights.new_zeros(1)])[indices]  # The index -1 reads the zero.
        elif not keep_remote:
            weights = weights[: routing.received].masked_fill(_to_device_of(routing.experts < 0, weights), 0)
        return self._combine(routing.layouts, weights, None, ())

    def check_combine(
        self,
        x: Any,
        routing: Any,
        weights: Any = None,
        biases: Sequence[Any] = (),
        topk_weights: Any = None,
        needs_gradient: bool = False,
    ) -> tuple[ThroughputRouting, bool]:
        """Checks a combine with all ranks. Returns its routing, and whether any rank needs a gradient.

        `weights` scale the rows. `topk_weights` are a dispatch's weights, which DeepEP's combine sends back.
        """
        group = self.group
        with group.sharing_errors("combine"):
            checked = check_routing(routing, ThroughputRouting, group.process_group)
            check_rows(x, (checked.rows,))
            if weights is not None:
                check_tensor("weights", weights, (checked.rows,), FLOATS, x)
            if topk_weights is not None:
                shape = (checked.rows,) if checked.grouping else (checked.rows, checked.experts.shape[1])
                check_tensor("the top-k weights", topk_weights, shape, FLOATS, x)
            for bias in biases:
                check_tensor("bias", bias, (checked._tokens, x.shape[1]), (x.dtype,), x)
        uses = {"use of weights": weights is not None, "use of top-k weights": topk_weights is not None}
        signature = signature_of("combine", x) | uses | {"routing": checked._name}
        flags = group.exchange_headers("combine", signature, [(needs_gradient, 0, 0)] * group.size)
        return checked, (1, 0, 0) in flags


def _pad_to_capacity(routing: ThroughputRouting, used: Array, filler: int, like: Tensor) -> Tensor:
    if spare := routing.rows - len(used):
        used = np.concatenate([used, np.full((spare, *used.shape[1:]), filler, used.dtype)])
    return _to_device_of(used, like)


def experts_of_rows(routing: ThroughputRouting, like: Tensor) -> Tensor:
    return _pad_to_capacity(routing, (routing.grouping or routing).experts.copy(), -1, like)


def weights_of_rows(plan: DispatchPlan, like: Tensor, keep_remote: bool = False) -> Tensor | None:
    routing, weights, _, own_weights = plan
    if weights is None:
        return None
    if grouping := routing.grouping:
        by_row = np.zeros(routing.used_rows + 1, np.float32)  # The index -1 writes to the extra element.
        by_row[grouping.row_indices] = weights
        return _pad_to_capacity(routing, by_row[:-1], 0, like)
    if keep_remote or own_weights is None:
        own_weights = np.where(keep_remote or routing.experts >= 0, weights, np.float32(0))
    return _pad_to_capacity(routing, own_weights, 0, like)
