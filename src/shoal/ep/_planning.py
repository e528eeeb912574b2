"""Computes the routing of a dispatch in the throughput mode, together with the other ranks.

If there are several hosts with several ranks, a dispatch has two stages, each with its own layout: a token crosses
once to the relay on each host that needs it, and the relay forwards it within that host. Other jobs need one stage.
"""

from typing import NamedTuple

import numpy as np

from shoal import _core
from shoal.ep._group import ExpertGroup, Signature
from shoal.ep._layout import Array, DispatchLayout, sends_from_experts, sends_from_mask
from shoal.ep._routing import ThroughputRouting


class DispatchPlan(NamedTuple):
    routing: ThroughputRouting
    weights: Array | None  # [received, K]
    needs_gradient: bool  # whether any rank needs one
    own_weights: Array | None = None  # `weights` with 0 for the experts of other ranks, if that is at hand


def token_in_rank_mask(experts: Array, num_experts: int, ranks: int) -> Array:
    """Returns bool [ranks, tokens], the transpose of DeepEP's `is_token_in_rank`."""
    token_in_rank = np.zeros((ranks + 1, len(experts)), bool)  # An expert of -1 lands in the extra row.
    token_in_rank[experts.T // (num_experts // ranks), np.arange(len(experts))] = True
    return token_in_rank[:ranks]


def _layout_from_relays(group: ExpertGroup, packed_mask: Array, source_counts: Array) -> DispatchLayout:
    """The second stage. `packed_mask` has, for each token that this rank relays, a bit for each destination."""
    hosts = group.hosts
    token_in_rank = np.unpackbits(packed_mask, 1, group.size).view(bool).T & hosts.is_local[:, None]
    relays = np.repeat(hosts.local_relays, source_counts)
    counts = np.bincount(relays, minlength=group.size)
    row_indices = np.argsort(relays, kind="stable")[:, None]
    return DispatchLayout(len(packed_mask), *sends_from_mask(token_in_rank), counts, len(relays), row_indices)


def plan_dispatch(
    group: ExpertGroup,
    experts: Array,
    weights: Array | None,
    num_experts: int,
    token_in_rank: Array | None,
    signature: Signature,
    needs_gradient: bool,
) -> DispatchPlan:
    (tokens, top_k), hosts, local = experts.shape, group.hosts, num_experts // group.size
    if hosts.needs_relays:
        if token_in_rank is None:
            token_in_rank = token_in_rank_mask(experts, num_experts, group.size)
        sends, final_counts = sends_from_mask(hosts.token_in_relay(token_in_rank)), token_in_rank.sum(1)
    elif token_in_rank is None:
        _, final_counts = sends = sends_from_experts(experts, local, group.size)
    else:
        _, final_counts = sends = sends_from_mask(token_in_rank)
    # Each rank learns how many of this rank's tokens it receives in the first stage, and how many in the end.
    numbers = [(*pair, needs_gradient) for pair in zip(sends[1].tolist(), final_counts.tolist(), strict=True)]
    received, sources, gradient_flags = zip(
        *group.exchange_headers("dispatch", signature, numbers), strict=True
    )
    recv_counts, source_counts = np.array((received, sources))
    layouts = [DispatchLayout(tokens, *sends, recv_counts, sum(received), None, hosts.has_several)]

    # A token's metadata is its position, its experts and the bits of its weights.
    width = 1 + top_k * (1 if weights is None else 2)
    metadata = np.empty((tokens, width), np.int32)
    _core.pack_metadata(
        experts, b"" if weights is None else np.ascontiguousarray(weights), width, top_k, metadata
    )
    if hosts.needs_relays and token_in_rank is not None:
        metadata = group.dispatch_array(layouts, metadata)
        packed_mask = group.dispatch_array(layouts, np.packbits(token_in_rank.T, 1))
        layouts.append(_layout_from_relays(group, packed_mask, source_counts))
    metadata = group.dispatch_array(layouts[-1:], metadata)

    local_experts, counts = np.empty((len(metadata), top_k), np.int64), np.empty(local, np.int64)
    own_weights = None if weights is None else np.empty(local_experts.shape, np.float32)
    _core.localize_experts(
        metadata,
        width,
        top_k,
        group.rank * local,
        local_experts,
        counts,
        b"" if own_weights is None else own_weights,
    )
    name, positions = group.new_name(), metadata[:, 0]
    routing = ThroughputRouting(
        group.process_group, name, tokens, layouts, source_counts, positions, local_experts, counts
    )
    weights = None if weights is None else metadata[:, 1 + top_k :].view(np.float32)
    return DispatchPlan(routing, weights, any(gradient_flags), own_weights)
