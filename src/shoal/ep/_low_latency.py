"""The low-latency mode: a rank sends without waiting for headers, and each expert has a fixed range of rows.

A rank skips the wait only in an *expected* call, which all ranks can predict from their earlier calls: a dispatch
with the signature of the last dispatch, or the combine of the oldest uncombined one of the last two dispatches. So
the ranks that have begun to send always agree, and a rank that has an error or makes another call can still join
them without data. Any other call first waits for the headers.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.ep._checks import (
    FLOATS,
    MAX_ROWS,
    check_count,
    check_num_experts,
    check_routing,
    check_rows,
    check_tensor,
    check_tokens,
    on_host,
    read_experts,
)
from shoal.ep._group import ExpertGroup, Signature
from shoal.ep._layout import Array, DispatchLayout, layout_from_maps, sends_from_experts
from shoal.ep._results import Batched, Combined, Pending
from shoal.ep._routing import Routing
from shoal.ep._throughput import contiguous, signature_of
from shoal.ep._transport import CombineArgs, Wait
from shoal.errors import MismatchError, UsageError

_DISPATCH, _COMBINE = "low-latency dispatch", "low-latency combine"


def _map_indices(experts: Array, shape: tuple[int, ...]) -> Array:
    """The position in the flattened routing map of each entry of `experts` that is not -1."""
    _, max_tokens, local = shape
    is_used = experts >= 0
    ranks, local_experts = np.divmod(experts[is_used].astype(np.int64), local)
    indices: Array = (ranks * max_tokens + is_used.nonzero()[0]) * local + local_experts
    return indices


@dataclass(eq=False, repr=False)
class LowLatencyRouting(Routing):
    experts: Array
    map_indices: Array  # the positions of `experts` in the flattened `send_map`
    send_map: Array  # See `layout_from_maps`.
    recv_map: Array
    wait_for_data: Wait | None = None
    layout: DispatchLayout | None = None
    counts: Array | None = None

    def wait(self) -> DispatchLayout:
        """Waits for the dispatch, and returns the layout of its combine."""
        if self.layout is None:
            assert self.wait_for_data
            self.wait_for_data()
            self.layout, self.counts = layout_from_maps(self.send_map, self.recv_map, self._tokens)
            self.wait_for_data = None
        return self.layout

    @property
    def shape(self) -> tuple[int, int]:
        """The number of local experts, and of rows for each."""
        ranks, max_tokens, local = self.send_map.shape
        return local, ranks * max_tokens


def _wait_for_both(read_headers: Wait, finish: Wait) -> None:
    try:
        read_headers()
    except MismatchError:  # The ranks that disagree join without data, so the call still completes.
        finish()
        raise
    finish()


class LowLatency:
    def __init__(self, group: ExpertGroup) -> None:
        self._group = group
        # What join_without_data needs: the signature, empty tensors that record the inputs' width, dtype and
        # device, and for a dispatch also num_experts and max_tokens.
        self._last_dispatch: tuple[Signature, list[Tensor], int, int] | None = None
        self._last_combine: tuple[Signature, Tensor] | None = None
        self._uncombined: deque[LowLatencyRouting] = deque(maxlen=2)

    def _post_headers(self, operation: str, signature: Signature, is_expected: bool) -> Wait:
        read = self._group.post_headers(operation, signature, is_sending=is_expected)
        if is_expected:
            return read
        read()
        return lambda: None

    def join_without_data(self, signature: str) -> None:
        """Takes part in the expected call that other ranks have begun, so that they do not hang."""
        if _DISPATCH in signature and self._last_dispatch:
            _, tensors, num_experts, max_tokens = self._last_dispatch
            self._start_dispatch(tensors, np.empty((0, 1), np.int32), num_experts, max_tokens)[0].wait()
        elif self._last_combine:
            routing, like = self._uncombined[0], self._last_combine[1]
            layout = routing.wait()._replace(row_indices=None)
            counts = layout.num_received, layout.num_tokens
            rows, tokens = (like.new_zeros((count, like.shape[1])) for count in counts)
            self._start_combine(routing, layout, CombineArgs(rows, tokens))()

    def _start_dispatch(
        self, tensors: list[Tensor], experts: Array, num_experts: int, max_tokens: int
    ) -> tuple[LowLatencyRouting, list[Tensor]]:
        group = self._group
        send_map, recv_map = np.zeros((2, group.size, max_tokens, num_experts // group.size), bool)
        tokens, map_indices = len(experts), _map_indices(experts, send_map.shape)
        routing = LowLatencyRouting(
            group.process_group, group.new_name(), tokens, experts, map_indices, send_map, recv_map
        )
        send_map.put(map_indices, True)
        sends = sends_from_experts(experts, send_map.shape[2], group.size)
        layout = DispatchLayout(tokens, *sends, np.zeros(group.size, np.int64), 0)
        batches = [
            group.pool.empty((*routing.shape, each.shape[1]), each, is_sparse=True) for each in tensors
        ]
        pairs = [(each, rows.flatten(0, 1)) for each, rows in zip(tensors, batches, strict=True)]
        transport = group.transport(tensors[0].device)
        routing.wait_for_data = transport.dispatch_by_map(layout, pairs, send_map, recv_map)
        self._uncombined.append(routing)
        return routing, batches

    def dispatch(
        self, x: Any, scales: Any, experts: Any, num_experts: Any, max_tokens: Any
    ) -> Pending[Batched]:
        group = self._group
        with group.sharing_errors("dispatch"):
            check_tokens(x, scales)
            num_experts = check_num_experts(num_experts, group.size)
            limit = MAX_ROWS // num_experts
            max_tokens = check_count("the maximum number of tokens per rank", max_tokens, maximum=limit)
            if len(x) > max_tokens:
                raise UsageError(
                    f"too many tokens: x has {len(x)}, but the buffers are for {max_tokens} from each rank"
                )
            experts = read_experts(experts, len(x), num_experts)
        sizes = {"number of experts": num_experts, "most tokens per rank": max_tokens}
        signature = signature_of(_DISPATCH, x, scales) | sizes
        tensors = [contiguous(each) for each in (x, scales) if each is not None]
        is_expected = self._last_dispatch is not None and self._last_dispatch[0] == signature
        read_headers = self._post_headers("dispatch", signature, is_expected)
        if not is_expected:
            empty = [each.new_empty((0, each.shape[1])) for each in tensors]
            self._last_dispatch = signature, empty, num_experts, max_tokens
        routing, batches = self._start_dispatch(tensors, experts, num_experts, max_tokens)
        counts = x.new_empty(routing.shape[0], dtype=torch.int32)

        def finish() -> None:
            _wait_for_both(read_headers, routing.wait)
            counts.copy_(torch.from_numpy(routing.counts))

        return Pending(Batched(batches[0], None if scales is None else batches[1], counts, routing), finish)

    def _start_combine(self, routing: LowLatencyRouting, layout: DispatchLayout, args: CombineArgs) -> Wait:
        while routing in self._uncombined:
            self._uncombined.popleft()
        return self._group.transport(args.rows.device).combine(layout, args, is_async=True)

    def combine(
        self, x: Any, routing: Any, weights: Any, experts: Any = None, copy_input: bool = False
    ) -> Pending[Combined]:
        """`experts` may omit some experts of the dispatch. With `copy_input`, the caller may change `x` at once."""
        group = self._group
        with group.sharing_errors("combine"):
            routing = check_routing(routing, LowLatencyRouting, group.process_group)
            check_rows(x, routing.shape)
            num_experts = routing.shape[0] * group.size
            experts = (
                routing.experts if experts is None else read_experts(experts, routing._tokens, num_experts)
            )
            check_tensor("weights", weights, experts.shape, FLOATS, x)
            map_indices = routing.map_indices
            if experts is not routing.experts:
                map_indices = _map_indices(experts, routing.send_map.shape)
                if not routing.send_map.take(map_indices).all():
                    raise UsageError("the experts are not those that were dispatched")
            layout = routing.wait()
        signature = signature_of(_COMBINE, x)
        is_oldest = bool(self._uncombined) and self._uncombined[0] is routing
        is_expected = is_oldest and self._last_combine is not None and self._last_combine[0] == signature
        read_headers = self._post_headers("combine", signature | {"routing": routing._name}, is_expected)
        self._last_combine = signature, x.new_empty((0, x.shape[2]))

        # A token that lists an expert twice has only one row at that expert, so the two weights are added.
        order = np.searchsorted(routing.send_map.ravel().nonzero()[0], map_indices)
        sums = np.bincount(order, on_host(weights.float())[experts >= 0], len(layout.send_indices))
        rows = x.detach().flatten(0, 1)
        if copy_input or not rows.is_contiguous():
            used = torch.from_numpy(layout.copies()[1]).to(x.device)
            layout = layout._replace(row_indices=None)
            rows = torch.index_select(rows, 0, used, out=group.pool.empty((len(used), x.shape[2]), x))
        tokens = group.pool.empty((layout.num_tokens, x.shape[2]), x)
        args = CombineArgs(contiguous(rows), tokens, send_weights=sums.astype(np.float32))
        finish = self._start_combine(routing, layout, args)
        return Pending(Combined(tokens), lambda: _wait_for_both(read_headers, finish))
