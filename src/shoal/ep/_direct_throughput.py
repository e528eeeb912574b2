"""The throughput mode on the direct path. The routing has an exchange of its own, and each window another."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal import device as gpu
from shoal.ep._checks import MAX_ROWS, contiguous
from shoal.ep._direct import DirectPath, Launch
from shoal.ep._direct_kernels import Payload, Tables, readable_experts
from shoal.ep._group import ExpertGroup, Signature
from shoal.ep._routing import Grouping, ThroughputRouting
from shoal.ep._throughput import DispatchPlan, RoutingRequest, Throughput
from shoal.errors import UsageError


@dataclass(eq=False, repr=False)
class DirectRouting(ThroughputRouting):
    tables: Tables


class DirectThroughput(Throughput):
    ROUTING = DirectRouting

    def __init__(self, group: ExpertGroup, path: DirectPath) -> None:
        super().__init__(group)
        self._path = path

    def _read(self, x: Tensor, experts: Tensor, num_experts: int) -> Tensor:
        return readable_experts(experts, x.device)

    def _agree(self, operation: str, signature: Signature, needs_gradient: bool | None) -> bool:
        """The kernels compare the signatures, so only autograd needs the hosts to meet."""
        return needs_gradient is not None and super()._agree(operation, signature, needs_gradient)

    def _plan(
        self,
        request: RoutingRequest,
        inputs: list[Tensor],
        weights: Tensor | None,
        signature: Signature,
        needs_gradient: bool | None,
    ) -> DispatchPlan:
        group, path, experts, max_tokens = self.group, self._path, request.experts, request.max_tokens
        is_bounded, needs_anywhere = max_tokens is not None, False
        if max_tokens is None:
            if gpu.is_capturing():
                raise UsageError(
                    "the host needs this call's counts, so it cannot be captured; pass do_cpu_sync=False"
                )
            numbers = [(len(experts), bool(needs_gradient), 0)] * group.size
            tokens, flags, _ = zip(*group.exchange_headers("dispatch", signature, numbers), strict=True)
            max_tokens, needs_anywhere = max(1, *tokens), any(flags)
        with group.sharing_errors("dispatch"):
            if group.size * max_tokens * experts.shape[1] > MAX_ROWS // 2:
                raise UsageError(f"too many tokens: {max_tokens} on each of {group.size} ranks")
        tables, has_weights = (
            Tables.empty(path, experts, request.num_experts, max_tokens),
            weights is not None,
        )
        words = tables.signature("dispatch", Payload(torch.float32, 0), has_weights, bool(request.grouped))
        tables.reserve(path, tables.table_bytes(max_tokens, has_weights), words)
        capacity = request.capacity if is_bounded and request.grouped else None
        launches = [
            tables.send_routing(path, experts, weights, is_distinct=False),
            tables.post(words, rows_at=tables.table_bytes(len(experts), has_weights)),
            tables.wait(path, words),
            *tables.count(path, request.align, MAX_ROWS if capacity is None else capacity),
        ]
        received, rows = group.size * max_tokens, capacity or 0
        if not is_bounded:
            path.run(launches)
            launches, (received, rows) = [], path.read(torch.cat([tables.source_ends[-1:], tables.ends[-1:]]))
        shape = received, tables.top_k
        positions, local = tables.own.new_empty(received), tables.own.new_empty(shape, dtype=torch.int64)
        row_indices = tables.own.new_empty(shape) if request.grouped else None
        weights = None if weights is None else weights.new_empty(shape)
        path.run([*launches, tables.place(positions, row_indices, experts=local, weights=weights)])
        grouping = None if row_indices is None else Grouping(row_indices, tables.ends, rows, request.align)
        routing = DirectRouting(
            group.process_group,
            "on the GPU",
            len(experts),
            source_ends=tables.source_ends,
            positions=positions,
            experts=local,
            counts=tables.totals,
            grouping=grouping,
            capacity=request.capacity if is_bounded else None,
            tables=tables,
        )
        return DispatchPlan(routing, weights, needs_anywhere)

    def _use(self, routing: DirectRouting) -> tuple[Tables, Tensor | None]:
        row_indices = routing.grouping.row_indices if routing.grouping else None
        routing.tables.use(self._path, row_indices, routing.positions, routing.experts)
        return routing.tables, row_indices

    def dispatch(self, routing: DirectRouting, x: Tensor, scales: Tensor | None = None) -> list[Tensor]:
        path, (tables, row_indices), payload = self._path, self._use(routing), Payload.of(x, scales)
        words = tables.signature("dispatch of rows", payload)
        tables.reserve(path, payload.pitch, words)
        x, scales = contiguous(x), None if scales is None else contiguous(scales)
        rows = [each.new_empty((routing.rows, each.shape[1])) for each in (x, scales) if each is not None]
        row_scales, launches = None if scales is None else rows[1], []
        for window in tables.windows(path, payload.pitch):
            launches += [
                tables.send_rows(path.programs, x, scales, payload, window),
                tables.post(words, is_named=True, window=window, pitch=payload.pitch),
                tables.wait(path, words, is_named=True),
                tables.receive_rows(path.programs, row_indices, rows[0], row_scales, payload, window),
            ]
        for each in rows if routing.grouping and routing.grouping.align > 1 else ():
            arguments = tables.totals, tables.ends, each, each.shape[1] * each.itemsize
            launches.append(Launch(("clear_padding",), tables.local, arguments))
        path.run(launches)
        return rows

    def combine(
        self,
        routing: DirectRouting,
        rows: Tensor,
        weights: Tensor | None = None,
        biases: Sequence[Tensor] = (),
    ) -> Tensor:
        path, (tables, row_indices), rows = self._path, self._use(routing), contiguous(rows)
        weights, added = (
            None if weights is None else contiguous(weights.float()),
            list(map(contiguous, biases)),
        )
        is_wide = (weights is not None or row_indices is not None) and not self.group.rounds_partial_sums
        wire = Payload(torch.float32 if is_wide else rows.dtype, rows.shape[1])
        words = tables.signature("combine", Payload.of(rows), weights is not None, row_indices is not None)
        tables.reserve(path, wire.pitch, words)
        tokens, launches = rows.new_empty((tables.tokens, wire.hidden)), []
        for window in tables.windows(path, wire.pitch):
            launches += [
                tables.return_rows(path.programs, (None, row_indices, rows, weights), wire, window),
                tables.post(words, is_named=True, window=window, pitch=wire.pitch, is_returning=True),
                tables.wait(path, words, is_named=True),
                tables.sum_rows(path, path.programs, tokens, wire, window, biases=added),
            ]
        path.run(launches)
        return tokens
