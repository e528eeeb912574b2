"""The throughput mode, without gradients. Methods that take checked arguments say so."""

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
from shoal.ep._hop import Array, Hop
from shoal.ep._mover import Sum
from shoal.ep._planning import Plan, plan
from shoal.ep._routing import Grouping, ThroughputRouting
from shoal.ep._wire import Wire
from shoal.errors import UsageError


class Choices(NamedTuple):
    """What a new routing is made from."""

    experts: Any
    num_experts: Any
    grouped: bool = False
    align: Any = 1
    wanted: Array | None = None  # [ranks, tokens], in place of what the experts imply
    capacity: int | None = None


def plain(tensor: Tensor) -> Tensor:
    if tensor.requires_grad or tensor.is_neg() or not tensor.is_contiguous():
        tensor = tensor.detach().resolve_neg().contiguous()
    # A last dimension of length 1 counts as contiguous with any stride, but cannot be viewed as bytes.
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def terms_of(call: str, x: Tensor, scales: Tensor | None = None) -> dict[str, object]:
    dtype = name_of(x.dtype) + ("" if scales is None else f" with {name_of(scales.dtype)} scales")
    return {"call": call, "hidden size": x.shape[-1], "dtype": dtype, "device": x.device.type}


def _upload(numbers: Array, like: Tensor) -> Tensor:
    return torch.from_numpy(numbers) if like.is_cpu else torch.from_numpy(numbers).to(like.device)


class Throughput:
    def __init__(self, wire: Wire) -> None:
        self.wire = wire

    def route(self, x: Any, scales: Any, weights: Any, how: Any, needs_gradient: bool = False) -> Plan:
        """Checks a dispatch with all ranks, and delivers its weights. `how` is Choices or a routing."""
        wire, is_new = self.wire, isinstance(how, Choices)
        with wire.checking("dispatch"):
            if is_new:
                check_tokens(x, scales)
                num_experts = check_num_experts(how.num_experts, wire.size)
                experts = read_experts(how.experts, len(x), num_experts)
                align = check_count("the alignment", how.align, most=1 << 16)
            else:
                routing = check_routing(how, ThroughputRouting, wire.group)
                check_tokens(x, scales, routing._tokens)
                experts = routing.experts
            if weights is not None:
                check_tensor("weights", weights, (len(x), experts.shape[1]), FLOATS, x)
                weights = on_host(weights.float())
        terms = terms_of("dispatch", x, scales) | {"use of weights": weights is not None}
        if not is_new:
            flags = wire.agree(
                "dispatch", terms | {"routing": routing._name}, [(needs_gradient, 0, 0)] * wire.size
            )
            received = None if weights is None else wire.carry(routing.hops, weights)
            return Plan(routing, received, any(flag for flag, _, _ in flags))
        terms |= {
            "number of experts": num_experts,
            "top-k": experts.shape[1],
            "grouping": bool(how.grouped),
            "use of spare rows": how.capacity is not None,
        }
        planned = plan(wire, experts, weights, num_experts, how.wanted, terms, needs_gradient)
        routing = planned.routing
        if how.grouped:
            routing.grouping = Grouping.of(routing.experts, routing.counts, align)
        if how.capacity is not None:
            with wire.checking("dispatch"):
                if routing.used_rows > how.capacity:
                    raise UsageError(
                        f"too many tokens: {routing.used_rows} arrive, but there is room for {how.capacity}"
                    )
            wire.agree("dispatch", {})
            routing.capacity = how.capacity
        return planned

    def _fold(
        self, hops: Sequence[Hop], rows: Tensor, weights: Tensor | None, biases: Sequence[Tensor]
    ) -> Tensor:
        mover, rows = self.wire.mover(rows.device), plain(rows)
        for hop in reversed(hops):
            tokens = self.wire.pool.empty((hop.tokens, rows.shape[1]), rows)
            added = list(map(plain, biases)) if hop is hops[0] else []
            mover.fold(hop, Sum(rows, tokens, weights, None, added), False)()
            rows, weights = tokens, None
        return rows

    # ---- These take checked arguments

    def spread(self, routing: ThroughputRouting, *tensors: Tensor) -> list[Tensor]:
        mover, rows = self.wire.mover(tensors[0].device), list(map(plain, tensors))
        for hop in routing.row_hops:
            tokens, rows = rows, [self.wire.pool.empty((hop.rows, each.shape[1]), each) for each in rows]
            mover.spread(hop, list(zip(tokens, rows, strict=True)))
        if routing.grouping and len(padding := routing.grouping.padding):
            for each in rows:
                each.view(torch.uint8).index_fill_(0, _upload(padding, each), 0)
        return rows

    def fold(
        self,
        routing: ThroughputRouting,
        rows: Tensor,
        weights: Tensor | None = None,
        biases: Sequence[Tensor] = (),
    ) -> Tensor:
        return self._fold(routing.row_hops, rows, None if weights is None else plain(weights.float()), biases)

    def fold_weights(self, routing: ThroughputRouting, weights: Tensor, keep_foreign: bool = False) -> Tensor:
        weights = weights.detach().float()
        if routing.grouping:
            weights = torch.cat([weights, weights.new_zeros(1)])[_upload(routing.grouping.places, weights)]
        elif not keep_foreign:
            weights = weights[: routing.received].masked_fill(_upload(routing.experts < 0, weights), 0)
        return self._fold(routing.hops, weights, None, ())

    # ----

    def agree_to_combine(
        self,
        x: Any,
        routing: Any,
        weights: Any = None,
        biases: Sequence[Any] = (),
        slot_weights: Any = None,
        needs_gradient: bool = False,
    ) -> tuple[ThroughputRouting, bool]:
        """Also says whether any rank needs a gradient.

        `weights` scale the rows, and `slot_weights` are those of a dispatch on their way back.
        """
        wire = self.wire
        with wire.checking("combine"):
            checked = check_routing(routing, ThroughputRouting, wire.group)
            check_rows(x, (checked.rows,))
            if weights is not None:
                check_tensor("weights", weights, (checked.rows,), FLOATS, x)
            if slot_weights is not None:
                shape = (checked.rows,) if checked.grouping else (checked.rows, checked.experts.shape[1])
                check_tensor("the top-k weights", slot_weights, shape, FLOATS, x)
            for bias in biases:
                check_tensor("bias", bias, (checked._tokens, x.shape[1]), (x.dtype,), x)
        uses = {"use of weights": weights is not None, "use of top-k weights": slot_weights is not None}
        terms = terms_of("combine", x) | uses | {"routing": checked._name}
        return checked, (1, 0, 0) in wire.agree("combine", terms, [(needs_gradient, 0, 0)] * wire.size)


def _for_all_rows(routing: ThroughputRouting, used: Array, filler: int, like: Tensor) -> Tensor:
    if spare := routing.rows - len(used):
        used = np.concatenate([used, np.full((spare, *used.shape[1:]), filler, used.dtype)])
    return _upload(used, like)


def experts_of_rows(routing: ThroughputRouting, like: Tensor) -> Tensor:
    return _for_all_rows(routing, (routing.grouping or routing).experts.copy(), -1, like)


def weights_of_rows(planned: Plan, like: Tensor, keep_foreign: bool = False) -> Tensor | None:
    routing, weights, _ = planned
    if weights is None:
        return None
    if grouping := routing.grouping:
        of_rows = np.zeros(routing.used_rows + 1, np.float32)  # The last takes those of other ranks' experts.
        of_rows[grouping.places] = weights
        return _for_all_rows(routing, of_rows[:-1], 0, like)
    return _for_all_rows(
        routing, np.where(keep_foreign or routing.experts >= 0, weights, np.float32(0)), 0, like
    )
