"""The record of where one batch's tokens went, which DeepEP calls a handle. Its tensors are on their device."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from shoal.ep._layout import Array


@dataclass(eq=False, repr=False)
class Routing:
    """A dispatch's record of its tokens. Pass it to `combine`, or to a `dispatch` of equally many tokens."""

    _group: object
    _name: str  # the same on all ranks
    _tokens: int

    def __repr__(self) -> str:
        return f"<Routing of {self._tokens} tokens>"


def scatter_to_rows(values: Tensor, row_indices: Tensor, rows: int, filler: int) -> Tensor:
    # The index -1 writes to the extra element.
    return values.new_full((rows + 1,), filler).index_put_((row_indices,), values)[:-1]


@dataclass(frozen=True)
class Grouping:
    """The permutation that gives each pair of token and expert a row, with each expert's rows together."""

    row_indices: Tensor  # [received, K]: the row of each pair, or -1
    ends: Tensor  # where each expert's rows end, including the padding
    rows: int
    align: int


@dataclass(eq=False, repr=False)
class ThroughputRouting(Routing):
    """Received tokens are ordered by source rank, and then by their position on that rank.

    If the host has not learned their number, the tensors are as long as the worst case, and end with -1.
    """

    source_ends: Array | Tensor  # where the tokens of each rank end
    positions: Tensor  # the index of each received token on its source rank
    experts: Tensor  # [received, K]: local experts, or -1
    counts: Tensor  # the tokens that each local expert gets
    grouping: Grouping | None
    capacity: int | None  # the fixed number of output rows, if the caller asked for one

    @property
    def received(self) -> int:
        return self.positions.shape[0]

    @property
    def used_rows(self) -> int:
        return self.grouping.rows if self.grouping else self.received

    @property
    def rows(self) -> int:
        return self.used_rows if self.capacity is None else self.capacity

    def _scatter(self, values: Tensor, row_indices: Tensor, rows: int, filler: int) -> Tensor:
        return scatter_to_rows(values, row_indices, rows, filler)

    def by_row(self, values: Tensor, filler: int) -> Tensor:
        """Gives each output row its part of `values` [received, K]."""
        if self.grouping:
            return self._scatter(values, self.grouping.row_indices, self.rows, filler)
        spare = self.rows - self.received
        return pad(values, (0, 0, 0, spare), value=filler) if spare else values

    def experts_of_rows(self) -> Tensor:
        """The caller may change the result."""
        experts = self.by_row(self.experts, -1)
        return experts.clone() if experts is self.experts else experts

    def sources(self) -> Tensor:
        """The rank of each received token."""
        numbers = torch.arange(self.received, device=self.positions.device)
        return torch.searchsorted(
            torch.as_tensor(self.source_ends, device=numbers.device), numbers, right=True
        )
