"""The public calls. T is this rank's tokens, N its rows, L its experts, H the hidden size and K the top-k."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.ep._checks import check_num_experts
from shoal.ep._gradients import CombineNode, DispatchNode
from shoal.ep._modes import Modes
from shoal.ep._results import Batched, Combined, Dispatched, Pending
from shoal.ep._routing import Routing, ThroughputRouting
from shoal.ep._throughput import Choices, experts_of_rows
from shoal.errors import UsageError
from shoal.torch import never_compiled


def _needs_gradient(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and True in [getattr(tensor, "requires_grad", False) for tensor in tensors]


class Dispatcher:
    """Moves tokens among a group's ranks, which all make the same calls, this one too.

    Each rank holds L = `num_experts` / ranks of the experts, in order.
    """

    def __init__(self, num_experts: int, group: dist.ProcessGroup | None = None) -> None:
        self._modes = Modes(group)
        wire = self._modes.wire
        with wire.checking("dispatch"):
            self.num_experts = check_num_experts(num_experts, wire.size)
        wire.agree("dispatch", {"number of experts": self.num_experts})
        local = self.num_experts // wire.size
        self.local_experts = range(wire.rank * local, (wire.rank + 1) * local)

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

        A routing in place of the experts repeats an earlier dispatch, with its grouping. `weights` [T, K] travel
        along, and so do the `scales` [T, H / 128] of FP8 tokens. There is a row for each token, in the order of the
        ranks; or if `grouped`, one for each token and expert, with zero rows up to a multiple of `align` after each
        expert's.
        """
        mode, is_repeat = self._modes.throughput, isinstance(experts, Routing)
        if align != 1 and not grouped and not is_repeat:
            with mode.wire.checking("dispatch"):
                raise UsageError("align needs grouped=True")
        if grouped and isinstance(experts, ThroughputRouting) and not experts.grouping:
            with mode.wire.checking("dispatch"):
                raise UsageError("grouped=True needs the routing of a grouped dispatch")
        how = experts if is_repeat else Choices(experts, self.num_experts, grouped, align)
        planned = mode.route(x, scales, weights, how, _needs_gradient(x, weights))
        routing = planned.routing
        if planned.needs_gradient and torch.is_grad_enabled():
            anchor = torch.empty(0, requires_grad=True)
            rows, scales, weights = DispatchNode.apply(mode, planned, x, scales, weights, anchor)
        else:
            rows, scales, weights = DispatchNode.forward(None, mode, planned, x, scales, weights)
        offsets = x.new_tensor(routing.grouping.ends, dtype=torch.int32) if routing.grouping else None
        return Dispatched(
            rows, scales, experts_of_rows(routing, x), weights, routing.counts.tolist(), offsets, routing
        )

    @never_compiled
    def combine(
        self, x: Tensor, routing: Routing, weights: Tensor | None = None, *, bias: Tensor | None = None
    ) -> Combined:
        """Gives each token the sum of `bias` [T, H] and of its rows in `x` [N, H], times their `weights` [N]."""
        mode, biases, needs_here = (
            self._modes.throughput,
            [] if bias is None else [bias],
            _needs_gradient(x, weights, bias),
        )
        checked, needs_anywhere = mode.agree_to_combine(x, routing, weights, biases, None, needs_here)
        if needs_anywhere and torch.is_grad_enabled():
            anchor = None if needs_here else torch.empty(0, requires_grad=True)
            return Combined(CombineNode.apply(mode, checked, x, weights, bias, anchor))
        return Combined(CombineNode.forward(None, mode, checked, x, weights, bias))

    def _refuse_gradients(self, operation: str, *tensors: Any) -> None:
        if _needs_gradient(*tensors):
            with self._modes.wire.checking(operation):
                raise UsageError("the low-latency mode has no gradients; call it under torch.no_grad()")

    @never_compiled
    def low_latency_dispatch(
        self, x: Tensor, experts: Tensor, *, max_tokens: int, scales: Tensor | None = None
    ) -> Pending[Batched]:
        """Starts to send `x` [T, H], with T up to `max_tokens`. Leave it unchanged until `wait()` has returned."""
        self._refuse_gradients("dispatch", x)
        return self._modes.low_latency.dispatch(x, scales, experts, self.num_experts, max_tokens)

    @never_compiled
    def low_latency_combine(self, x: Tensor, routing: Routing, weights: Tensor) -> Pending[Combined]:
        """Starts to sum the rows of `x` [L, ranks * max_tokens, H], times the `weights` [T, K] of this rank's
        tokens.

        Leave `x` unchanged until `wait()` has returned.
        """
        self._refuse_gradients("combine", x, weights)
        return self._modes.low_latency.combine(x, routing, weights)
