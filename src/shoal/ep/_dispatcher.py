"""Dispatcher, which has the public calls. _results.py explains the letters in the shapes."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.ep._checks import check_num_experts
from shoal.ep._gradients import CombineNode, DispatchNode
from shoal.ep._results import Batched, Combined, Dispatched, Pending
from shoal.ep._routing import Routing, ThroughputRouting
from shoal.ep._runtime import Runtime
from shoal.ep._throughput import RoutingRequest
from shoal.errors import UsageError
from shoal.torch import never_compiled

_NO_GRADIENTS = "the low-latency mode has no gradients; call it under torch.no_grad()"


def _needs_gradient(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and True in [getattr(tensor, "requires_grad", False) for tensor in tensors]


class Dispatcher:
    """Moves tokens among the ranks of a group. All ranks make the same calls, including the constructor.

    Each rank holds L = `num_experts` / ranks of the experts, in order.
    """

    def __init__(self, num_experts: int, group: dist.ProcessGroup | None = None) -> None:
        self._runtime = Runtime(group)
        expert_group = self._runtime.group
        with expert_group.sharing_errors("dispatch"):
            self.num_experts = check_num_experts(num_experts, expert_group.size)
        expert_group.exchange_headers("dispatch", {"number of experts": self.num_experts})
        local = self.num_experts // expert_group.size
        self.local_experts = range(expert_group.rank * local, (expert_group.rank + 1) * local)

    @never_compiled
    def dispatch(
        self,
        x: Tensor,
        experts: Tensor | Routing,
        weights: Tensor | None = None,
        *,
        scales: Tensor | None = None,
        grouped: bool = False,
        align: int = 1,
    ) -> Dispatched:
        """Sends each token of `x` [T, H] to the ranks of its `experts`: integers [T, K], with -1 for none.

        Passing a routing as `experts` repeats an earlier dispatch, with its grouping. `weights` [T, K] and the
        `scales` [T, H / 128] of FP8 tokens are sent along. The result has a row for each received token, ordered by
        source rank. If `grouped`, it has a row for each token and expert, ordered by expert, and each expert's rows
        are padded with zeros to a multiple of `align`.
        """
        mode, is_repeat = self._runtime.throughput(x), isinstance(experts, Routing)
        if align != 1 and not grouped and not is_repeat:
            self._refuse("dispatch", "align needs grouped=True")
        if grouped and isinstance(experts, ThroughputRouting) and not experts.grouping:
            self._refuse("dispatch", "grouped=True needs the routing of a grouped dispatch")
        request = experts if is_repeat else RoutingRequest(experts, self.num_experts, grouped, align)
        plan = mode.route(x, scales, weights, request, _needs_gradient(x, weights))
        routing, counts = plan.routing, plan.routing.counts.tolist()  # A GPU has no rows to move yet.
        if plan.needs_gradient and torch.is_grad_enabled():
            anchor = torch.empty(0, requires_grad=True)
            rows, scales, weights = DispatchNode.apply(mode, plan, x, scales, weights, anchor)
        else:
            rows, scales, weights = DispatchNode.forward(None, mode, plan, x, scales, weights)
        offsets = routing.grouping.ends.to(torch.int32, copy=True) if routing.grouping else None
        return Dispatched(rows, scales, routing.experts_of_rows(), weights, counts, offsets, routing)

    @never_compiled
    def combine(
        self, x: Tensor, routing: Routing, weights: Tensor | None = None, *, bias: Tensor | None = None
    ) -> Combined:
        """Gives each token the sum of `bias` [T, H] and of its rows in `x` [N, H], times their `weights` [N]."""
        mode, biases = self._runtime.throughput(x), [] if bias is None else [bias]
        needs_here = _needs_gradient(x, weights, bias)
        checked, needs_anywhere = mode.check_combine(x, routing, weights, biases, None, needs_here)
        if needs_anywhere and torch.is_grad_enabled():
            anchor = None if needs_here else torch.empty(0, requires_grad=True)
            return Combined(CombineNode.apply(mode, checked, x, weights, bias, anchor))
        return Combined(CombineNode.forward(None, mode, checked, x, weights, bias))

    def _refuse(self, operation: str, problem: str) -> None:
        """Raises on this rank, and makes the other ranks' call raise too."""
        with self._runtime.group.sharing_errors(operation):
            raise UsageError(problem)

    @never_compiled
    def low_latency_dispatch(
        self, x: Tensor, experts: Tensor, *, max_tokens: int, scales: Tensor | None = None
    ) -> Pending[Batched]:
        """Starts to send `x` [T, H], with T up to `max_tokens`. Leave `x` unchanged until `wait()` has returned."""
        if _needs_gradient(x):
            self._refuse("dispatch", _NO_GRADIENTS)
        return self._runtime.low_latency(x).dispatch(x, scales, experts, self.num_experts, max_tokens)

    @never_compiled
    def low_latency_combine(self, x: Tensor, routing: Routing, weights: Tensor) -> Pending[Combined]:
        """Starts to sum each token's rows in `x` [L, ranks * max_tokens, H], times its `weights` [T, K].

        Leave `x` unchanged until `wait()` has returned.
        """
        if _needs_gradient(x, weights):
            self._refuse("combine", _NO_GRADIENTS)
        return self._runtime.low_latency(x).combine(x, routing, weights)
