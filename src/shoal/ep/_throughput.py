"""The throughput mode, as far as it is the same on every path: the checks, and the way back for the weights."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.ep._checks import (
    FLOATS,
    INDICES,
    check_count,
    check_num_experts,
    check_routing,
    check_rows,
    check_tensor,
    check_tokens,
    contiguous,
    signature_of,
)
from shoal.ep._group import ExpertGroup, Signature
from shoal.ep._routing import ThroughputRouting
from shoal.errors import UsageError


class RoutingRequest(NamedTuple):
    """The unchecked arguments from which a new routing is made."""

    experts: Any
    num_experts: Any
    grouped: bool = False
    align: Any = 1
    token_in_rank: Tensor | None = None  # bool [ranks, tokens], which overrides what the experts imply
    capacity: int | None = None
    max_tokens: int | None = (
        None  # of any rank. It needs a capacity, and spares the host from learning the counts.
    )


class DispatchPlan(NamedTuple):
    routing: ThroughputRouting
    weights: Tensor | None  # float32 [received, K]
    needs_gradient: bool  # whether any rank needs one
    own_weights: Tensor | None = None  # `weights` with 0 for the experts of other ranks, if that is at hand
    rows: list[Tensor] | None = None  # the dispatch's result, if it has travelled with the routing

    def weights_of_rows(self, keep_remote: bool = False) -> Tensor | None:
        routing, weights = self.routing, self.weights
        if weights is None:
            return None
        if not (routing.grouping or keep_remote):
            weights = (
                weights.masked_fill(routing.experts < 0, 0) if self.own_weights is None else self.own_weights
            )
        weights = routing.by_row(weights, 0)
        return weights.contiguous() if keep_remote else weights


class Throughput(ABC):
    """`route` checks the arguments before a dispatch, and `check_combine` before a combine.

    In both, `needs_gradient` is None for a caller that has no autograd, so that no rank asks the others about it.
    """

    ROUTING: type[ThroughputRouting]

    def __init__(self, group: ExpertGroup) -> None:
        self.group = group

    @abstractmethod
    def _read(self, x: Tensor, experts: Tensor, num_experts: int) -> Tensor:
        """Returns the experts as `_plan` needs them."""

    @abstractmethod
    def _plan(
        self,
        request: RoutingRequest,
        inputs: list[Tensor],
        weights: Tensor | None,
        signature: Signature,
        needs_gradient: bool | None,
    ) -> DispatchPlan: ...

    @abstractmethod
    def dispatch(self, routing: Any, x: Tensor, scales: Tensor | None = None) -> list[Tensor]:
        """Returns the rows of `x`, followed by those of `scales` if it is given."""

    @abstractmethod
    def combine(
        self, routing: Any, rows: Tensor, weights: Tensor | None = None, biases: Sequence[Tensor] = ()
    ) -> Tensor: ...

    def _agree(self, operation: str, signature: Signature, needs_gradient: bool | None) -> bool:
        numbers = [(bool(needs_gradient), 0, 0)] * self.group.size
        return (1, 0, 0) in self.group.exchange_headers(operation, signature, numbers)

    def route(
        self, x: Any, scales: Any, weights: Any, request: Any, needs_gradient: bool | None = None
    ) -> DispatchPlan:
        """Checks a dispatch with all ranks and sends its weights. `request` is a RoutingRequest or a routing."""
        group, is_new = self.group, isinstance(request, RoutingRequest)
        with group.sharing_errors("dispatch"):
            if is_new:
                check_tokens(x, scales)
                num_experts = check_num_experts(request.num_experts, group.size)
                check_tensor("experts", request.experts, (x.shape[0], "top-k"), INDICES)
                experts = self._read(x, request.experts, num_experts)
                align = check_count("the alignment", request.align, maximum=1 << 16)
            else:
                routing = check_routing(request, self.ROUTING, group.process_group)
                check_tokens(x, scales, routing._tokens)
                experts = routing.experts
            group.check_device(x, experts)
            if weights is not None:
                check_tensor("weights", weights, (x.shape[0], experts.shape[1]), FLOATS, x)
                weights = contiguous(weights if weights.dtype is torch.float32 else weights.float())
        signature = signature_of("dispatch", x, scales) | {"use of weights": weights is not None}
        if not is_new:
            needs_anywhere = self._agree("dispatch", signature | {"routing": routing._name}, needs_gradient)
            received = None if weights is None else self.dispatch(_plain(routing), weights)[0]
            return DispatchPlan(routing, received, needs_anywhere)
        signature |= {
            "number of experts": num_experts,
            "top-k": experts.shape[1],
            "grouping": bool(request.grouped),
            "use of spare rows": request.capacity is not None,
        }
        request = RoutingRequest(experts, num_experts, request.grouped, align, *request[4:])
        plan = self._plan(request, [x] if scales is None else [x, scales], weights, signature, needs_gradient)
        if request.capacity is not None and plan.routing.capacity is None:
            with group.sharing_errors("dispatch"):
                if (used := plan.routing.used_rows) > request.capacity:
                    raise UsageError(
                        f"too many tokens: {used} arrive, but there is room for {request.capacity}"
                    )
            group.exchange_headers("dispatch", {})  # This raises if another rank had no room.
            plan.routing.capacity = request.capacity
        return plan

    def finish_dispatch(self, plan: DispatchPlan, x: Tensor, scales: Tensor | None) -> list[Tensor]:
        return plan.rows or self.dispatch(plan.routing, x, scales)

    def combine_weights(
        self, routing: ThroughputRouting, weights: Tensor, keep_remote: bool = False
    ) -> Tensor:
        """Sends top-k weights back to their tokens. Other ranks' experts get weight 0 unless `keep_remote`."""
        weights = weights.detach().float()
        if routing.grouping:
            # The index -1 reads the zero.
            weights = torch.cat([weights, weights.new_zeros(1)])[routing.grouping.row_indices]
        elif not keep_remote:
            weights = weights[: routing.received].masked_fill(routing.experts < 0, 0)
        return self.combine(_plain(routing), weights)

    def check_combine(
        self,
        x: Any,
        routing: Any,
        weights: Any = None,
        biases: Sequence[Any] = (),
        topk_weights: Any = None,
        needs_gradient: bool | None = None,
    ) -> tuple[ThroughputRouting, bool]:
        """Checks a combine with all ranks. Returns its routing, and whether any rank needs a gradient.

        `weights` scale the rows. `topk_weights` are a dispatch's weights, which DeepEP's combine sends back.
        """
        group = self.group
        with group.sharing_errors("combine"):
            checked = check_routing(routing, self.ROUTING, group.process_group)
            check_rows(x, (checked.rows,))
            group.check_device(x, checked.experts)
            if weights is not None:
                check_tensor("weights", weights, (checked.rows,), FLOATS, x)
            if topk_weights is not None:
                shape = (checked.rows,) if checked.grouping else (checked.rows, checked.experts.shape[1])
                check_tensor("the top-k weights", topk_weights, shape, FLOATS, x)
            for bias in biases:
                check_tensor("bias", bias, (checked._tokens, x.shape[1]), (x.dtype,), x)
        uses = {"use of weights": weights is not None, "use of top-k weights": topk_weights is not None}
        signature = signature_of("combine", x) | uses | {"routing": checked._name}
        return checked, self._agree("combine", signature, needs_gradient)


def _plain(routing: ThroughputRouting) -> ThroughputRouting:
    """The same routing, with one row for each received token."""
    return replace(routing, grouping=None, capacity=None)
