"""Buffer, the API of DeepEP's first version. Its low-latency methods are in _low_latency.py."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shoal import ep
from shoal.compat.deep_ep._common import Bias, Tokens, int32_tensor, refuse_unsupported, tokens_and_scales
from shoal.compat.deep_ep._config import Config
from shoal.compat.deep_ep._events import Event, EventHandle, EventOverlap, event_after, wait_for
from shoal.compat.deep_ep._low_latency import LowLatencyBuffer
from shoal.errors import UsageError
from shoal.torch import never_compiled

Handle = tuple[Any, ...]


def _routing_in(handle: Any) -> Any:
    return handle[-1] if isinstance(handle, tuple | list) and handle else handle


class Buffer(LowLatencyBuffer):
    num_sms = 20

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: object = None,
        *,
        use_fabric: bool = False,
        is_intranode: bool | None = None,
    ) -> None:
        refuse_unsupported(enable_shrink=enable_shrink, comm=group is None and comm is not None)
        super().__init__(group, explicitly_destroy)
        self.rank, self.group_size = self.group.rank(), self.group.size()
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.enable_shrink = low_latency_mode, False
        self._scratch: dict[bool, Tensor] = {}

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Programs ask this to learn whether FP8 works."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: torch.Size | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> Tensor:
        """Returns scratch memory of the size that the constructor was given. Shoal itself never uses it."""
        if use_rdma_buffer not in self._scratch:
            nbytes = self.num_rdma_bytes if use_rdma_buffer else self.num_nvl_bytes
            self._scratch[use_rdma_buffer] = torch.empty(
                nbytes, dtype=torch.uint8, device=self._runtime.group.device
            )
        memory = self._scratch[use_rdma_buffer]
        tensor = memory[: len(memory) // dtype.itemsize * dtype.itemsize].view(dtype)[offset:]
        if size is not None and torch.Size(size).numel() > len(tensor):
            raise UsageError(
                f"the buffer has {len(tensor)} elements from that offset, too few for {list(size)}"
            )
        return tensor if size is None else tensor[: torch.Size(size).numel()].view(size)

    @never_compiled
    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        group = self._runtime.group
        wait_for(previous_event)
        # If these checks fail, the other ranks get the error in their next dispatch.
        with group.sharing_errors("dispatch"):
            num_experts = ep.check_num_experts(num_experts, group.size)
            experts = ep.read_experts(topk_idx, "tokens", num_experts, "topk_idx")
        mask = ep.token_in_rank_mask(experts, num_experts, group.size)
        hosts, per_expert = group.hosts, np.bincount(experts.ravel() + 1, minlength=num_experts + 1)[1:]
        per_host = int32_tensor(hosts.token_in_host(mask).sum(1), topk_idx) if hosts.has_several else None
        per_rank = int32_tensor(mask.sum(1), topk_idx)
        is_in_rank = torch.from_numpy(mask.T.copy()).to(topk_idx.device)
        return per_rank, per_host, int32_tensor(per_expert, topk_idx), is_in_rank, event_after(async_finish)

    @never_compiled
    def dispatch(
        self,
        x: Tokens,
        handle: Handle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tokens, Tensor | None, Tensor | None, list[int] | None, Handle | None, EventOverlap]:
        group, mode, (tokens, scales) = self._runtime.group, self._runtime.throughput, tokens_and_scales(x)
        wait_for(previous_event)
        with group.sharing_errors("dispatch"):
            if handle is not None and (topk_idx is not None or topk_weights is not None):
                raise UsageError("with a handle, topk_idx and topk_weights must be None")
            request = _routing_in(handle)
            if handle is None:
                ep.check_tokens(tokens, scales)
                ep.check_tensor(
                    "is_token_in_rank", is_token_in_rank, (len(tokens), group.size), (torch.bool,)
                )
                ep.check_tensor("num_tokens_per_expert", num_tokens_per_expert, ("experts",), ep.INDICES)
                assert is_token_in_rank is not None
                assert num_tokens_per_expert is not None
                align = ep.check_count("expert_alignment", expert_alignment)
                if topk_idx is None and topk_weights is not None:
                    raise UsageError("topk_weights needs topk_idx")
                chosen = topk_idx
                if chosen is None:
                    chosen = torch.empty((len(tokens), 0), dtype=torch.int64, device="cpu")
                mask = is_token_in_rank.numpy(force=True).T
                capacity = ep.check_count("num_worst_tokens", num_worst_tokens, minimum=0) or None
                request = ep.RoutingRequest(
                    chosen, len(num_tokens_per_expert), token_in_rank=mask, capacity=capacity
                )
                per_expert_sent = num_tokens_per_expert.numpy(force=True)
        plan = mode.route(tokens, scales, topk_weights, request)
        routing, weights = plan.routing, ep.weights_of_rows(plan, tokens)
        rows = mode.dispatch(routing, tokens, scales)
        received = rows[0] if scales is None else (rows[0], rows[1])
        if handle is not None:
            return received, None, None, None, None, event_after(async_finish)

        experts = None if topk_idx is None else ep.experts_of_rows(routing, tokens).to(topk_idx.dtype)
        # This rank sends to each rank r its token counts for all ranks, and then its counts for the experts of r.
        per_rank_sent = np.tile(request.token_in_rank.sum(1), (group.size, 1))
        counts = group.all_to_all(np.hstack([per_rank_sent, per_expert_sent.reshape(group.size, -1)]))
        per_expert = (
            [] if num_worst_tokens else (-(-counts[:, group.size :].sum(0) // align) * align).tolist()
        )
        rank_prefix_matrix = int32_tensor(counts[:, : group.size].cumsum(0), tokens)
        # DeepEP's internode handle has this rank's column as its fourth item from the end.
        column = rank_prefix_matrix[:, group.rank] if group.hosts.has_several else None
        positions = int32_tensor(routing.positions, tokens)
        handle = rank_prefix_matrix, None, column, positions, is_token_in_rank, routing
        return received, experts, weights, per_expert, handle, event_after(async_finish)

    @never_compiled
    def combine(
        self,
        x: Tensor,
        handle: Handle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        config: Config | None = None,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        wait_for(previous_event)
        combined, weights = self._combine(x, _routing_in(handle), topk_weights, bias, keep_remote=True)
        return combined, weights, event_after(async_finish)

    internode_dispatch, internode_combine = dispatch, combine
