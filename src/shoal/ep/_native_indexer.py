"""The indexer for host tensors.

Moving the rows empties the caches, after which one of torch's operations costs more than a whole loop. So this uses
only the core's loops and NumPy.
"""

import numpy as np
import torch
from torch import Tensor, from_numpy

from shoal import _core
from shoal.ep._indexer import Unpacked
from shoal.ep._layout import Array, DispatchLayout
from shoal.ep._routing import Grouping


def _entries_of(routing_map: Array) -> tuple[Array, Array, Array]:
    """Returns the token and the expert of each true entry, and the number of such entries for each rank."""
    total = np.count_nonzero(routing_map)
    lists = np.empty(total, np.int64), np.empty(total, np.int64), np.empty(len(routing_map), np.int64)
    _core.list_map_entries(routing_map, routing_map.shape[2], *lists)
    return lists


class NativeIndexer:
    def narrow(self, experts: Tensor, num_experts: int) -> Tensor | None:
        narrow, wide = (
            np.empty(experts.shape, np.int32),
            experts if experts.dtype is torch.int64 else experts.long(),
        )
        return from_numpy(narrow) if _core.narrow_experts(wide, num_experts, narrow) == narrow.size else None

    def sends(self, experts: Tensor, local: int, ranks: int) -> tuple[Tensor, Array]:
        tokens, top_k = experts.shape
        indices, counts = np.empty(tokens * top_k, np.int64), np.empty(ranks, np.int64)
        return from_numpy(indices[: _core.list_sends(experts, top_k, local, indices, counts)]), counts

    def pack(self, experts: Tensor, weights: Tensor | None) -> Tensor:
        tokens, top_k = experts.shape
        metadata = np.empty((tokens, width := 1 + top_k * (1 if weights is None else 2)), np.int32)
        _core.pack_metadata(experts, b"" if weights is None else weights, width, top_k, metadata)
        return from_numpy(metadata)

    def unpack(self, metadata: Tensor, top_k: int, first: int, local: int) -> Unpacked:
        table = metadata.numpy()
        received, width = table.shape
        experts, counts = np.empty((received, top_k), np.int64), np.empty(local, np.int64)
        weights, own = (
            table[:, 1 + top_k :].view(np.float32),
            np.empty((received, width - 1 - top_k), np.float32),
        )
        _core.localize_experts(table, width, top_k, first, experts, counts, own)
        return Unpacked(*map(from_numpy, (table[:, 0], experts, counts, weights, own)))

    def group(self, experts: Tensor, counts: Tensor, align: int) -> Grouping:
        padded = counts.numpy() if align == 1 else -(-counts.numpy() // align) * align
        ends, row_indices = padded.cumsum(), np.empty(experts.shape, np.int64)
        _core.assign_rows(experts, ends - padded, row_indices)
        return Grouping(from_numpy(row_indices), from_numpy(ends), int(ends[-1]), align)

    def scatter(self, values: Tensor, row_indices: Tensor, rows: int, filler: int) -> Tensor:
        result = np.full(rows + 1, filler, (numbers := values.numpy()).dtype)
        result[row_indices.numpy()] = numbers  # The index -1 writes to the extra element.
        return from_numpy(result[:-1])

    def maps(self, experts: Tensor, shape: tuple[int, int, int]) -> tuple[Tensor, Tensor]:
        send_map, recv_map = np.zeros((2, *shape), bool)
        _core.mark_map_entries(experts, experts.shape[1], *shape[1:], send_map)
        return from_numpy(send_map), from_numpy(recv_map)

    def layout_of_maps(
        self, send_map: Tensor, recv_map: Tensor, tokens: int
    ) -> tuple[DispatchLayout, Tensor]:
        (indices, _, send_counts), (_, experts, recv_counts) = (
            _entries_of(each.numpy()) for each in (send_map, recv_map)
        )
        ranks, max_tokens, local = send_map.shape
        rows, row_indices = local * ranks * max_tokens, np.empty((len(experts), 1), np.int64)
        _core.assign_rows(experts, np.arange(0, rows, ranks * max_tokens), row_indices)
        layout = DispatchLayout(
            tokens, from_numpy(indices), send_counts, recv_counts, rows, from_numpy(row_indices)
        )
        return layout, from_numpy(np.bincount(experts, minlength=local))

    def send_weights(self, send_map: Tensor, experts: Tensor, weights: Tensor) -> Tensor | None:
        entries = send_map.numpy().ravel().nonzero()[0]
        sums = np.zeros(len(entries), np.float32)
        _, max_tokens, local = send_map.shape
        is_valid = _core.sum_entry_weights(
            experts, weights, experts.shape[1], max_tokens, local, entries, sums
        )
        return from_numpy(sums) if is_valid else None
