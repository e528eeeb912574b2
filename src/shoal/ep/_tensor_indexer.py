"""The indexer for any device. The routing stays there, and only what a process group needs to know is read back."""

import torch
from torch import Tensor

from shoal.ep._indexer import Unpacked
from shoal.ep._layout import Array, DispatchLayout, sends_from_mask, token_in_rank_mask
from shoal.ep._routing import Grouping, scatter_to_rows


def count_entries(experts: Tensor, num_experts: int) -> Tensor:
    """Like bincount without the entries of -1, but it does not make the host wait."""
    shifted = experts.flatten().long() + 1
    return shifted.new_zeros(num_experts + 1).scatter_add_(0, shifted, torch.ones_like(shifted))[1:]


def _assign_rows(experts: Tensor, starts: Tensor) -> Tensor:
    """Numbers each expert's entries in order from its start. An entry of -1 stays so."""
    ordered, order = experts.flatten().sort(stable=True)
    within = torch.arange(len(order), device=order.device) - torch.searchsorted(ordered, ordered)
    rows = (starts[ordered] + within).masked_fill_(ordered < 0, -1)
    return torch.empty_like(order).scatter_(0, order, rows).view(experts.shape)


def rows_of_map(recv_map: Tensor) -> tuple[Tensor, Tensor]:
    """For each true entry: its token's index among `max_tokens` from every rank, and its row in a dispatch."""
    sources, experts = recv_map.flatten(0, 1).nonzero().T.contiguous()
    starts = torch.arange(0, recv_map.numel(), recv_map[..., 0].numel(), device=experts.device)
    return sources, _assign_rows(experts, starts)


def _map_indices(experts: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Each entry's position in the flattened map. An entry of -1 gets the position after the last."""
    ranks, max_tokens, local = shape
    tokens = torch.arange(len(experts), device=experts.device)[:, None]
    indices = (experts // local * max_tokens + tokens) * local + experts % local
    return indices.masked_fill_(experts < 0, ranks * max_tokens * local).flatten()


class TensorIndexer:
    scatter = staticmethod(scatter_to_rows)

    def narrow(self, experts: Tensor, num_experts: int) -> Tensor | None:
        lowest, highest = torch.stack(experts.aminmax()).tolist() if experts.numel() else (0, 0)
        return experts.to(torch.int32, copy=True) if lowest >= -1 and highest < num_experts else None

    def sends(self, experts: Tensor, local: int, ranks: int) -> tuple[Tensor, Array]:
        return sends_from_mask(token_in_rank_mask(experts, local, ranks))

    def pack(self, experts: Tensor, weights: Tensor | None) -> Tensor:
        positions = torch.arange(len(experts), dtype=torch.int32, device=experts.device)[:, None]
        return torch.cat([positions, experts, *(() if weights is None else [weights.view(torch.int32)])], 1)

    def unpack(self, metadata: Tensor, top_k: int, first: int, local: int) -> Unpacked:
        experts, weights = (
            metadata[:, 1 : 1 + top_k].long() - first,
            metadata.view(torch.float32)[:, 1 + top_k :],
        )
        experts.masked_fill_((experts < 0) | (experts >= local), -1)
        counts = count_entries(experts, local)
        return Unpacked(metadata[:, 0], experts, counts, weights, None)

    def group(self, experts: Tensor, counts: Tensor, align: int) -> Grouping:
        ends = (padded := -(-counts // align) * align).cumsum(0)
        return Grouping(_assign_rows(experts, ends - padded), ends, int(ends[-1]), align)

    def maps(self, experts: Tensor, shape: tuple[int, int, int]) -> tuple[Tensor, Tensor]:
        recv_map = experts.new_empty(shape, dtype=torch.bool)
        marks = recv_map.new_zeros(recv_map.numel() + 1).index_fill_(0, _map_indices(experts, shape), True)
        return marks[:-1].view(shape), recv_map

    def layout_of_maps(
        self, send_map: Tensor, recv_map: Tensor, tokens: int
    ) -> tuple[DispatchLayout, Tensor]:
        counts = torch.stack([send_map.sum((1, 2)), recv_map.sum((1, 2))]).numpy(force=True)
        indices, rows = send_map.nonzero()[:, 1].contiguous(), rows_of_map(recv_map)[1][:, None]
        return DispatchLayout(tokens, indices, counts[0], counts[1], recv_map.numel(), rows), recv_map.sum(
            (0, 1)
        )

    def send_weights(self, send_map: Tensor, experts: Tensor, weights: Tensor) -> Tensor | None:
        indices = _map_indices(experts, send_map.shape)
        entries = torch.cat([send_map.flatten(), send_map.new_ones(1)]).nonzero()[:, 0]
        order = torch.searchsorted(entries, indices)
        sums = weights.new_zeros(len(entries)).index_add_(0, order, weights.flatten())
        return sums[:-1] if entries[order].equal(indices) else None
