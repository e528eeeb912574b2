"""The index tensors of one all-to-all of tokens. native/collectives/rows.h has the same type in C++.

A *token* is a row of a dispatch's input, and a *row* is a row of its output. A dispatch copies each token to its
rows on other ranks, and a combine sums those rows back into the token.
"""

from typing import Any, NamedTuple

import numpy.typing as npt
import torch
from torch import Tensor

Array = npt.NDArray[Any]


class DispatchLayout(NamedTuple):
    """All are contiguous int64. Indices are on the tokens' device. The core reads the fields by position."""

    num_tokens: int
    send_indices: Tensor  # the tokens to send, ordered by destination rank and then ascending
    send_counts: Array  # [ranks]
    recv_counts: Array  # [ranks]
    num_rows: int
    # [received tokens, copies]: the rows that each token is copied to, or -1. If None, token i goes to row i.
    row_indices: Tensor | None = None
    rounds_partial_sums: bool = False  # whether they travel in the rows' dtype, and not in float32

    @property
    def num_received(self) -> int:
        return int(self.recv_counts.sum())

    def copies(self) -> tuple[Tensor, Tensor]:
        """For each copy, the index of the received token and the index of the row."""
        if self.row_indices is None:
            return (torch.arange(self.num_received, device=self.send_indices.device),) * 2
        received, slots = (self.row_indices >= 0).nonzero(as_tuple=True)
        return received, self.row_indices[received, slots]


def token_in_rank_mask(experts: Tensor, local: int, ranks: int) -> Tensor:
    """Returns bool [ranks, tokens], the transpose of DeepEP's `is_token_in_rank`."""
    mask = experts.new_zeros((1 + ranks, len(experts)), dtype=torch.bool)  # An expert of -1 lands in row 0.
    return mask.scatter_(0, experts.T.long() // local + 1, True)[1:]


def sends_from_mask(token_in_rank: Tensor) -> tuple[Tensor, Array]:
    """Returns `send_indices` and `send_counts` for a bool [ranks, tokens] that says which token goes where."""
    return token_in_rank.nonzero()[:, 1].contiguous(), token_in_rank.sum(1).numpy(force=True)
