"""ElasticBuffer, the API of DeepEP's second version."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal import ep
from shoal.compat.deep_ep._common import Bias, BufferBase, Tokens, int32_tensor, tokens_and_scales
from shoal.compat.deep_ep._config import DUMMY_SIZE
from shoal.compat.deep_ep._events import Event, EventHandle, EventOverlap, Overlap, wait_for
from shoal.errors import UsageError
from shoal.settings import Settings
from shoal.torch import never_compiled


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
    _routing: ep.ThroughputRouting = field(repr=False)

    @property
    def recv_src_metadata(self) -> Tensor:
        """A row has the token's global index, an unused column, and its expanded rows."""
        routing, positions = self._routing, self._routing.positions
        sources = positions.new_full((self.num_recv_tokens, 2 + routing.experts.shape[1]), -1)
        numbers = routing.sources() * self.num_max_tokens_per_rank + positions
        sources[: routing.received, 0] = numbers.masked_fill(positions < 0, -1)
        if routing.grouping:
            sources[: routing.received, 2:] = routing.grouping.row_indices
        return sources


def _column_major(scales: Tensor) -> Tensor:
    """Each column is aligned to 16 bytes, as the GPU's Tensor Memory Accelerator (TMA) requires."""
    rows, columns = scales.shape
    return scales.new_empty_strided((rows, columns), (1, -(-max(rows, 1) // 4) * 4)).copy_(scales)


class ElasticBuffer(BufferBase):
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
        super().__init__(group, explicitly_destroy, rounds_once=not allow_multiple_reduction)
        hosts = self._runtime.group.hosts
        self._num_sms = Settings.from_environment().device_sms
        self.rank_idx, self.num_ranks = self.group.rank(), self.group.size()
        self.num_bytes, self.num_max_tokens_per_rank = num_bytes or DUMMY_SIZE, num_max_tokens_per_rank
        self.deterministic, self.allow_hybrid_mode = deterministic, allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.num_allocated_qps = num_allocated_qps
        # All ranks form one scale-up domain, as they do in DeepEP without its hybrid mode.
        self.num_scaleout_ranks, self.num_scaleup_ranks = 1, self.num_ranks
        self.scaleout_rank_idx, self.scaleup_rank_idx = 0, self.rank_idx
        self.num_rdma_ranks, self.num_nvlink_ranks = len(hosts.members), int(hosts.is_local.sum())

    @staticmethod
    def get_buffer_size_hint(*_: object, **__: object) -> int:
        return DUMMY_SIZE

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_logical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def get_physical_domain_size(self) -> tuple[int, int]:
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_theoretical_num_sms(self, *_: object, **__: object) -> int:
        return self._num_sms

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return num_sms

    @never_compiled
    def barrier(self, *_: object, **__: object) -> None:
        self._runtime.group.exchange_headers("dispatch", {"call": "barrier"})

    def _request(
        self,
        tokens: int,
        topk_idx: Any,
        num_experts: Any,
        max_tokens: int,
        align: int,
        expands: bool,
        cpu_sync: bool,
    ) -> ep.RoutingRequest:
        ep.check_tensor("topk_idx", topk_idx, (tokens, "top-k"), ep.INDICES)
        local = ep.check_num_experts(num_experts, self.num_ranks) // self.num_ranks
        if tokens > max_tokens:
            raise UsageError(f"too many tokens: x has {tokens}, but num_max_tokens_per_rank is {max_tokens}")
        worst = self.num_ranks * max_tokens  # Without a CPU sync, DeepEP sizes the output for the worst case.
        if expands:
            worst = -(-(worst * min(topk_idx.shape[1], local) + (align - 1) * local) // align) * align
        limits = {} if cpu_sync else {"capacity": worst, "max_tokens": max_tokens}
        return ep.RoutingRequest(topk_idx, num_experts, expands, align, None, **limits)

    def _make_handle(
        self,
        routing: ep.ThroughputRouting,
        request: ep.RoutingRequest,
        max_tokens: int,
        num_sms: int,
        topk_idx: Tensor,
    ) -> EPHandle:
        cpu_sync, grouping = request.capacity is None, routing.grouping
        counts = aligned = routing.counts.to(torch.int32, copy=True)
        if request.align > 1:
            aligned = (counts + (request.align - 1)) // request.align * request.align
        ends = aligned.cumsum(0, dtype=torch.int32)
        if grouping and request.align > 1:
            ends += counts - aligned
        per_expert, received = (
            aligned.tolist() if cpu_sync else [],
            routing.received if cpu_sync else self.num_ranks * max_tokens,
        )
        # Without a CPU sync, this is an upper limit.
        expanded = (
            sum(per_expert) if cpu_sync else received * topk_idx.shape[1] + (request.align - 1) * len(counts)
        )
        return EPHandle(
            do_expand=request.grouped,
            num_experts=request.num_experts,
            expert_alignment=request.align,
            num_max_tokens_per_rank=max_tokens,
            num_sms=num_sms or self._num_sms,
            topk_idx=topk_idx,
            num_recv_tokens=received,
            num_expanded_tokens=routing.rows if grouping else expanded,
            num_recv_tokens_per_expert_list=per_expert,
            psum_num_recv_tokens_per_scaleup_rank=int32_tensor(routing.source_ends, counts),
            psum_num_recv_tokens_per_expert=ends,
            num_unaligned_recv_tokens_per_expert=counts,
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
        (tokens, scales), statistics = tokens_and_scales(x), cumulative_local_expert_recv_stats
        mode, inputs = self._runtime.throughput(tokens), (x, topk_idx, topk_weights, statistics, handle)
        with Overlap(self._comm, async_with_compute_stream, previous_event, inputs) as scope:
            wait_for(previous_event_before_epilogue)
            with mode.group.sharing_errors("dispatch"):
                ep.check_tokens(tokens, scales)
                if handle is None:
                    if num_max_tokens_per_rank is None:
                        num_max_tokens_per_rank = self.num_max_tokens_per_rank
                    max_tokens = ep.check_count("num_max_tokens_per_rank", num_max_tokens_per_rank)
                    align = ep.check_count(
                        "expert_alignment", 1 if expert_alignment is None else expert_alignment
                    )
                    cpu_sync = do_cpu_sync is None or do_cpu_sync
                    request: Any = self._request(
                        len(tokens), topk_idx, num_experts, max_tokens, align, do_expand, cpu_sync
                    )
                elif not isinstance(handle, EPHandle):
                    raise UsageError(f"handle must be an EPHandle, not {type(handle).__name__}")
                elif topk_idx is not None:
                    raise UsageError("with a handle, topk_idx must be None")
                elif do_expand and not handle.do_expand:
                    raise UsageError("do_expand needs a handle from a dispatch with do_expand")
                elif handle.do_expand and not do_expand:
                    request = replace(handle._routing, grouping=None, capacity=None)
                    if handle._routing.capacity is not None:
                        request.capacity = max(handle.num_recv_tokens, request.received)
                else:
                    request = handle._routing
                if statistics is not None:
                    local = (handle or request).num_experts // self.num_ranks
                    ep.check_tensor(
                        "cumulative_local_expert_recv_stats", statistics, (local,), ep.INDICES, tokens
                    )
            plan = mode.route(tokens, scales, topk_weights, request)
            routing, weights = plan.routing, plan.weights_of_rows(keep_remote=True)
            if handle is None:
                assert topk_idx is not None
                handle = self._make_handle(
                    routing, request, max_tokens, num_sms, topk_idx.clone() if do_handle_copy else topk_idx
                )
            if statistics is not None:
                statistics.add_(handle.num_unaligned_recv_tokens_per_expert.to(statistics.device))
            rows = mode.finish_dispatch(plan, tokens, scales)
            if scales is not None and use_tma_aligned_col_major_sf:
                rows[1] = _column_major(rows[1])
            experts = None if routing.grouping else routing.experts_of_rows().to(handle.topk_idx.dtype)
            received = rows[0] if scales is None else (rows[0], rows[1])
            return (
                received,
                experts,
                weights,
                handle,
                scope.event_after(rows, experts, weights, handle),
            )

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
        if previous_event_before_epilogue is not None:
            wait_for(previous_event, previous_event_before_epilogue)
            previous_event = None
        routing = getattr(handle, "_routing", handle)
        return self._combine(x, routing, topk_weights, bias, previous_event, async_with_compute_stream, False)
