"""The throughput mode on a transport, for which the ranks plan layouts together.

If there are several hosts with several ranks, a dispatch has two stages, each with its own layout: a token crosses
once to the relay on each host that needs it, and the relay forwards it within that host. Other jobs need one stage.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shoal.ep._checks import contiguous
from shoal.ep._group import Signature
from shoal.ep._indexer import Indexer
from shoal.ep._layout import Array, DispatchLayout, sends_from_mask, token_in_rank_mask
from shoal.ep._routing import ThroughputRouting
from shoal.ep._throughput import DispatchPlan, RoutingRequest, Throughput
from shoal.ep._transport import CombineArgs


@dataclass(eq=False, repr=False)
class LayoutRouting(ThroughputRouting):
    layouts: list[DispatchLayout]  # one for each stage, before any grouping
    indexer: Indexer

    def _scatter(self, values: Tensor, row_indices: Tensor, rows: int, filler: int) -> Tensor:
        return self.indexer.scatter(values, row_indices, rows, filler)

    @property
    def row_layouts(self) -> list[DispatchLayout]:
        """`layouts`, with the last stage changed to write to the final rows."""
        if self.grouping is None and self.capacity is None:
            return self.layouts
        *earlier, last = self.layouts
        indices = last.row_indices
        if self.grouping:
            indices = (
                self.grouping.row_indices if indices is None else self.grouping.row_indices[indices[:, 0]]
            )
        return [*earlier, last._replace(row_indices=indices, num_rows=self.rows)]


class LayoutThroughput(Throughput):
    ROUTING = LayoutRouting

    def _read(self, x: Tensor, experts: Tensor, num_experts: int) -> Tensor:
        return self.group.read_experts(experts, x.device, num_experts)

    def _move(self, layouts: Sequence[DispatchLayout], tensors: list[Tensor]) -> list[Tensor]:
        transport, pool = self.group.transport(tensors[0].device), self.group.pool
        for layout in layouts:
            pairs = [(each, pool.empty((layout.num_rows, each.shape[1]), each)) for each in tensors]
            transport.dispatch(layout, pairs)
            tensors = [rows for _, rows in pairs]
        return tensors

    def _layout_from_relays(self, mask: Tensor, source_counts: Array) -> DispatchLayout:
        """The second stage. `mask` says, for each token that this rank relays, which ranks it goes to."""
        hosts, device = self.group.hosts, mask.device
        token_in_rank = mask.T & torch.tensor(hosts.is_local, device=device)[:, None]
        counts = np.bincount(hosts.local_relays, source_counts, self.group.size).astype(np.int64)
        relays, repeats = torch.tensor(np.stack([hosts.local_relays, source_counts]), device=device)
        received = int(counts.sum())
        row_indices = relays.repeat_interleave(repeats, output_size=received).argsort(stable=True)[:, None]
        return DispatchLayout(len(mask), *sends_from_mask(token_in_rank), counts, received, row_indices)

    def _plan(
        self,
        request: RoutingRequest,
        inputs: list[Tensor],
        weights: Tensor | None,
        signature: Signature,
        needs_gradient: bool | None,
    ) -> DispatchPlan:
        group, experts, mask = self.group, request.experts, request.token_in_rank
        (tokens, top_k), local = experts.shape, request.num_experts // group.size
        indexer = group.transport(experts.device).indexer
        has_relays = group.hosts.needs_relays and group.rounds_partial_sums
        if has_relays:
            mask = token_in_rank_mask(experts, local, group.size) if mask is None else mask
            sends, final_counts = (
                sends_from_mask(group.hosts.token_in_relay(mask)),
                mask.sum(1).numpy(force=True),
            )
        else:
            sends = indexer.sends(experts, local, group.size) if mask is None else sends_from_mask(mask)
            final_counts = sends[1]
        # Each rank learns how many of this rank's tokens it receives in the first stage, and how many in the end.
        numbers = [
            (*pair, bool(needs_gradient))
            for pair in zip(sends[1].tolist(), final_counts.tolist(), strict=True)
        ]
        received, sources, flags = zip(*group.exchange_headers("dispatch", signature, numbers), strict=True)
        recv_counts, source_counts = np.array((received, sources))
        layouts = [
            DispatchLayout(tokens, *sends, recv_counts, sum(received), None, group.rounds_partial_sums)
        ]

        # Unless the rows' places depend on the routing, they travel with it, which saves a round trip.
        moved = [*map(contiguous, inputs)] if not request.grouped and request.capacity is None else []
        moved.append(indexer.pack(experts, weights))
        if has_relays and mask is not None:
            *moved, mask = self._move(layouts, [*moved, contiguous(mask.T)])
            layouts.append(self._layout_from_relays(mask, source_counts))
        *rows, metadata = self._move(layouts[-1:], moved)
        own = indexer.unpack(metadata, top_k, group.rank * local, local)
        routing = LayoutRouting(
            group.process_group,
            group.new_name(),
            tokens,
            source_ends=source_counts.cumsum(),
            positions=own.positions,
            experts=own.experts,
            counts=own.counts,
            grouping=indexer.group(own.experts, own.counts, request.align) if request.grouped else None,
            capacity=None,
            layouts=layouts,
            indexer=indexer,
        )
        both = (None, None) if weights is None else (own.weights, own.own_weights)
        return DispatchPlan(routing, both[0], any(flags), both[1], rows)

    def dispatch(self, routing: LayoutRouting, x: Tensor, scales: Tensor | None = None) -> list[Tensor]:
        tensors = [contiguous(x)] if scales is None else [contiguous(x), contiguous(scales)]
        rows = self._move(routing.row_layouts, tensors)
        if routing.grouping and routing.grouping.align > 1:
            padding = (routing.experts_of_rows()[: routing.used_rows] < 0).nonzero()[:, 0]
            for each in rows if len(padding) else ():
                each.view(torch.uint8).index_fill_(0, padding, 0)
        return rows

    def combine(
        self,
        routing: LayoutRouting,
        rows: Tensor,
        weights: Tensor | None = None,
        biases: Sequence[Tensor] = (),
    ) -> Tensor:
        transport, rows, layouts = self.group.transport(rows.device), contiguous(rows), routing.row_layouts
        weights = None if weights is None else contiguous(weights.float())
        for layout in reversed(layouts):
            tokens = self.group.pool.empty((layout.num_tokens, rows.shape[1]), rows)
            added = list(map(contiguous, biases)) if layout is layouts[0] else []
            transport.combine(layout, CombineArgs(rows, tokens, weights, biases=added), is_async=False)()
            rows, weights = tokens, None
        return rows
