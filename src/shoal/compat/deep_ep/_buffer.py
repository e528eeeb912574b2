"""DeepEP's Buffer, of its first version."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shoal.compat.deep_ep._arguments import Bias, Tokens, biases_in, refuse, with_scales
from shoal.compat.deep_ep._config import Config
from shoal.compat.deep_ep._events import (
    Event,
    EventHandle,
    EventOverlap,
    current_stream,
    event_after,
    wait_for,
)
from shoal.compat.deep_ep._low_latency import LowLatencyCalls
from shoal.ep import (
    INDICES,
    Choices,
    check_count,
    check_num_experts,
    check_tensor,
    check_tokens,
    experts_of_rows,
    ranks_wanting,
    read_experts,
    weights_of_rows,
)
from shoal.errors import UsageError
from shoal.torch import never_compiled

Handle = tuple[Any, ...]


def _routing_in(handle: Any) -> Any:
    return handle[-1] if isinstance(handle, tuple | list) and handle else handle


def _int32(numbers: Any, like: Tensor) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int32, device=like.device)


class Buffer(LowLatencyCalls):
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
        refuse(enable_shrink=enable_shrink, comm=group is None and comm is not None)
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

    def get_comm_stream(self) -> Any:
        return current_stream()

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: torch.Size | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> Tensor:
        """Memory of the size that the constructor was given, which Shoal itself never touches."""
        if use_rdma_buffer not in self._scratch:
            nbytes = self.num_rdma_bytes if use_rdma_buffer else self.num_nvl_bytes
            self._scratch[use_rdma_buffer] = torch.empty(
                nbytes, dtype=torch.uint8, device=self._modes.wire.device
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
        wire = self._modes.wire
        wait_for(previous_event)
        # The other ranks learn of an error here in the dispatch that follows.
        with wire.checking("dispatch"):
            num_experts = check_num_experts(num_experts, wire.size)
            experts = read_experts(topk_idx, "tokens", num_experts, "topk_idx")
        wanted = ranks_wanting(experts, num_experts, wire.size)
        return (
            _int32(wanted.sum(1), topk_idx),
            _int32(wire.hosts.any_on_each(wanted).sum(1), topk_idx) if wire.hosts.are_several else None,
            _int32(np.bincount(experts.ravel() + 1, minlength=num_experts + 1)[1:], topk_idx),
            torch.from_numpy(wanted.T.copy()).to(topk_idx.device),
            event_after(async_finish),
        )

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
        wire, mode, (tokens, scales) = self._modes.wire, self._modes.throughput, with_scales(x)
        wait_for(previous_event)
        with wire.checking("dispatch"):
            if handle is not None and (topk_idx is not None or topk_weights is not None):
                raise UsageError("with a handle, topk_idx and topk_weights must be None")
            how = _routing_in(handle)
            if handle is None:
                check_tokens(tokens, scales)
                check_tensor("is_token_in_rank", is_token_in_rank, (len(tokens), wire.size), (torch.bool,))
                check_tensor("num_tokens_per_expert", num_tokens_per_expert, ("experts",), INDICES)
                assert is_token_in_rank is not None
                assert num_tokens_per_expert is not None
                align = check_count("expert_alignment", expert_alignment)
                if topk_idx is None and topk_weights is not None:
                    raise UsageError("topk_weights needs topk_idx")
                how = Choices(
                    torch.empty((len(tokens), 0), dtype=torch.int64, device="cpu")
                    if topk_idx is None
                    else topk_idx,
                    len(num_tokens_per_expert),
                    wanted=is_token_in_rank.numpy(force=True).T,
                    capacity=check_count("num_worst_tokens", num_worst_tokens, least=0) or None,
                )
                loads = num_tokens_per_expert.numpy(force=True)
        planned = mode.route(tokens, scales, topk_weights, how)
        routing, weights = planned.routing, weights_of_rows(planned, tokens)
        rows = mode.spread(routing, tokens) if scales is None else mode.spread(routing, tokens, scales)
        received = rows[0] if scales is None else (rows[0], rows[1])
        if handle is not None:
            return received, None, None, None, None, event_after(async_finish)

        experts = None if topk_idx is None else experts_of_rows(routing, tokens).to(topk_idx.dtype)
        counts = wire.swap(
            np.hstack([np.tile(how.wanted.sum(1), (wire.size, 1)), loads.reshape(wire.size, -1)])
        )
        per_expert = [] if num_worst_tokens else (-(-counts[:, wire.size :].sum(0) // align) * align).tolist()
        totals, positions = (
            _int32(counts[:, : wire.size].cumsum(0), tokens),
            _int32(routing.positions, tokens),
        )
        # Between nodes DeepEP has this rank's column fourth from the end.
        column = totals[:, wire.rank] if wire.hosts.are_several else None
        handle = totals, None, column, positions, is_token_in_rank, routing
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
        mode, biases = self._modes.throughput, biases_in(bias)
        wait_for(previous_event)
        routing, _ = mode.agree_to_combine(x, _routing_in(handle), None, biases, topk_weights)
        combined = mode.fold(routing, x, None, biases)
        weights = (
            None if topk_weights is None else mode.fold_weights(routing, topk_weights, keep_foreign=True)
        )
        return combined, weights, event_after(async_finish)

    internode_dispatch, internode_combine = dispatch, combine
