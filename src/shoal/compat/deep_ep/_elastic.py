"""DeepEP's ElasticBuffer, of its second version."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shoal.compat.deep_ep._arguments import Bias, OnGroup, Tokens, biases_in, refuse, with_scales
from shoal.compat.deep_ep._config import TOKEN_SIZE
from shoal.compat.deep_ep._events import (
    Event,
    EventHandle,
    EventOverlap,
    current_stream,
    event_after,
    wait_for,
)
from shoal.ep import (
    INDICES,
    Choices,
    ThroughputRouting,
    check_count,
    check_num_experts,
    check_tensor,
    check_tokens,
    experts_of_rows,
    weights_of_rows,
)
from shoal.errors import UsageError
from shoal.torch import never_compiled

_SMS = 20


@dataclass(eq=False)
class EPHandle:
    do_expand: bool
    num_experts: int
    expert_alignment: int
    num_max_tokens_per_rank: int
    num_sms: int
    topk_idx: Tensor
    num_recv_tokens: int
    num_expanded_tokens: int
    num_recv_tokens_per_expert_list: list[int]
    psum_num_recv_tokens_per_scaleup_rank: Tensor
    psum_num_recv_tokens_per_expert: Tensor
    num_unaligned_recv_tokens_per_expert: Tensor
    recv_src_metadata: Tensor
    _routing: ThroughputRouting = field(repr=False)


def _column_major(scales: Tensor) -> Tensor:
    """Each column starts on 16 bytes."""
    rows, columns = scales.shape
    return scales.new_empty_strided((rows, columns), (1, -(-max(rows, 1) // 4) * 4)).copy_(scales)


class ElasticBuffer(OnGroup):
    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: int = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        super().__init__(group, explicitly_destroy)
        hosts = self._modes.wire.hosts
        # On one host Shoal always rounds once.
        refuse(
            **{
                "allow_multiple_reduction=False across hosts": hosts.are_several
                and not allow_multiple_reduction
            }
        )
        self.rank_idx, self.num_ranks = self.group.rank(), self.group.size()
        self.num_bytes, self.num_max_tokens_per_rank = num_bytes or TOKEN_SIZE, num_max_tokens_per_rank
        self.deterministic, self.allow_hybrid_mode = deterministic, allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute, self.num_allocated_qps = (
            prefer_overlap_with_compute,
            num_allocated_qps,
        )
        # One flat domain, as without DeepEP's hybrid mode.
        self.num_scaleout_ranks, self.num_scaleup_ranks = 1, self.num_ranks
        self.scaleout_rank_idx, self.scaleup_rank_idx = 0, self.rank_idx
        self.num_rdma_ranks, self.num_nvlink_ranks = len(hosts.members), int(hosts.is_local.sum())

    @staticmethod
    def get_buffer_size_hint(*_: object, **__: object) -> int:
        return TOKEN_SIZE

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_comm_stream(self) -> Any:
        return current_stream()

    def get_logical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def get_physical_domain_size(self) -> tuple[int, int]:
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_theoretical_num_sms(self, *_: object, **__: object) -> int:
        return _SMS

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return num_sms

    @never_compiled
    def barrier(self, *_: object, **__: object) -> None:
        self._modes.wire.agree("dispatch", {"call": "barrier"})

    def _choices(
        self, tokens: int, topk_idx: Any, num_experts: Any, most: int, align: int, expands: bool, syncs: bool
    ) -> Choices:
        check_tensor("topk_idx", topk_idx, (tokens, "top-k"), INDICES)
        local = check_num_experts(num_experts, self.num_ranks) // self.num_ranks
        if tokens > most:
            raise UsageError(f"too many tokens: x has {tokens}, but num_max_tokens_per_rank is {most}")
        worst = self.num_ranks * most
        if expands:
            worst = -(-(worst * min(topk_idx.shape[1], local) + (align - 1) * local) // align) * align
        return Choices(topk_idx, num_experts, expands, align, capacity=None if syncs else worst)

    def _handle(
        self, routing: ThroughputRouting, how: Choices, most: int, num_sms: int, topk_idx: Tensor
    ) -> EPHandle:
        syncs, counts, grouping = how.capacity is None, routing.counts, routing.grouping
        aligned = -(-counts // how.align) * how.align
        received = routing.received if syncs else self.num_ranks * most
        sources = np.full((received, 2 + routing.experts.shape[1]), -1)
        ranks = np.repeat(np.arange(self.num_ranks), routing.source_counts)
        sources[: routing.received, 0] = ranks * most + routing.positions
        if grouping:
            sources[: routing.received, 2:] = grouping.places
        ends = aligned.cumsum() - (aligned - counts if grouping else 0)
        by_rank, by_expert, unaligned, metadata = (
            torch.tensor(numbers, dtype=torch.int32, device=topk_idx.device)
            for numbers in (routing.source_counts.cumsum(), ends, counts, sources)
        )
        return EPHandle(
            do_expand=how.grouped,
            num_experts=how.num_experts,
            expert_alignment=how.align,
            num_max_tokens_per_rank=most,
            num_sms=num_sms or _SMS,
            topk_idx=topk_idx,
            num_recv_tokens=received,
            num_expanded_tokens=routing.rows if grouping else int(aligned.sum()),
            num_recv_tokens_per_expert_list=aligned.tolist() if syncs else [],
            psum_num_recv_tokens_per_scaleup_rank=by_rank,
            psum_num_recv_tokens_per_expert=by_expert,
            num_unaligned_recv_tokens_per_expert=unaligned,
            recv_src_metadata=metadata,
            _routing=routing,
        )

    @never_compiled
    def dispatch(
        self,
        x: Tokens,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Event = None,
        previous_event_before_epilogue: Event = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Tokens, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        mode, (tokens, scales) = self._modes.throughput, with_scales(x)
        statistics = cumulative_local_expert_recv_stats
        wait_for(previous_event, previous_event_before_epilogue)
        with mode.wire.checking("dispatch"):
            check_tokens(tokens, scales)
            if handle is None:
                most = (
                    self.num_max_tokens_per_rank
                    if num_max_tokens_per_rank is None
                    else num_max_tokens_per_rank
                )
                most = check_count("num_max_tokens_per_rank", most)
                align = check_count("expert_alignment", 1 if expert_alignment is None else expert_alignment)
                syncs = do_cpu_sync is None or do_cpu_sync
                how: Any = self._choices(len(tokens), topk_idx, num_experts, most, align, do_expand, syncs)
            elif not isinstance(handle, EPHandle):
                raise UsageError(f"handle must be an EPHandle, not {type(handle).__name__}")
            elif topk_idx is not None:
                raise UsageError("with a handle, topk_idx must be None")
            elif do_expand and not handle.do_expand:
                raise UsageError("do_expand needs a handle from a dispatch with do_expand")
            elif handle.do_expand and not do_expand:
                how = replace(handle._routing, grouping=None, capacity=None)
                if handle._routing.capacity is not None:
                    how.capacity = max(handle.num_recv_tokens, how.received)
            else:
                how = handle._routing
            if statistics is not None:
                local = (handle or how).num_experts // self.num_ranks
                check_tensor("cumulative_local_expert_recv_stats", statistics, (local,), INDICES, tokens)
        planned = mode.route(tokens, scales, topk_weights, how)
        routing, weights = planned.routing, weights_of_rows(planned, tokens, keep_foreign=True)
        rows = mode.spread(routing, tokens) if scales is None else mode.spread(routing, tokens, scales)
        if handle is None:
            assert topk_idx is not None
            handle = self._handle(
                routing, how, most, num_sms, topk_idx.clone() if do_handle_copy else topk_idx
            )
        if statistics is not None:
            statistics.add_(handle.num_unaligned_recv_tokens_per_expert.to(statistics.device))
        if scales is not None and use_tma_aligned_col_major_sf:
            rows[1] = _column_major(rows[1])
        experts = None if routing.grouping else experts_of_rows(routing, tokens).to(handle.topk_idx.dtype)
        received = rows[0] if scales is None else (rows[0], rows[1])
        return received, experts, weights, handle, event_after(async_with_compute_stream)

    @never_compiled
    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Event = None,
        previous_event_before_epilogue: Event = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        mode, biases = self._modes.throughput, biases_in(bias)
        wait_for(previous_event, previous_event_before_epilogue)
        routing, _ = mode.agree_to_combine(x, getattr(handle, "_routing", handle), None, biases, topk_weights)
        combined = mode.fold(routing, x, None, biases)
        weights = None if topk_weights is None else mode.fold_weights(routing, topk_weights)
        return combined, weights, event_after(async_with_compute_stream)
