"""The low-latency methods of DeepEP's Buffer."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from shoal.compat.deep_ep._common import BufferBase, Tokens, refuse_unsupported
from shoal.compat.deep_ep._config import DUMMY_SIZE
from shoal.compat.deep_ep._events import EventOverlap, event_after
from shoal.ep import INDICES, Pending, check_num_experts, check_rows, check_tensor, quantize
from shoal.errors import UsageError
from shoal.torch import never_compiled

Handle = tuple[Tensor, Tensor, int, int, int]  # src_info, layout_range, max tokens, hidden size, experts
Hook = Callable[[], object] | None


def _packed_exponents(scales: Tensor) -> Tensor:
    """Converts scales that are powers of two to UE8M0, with four exponents in each int32."""
    exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)
    words = scales.new_zeros((len(scales), -(-scales.shape[1] // 4)), dtype=torch.int32)
    if len(scales):
        words.view(torch.uint8)[:, : scales.shape[1]] = exponents
    return words


def _fill_handle(routing: Any, src_info: Tensor, layout_range: Tensor) -> Tensor:
    """Fills the handle's tensors, and returns the indices of the valid rows."""
    recv_map = routing.recv_map
    _, max_tokens, local = recv_map.shape
    arrays = (
        routing.wait().copies()[1],
        recv_map.ravel().nonzero()[0] // local % max_tokens,
        recv_map.sum(1).T,
    )
    row_indices, positions, counts = (
        torch.from_numpy(np.ascontiguousarray(each)).to(src_info.device) for each in arrays
    )
    src_info.view(-1)[row_indices] = positions.int()
    layout_range.copy_(counts.cumsum(1) - counts << 32 | counts)
    return row_indices


def _now_or_in_hook(finish: Callable[[], None], return_recv_hook: bool) -> Hook:
    if not return_recv_hook:
        finish()
        return None
    return Pending(None, finish).wait


def _routing_in(handle: Any) -> Any:
    """The routing is an attribute of the handle's first tensor, so the tuple keeps DeepEP's items."""
    return getattr(handle[0], "_routing", handle) if isinstance(handle, tuple | list) and handle else handle


class LowLatencyBuffer(BufferBase):
    _combine_buffer: Tensor | None = None

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        return DUMMY_SIZE

    def destroy(self) -> None:
        super().destroy()
        self._combine_buffer = None

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """The modes share no memory, so there is nothing to clean."""

    @never_compiled
    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[Tokens, Tensor, Handle, EventOverlap, Hook]:
        group, statistics, scales = self._runtime.group, cumulative_local_expert_recv_stats, None
        with group.sharing_errors("dispatch"):
            refuse_unsupported(dispatch_wait_recv_cost_stats=dispatch_wait_recv_cost_stats is not None)
            check_rows(x, ("tokens",))
            local = check_num_experts(num_experts, group.size) // group.size
            if statistics is not None:
                check_tensor("cumulative_local_expert_recv_stats", statistics, (local,), INDICES, x)
            if use_fp8 and use_ue8m0 and not round_scale:
                raise UsageError("use_ue8m0 needs round_scale")
        if use_fp8:
            x, scales = quantize(x, power_of_two=round_scale)
            scales = _packed_exponents(scales) if use_ue8m0 else scales
        elif return_recv_hook:
            x = x.clone()  # DeepEP lets the caller change x as soon as the call returns.
        pending = self._runtime.low_latency.dispatch(
            x, scales, topk_idx, num_experts, num_max_dispatch_tokens_per_rank
        )
        batch = pending._result
        rows = batch.x.shape[1]
        src_info = batch.counts.new_zeros((local, rows))
        layout_range = x.new_empty((local, group.size), dtype=torch.int64)
        src_info._routing = batch.routing  # type: ignore[attr-defined]
        column_major_scales = (
            None if scales is None else group.pool.empty((local, scales.shape[1], rows), scales).mT
        )

        def finish() -> None:
            pending.wait()
            row_indices = _fill_handle(batch.routing, src_info, layout_range)
            if column_major_scales is not None and batch.scales is not None:
                column_major_scales[row_indices // rows, row_indices % rows] = batch.scales.flatten(0, 1)[
                    row_indices
                ]
            if statistics is not None:
                statistics.add_(batch.counts)

        hook = _now_or_in_hook(finish, return_recv_hook)
        handle = src_info, layout_range, num_max_dispatch_tokens_per_rank, x.shape[1], num_experts
        received = batch.x if column_major_scales is None else (batch.x, column_major_scales)
        return received, batch.counts, handle, event_after(async_finish), hook

    @never_compiled
    def get_next_low_latency_combine_buffer(self, handle: Handle) -> Tensor:
        """One buffer serves all combines of a shape, since each combine has read the buffer before it returns."""
        shape, buffer = (*handle[0].shape, handle[3]), self._combine_buffer
        if buffer is None or buffer.shape != shape or buffer.device != handle[0].device:
            with torch.inference_mode(False):  # The caller may fill it inside or outside inference mode.
                like = torch.empty(0, dtype=torch.bfloat16, device=handle[0].device)
                buffer = self._combine_buffer = self._runtime.group.pool.empty(shape, like, is_sparse=True)
        return buffer.detach()

    @never_compiled
    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Handle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        overlap: bool = False,
        packed_recv_count: Tensor | None = None,
        comp_signal: Tensor | None = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int = 0,
        src_signals: Tensor | None = None,
        src_signal_expect_value: int = 0,
    ) -> tuple[Tensor, EventOverlap, Hook]:
        with self._runtime.group.sharing_errors("combine"):
            has_statistics = combine_wait_recv_cost_stats is not None
            refuse_unsupported(
                use_logfmt=use_logfmt, overlap=overlap, combine_wait_recv_cost_stats=has_statistics
            )
            if zero_copy and self._combine_buffer is None:
                raise UsageError("zero_copy needs the rows in get_next_low_latency_combine_buffer()")
            rows: Any = self._combine_buffer if zero_copy else x
            check_rows(rows, ("local experts", "rows"))
            check_tensor("topk_idx", topk_idx, ("tokens", "top-k"), INDICES)
            if out is not None:
                check_tensor("out", out, (len(topk_idx), rows.shape[2]), (rows.dtype,), rows)
        pending = self._runtime.low_latency.combine(
            rows, _routing_in(handle), topk_weights, topk_idx, copy_input=return_recv_hook
        )

        def finish() -> None:
            combined = pending.wait().x
            if out is not None:
                out.detach().copy_(combined)

        hook = _now_or_in_hook(finish, return_recv_hook)
        return pending._result.x if out is None else out, event_after(async_finish), hook

    def low_latency_update_mask_buffer(self, *_: object, **__: object) -> NoReturn:
        raise UsageError("Shoal does not support DeepEP's mask buffer, which needs enable_shrink")

    low_latency_query_mask_buffer = low_latency_clean_mask_buffer = low_latency_update_mask_buffer
