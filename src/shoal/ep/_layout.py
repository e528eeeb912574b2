"""The index arrays of one all-to-all of tokens. native/collectives/rows.h has the same type in C++.

A *token* is a row of a dispatch's input, and a *row* is a row of its output. A dispatch copies each token to its
rows on other ranks, and a combine sums those rows back into the token.
"""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from shoal import _core

Array = npt.NDArray[Any]


class DispatchLayout(NamedTuple):
    """All arrays are contiguous int64. The core reads the fields by position."""

    num_tokens: int
    send_indices: Array  # the tokens to send, ordered by destination rank and then ascending
    send_counts: Array  # [ranks]
    recv_counts: Array  # [ranks]
    num_rows: int
    # [received tokens, copies]: the rows that each token is copied to, or -1. If None, token i goes to row i.
    row_indices: Array | None = None
    crosses_hosts: bool = False

    @property
    def num_received(self) -> int:
        return int(self.recv_counts.sum())

    def copies(self) -> tuple[Array, Array]:
        """For each copy, the index of the received token and the index of the row."""
        if self.row_indices is None:
            return (np.arange(self.num_received),) * 2
        is_used = self.row_indices >= 0
        return is_used.nonzero()[0], self.row_indices[is_used]


def sends_from_mask(token_in_rank: Array) -> tuple[Array, Array]:
    """Returns `send_indices` and `send_counts` for a bool [ranks, tokens] that says which token goes where."""
    ranks, indices = np.divmod(token_in_rank.ravel().nonzero()[0], token_in_rank.shape[1] or 1)
    return indices, np.bincount(ranks, minlength=len(token_in_rank))


def sends_from_experts(experts: Array, num_local: int, ranks: int) -> tuple[Array, Array]:
    """Like `sends_from_mask`, for `experts` of int32 [T, K]. Each rank holds `num_local` experts."""
    indices, counts = np.empty(experts.size, np.int64), np.empty(ranks, np.int64)
    return indices[: _core.list_sends(experts, experts.shape[1], num_local, indices, counts)], counts


def _entries_of(routing_map: Array) -> tuple[Array, Array, Array]:
    """Returns the token and the expert of each true entry, and the number of such entries for each rank."""
    total = np.count_nonzero(routing_map)
    lists = np.empty(total, np.int64), np.empty(total, np.int64), np.empty(len(routing_map), np.int64)
    _core.list_map_entries(routing_map, routing_map.shape[2], *lists)
    return lists


def layout_from_maps(send_map: Array, recv_map: Array, num_tokens: int) -> tuple[DispatchLayout, Array]:
    """Returns the layout of a low-latency combine, where each row travels by itself, and each expert's row count.

    A *routing map* is bool [ranks, max_tokens, local experts], and says whether a token goes to an expert. In
    `send_map` the rank is the token's destination, and in `recv_map` it is the token's source.
    """
    ranks, max_tokens, num_local = send_map.shape
    (send_indices, _, send_counts), (_, experts, recv_counts) = _entries_of(send_map), _entries_of(recv_map)
    num_rows, row_indices = num_local * ranks * max_tokens, np.empty((len(experts), 1), np.int64)
    _core.assign_rows(experts, np.arange(0, num_rows, ranks * max_tokens), row_indices)
    layout = DispatchLayout(num_tokens, send_indices, send_counts, recv_counts, num_rows, row_indices)
    return layout, np.bincount(experts, minlength=num_local)
