"""The record of where one batch's tokens went, which DeepEP calls a handle."""

from dataclasses import dataclass

import numpy as np

from shoal import _core
from shoal.ep._layout import Array, DispatchLayout


@dataclass(eq=False, repr=False)
class Routing:
    """A dispatch's record of its tokens. Pass it to `combine`, or to a `dispatch` of equally many tokens."""

    _group: object
    _name: str  # the same on all ranks
    _tokens: int

    def __repr__(self) -> str:
        return f"<Routing of {self._tokens} tokens>"


@dataclass(frozen=True)
class Grouping:
    """The permutation that gives each pair of token and expert a row, with each expert's rows together."""

    row_indices: Array  # [received, K]: the row of each pair, or -1
    ends: Array  # where each expert's rows end, including the padding
    experts: Array  # the expert of each row, or -1
    padding: Array  # the indices of the padding rows

    @classmethod
    def of(cls, experts: Array, counts: Array, align: int) -> "Grouping":
        padded = counts if align == 1 else -(-counts // align) * align
        ends, row_indices = padded.cumsum(), np.empty_like(experts)
        _core.assign_rows(experts, ends - padded, row_indices)
        by_row = np.full(ends[-1] + 1, -1)  # The index -1 writes to the extra element.
        by_row[row_indices] = experts
        return cls(row_indices, ends, by_row[:-1], (by_row[:-1] < 0).nonzero()[0])


@dataclass(eq=False, repr=False)
class ThroughputRouting(Routing):
    """Received tokens are ordered by source rank, and then by their position on that rank."""

    layouts: list[DispatchLayout]  # one for each stage, before any grouping
    source_counts: Array  # the tokens received from each rank
    positions: Array  # the index of each received token on its source rank
    experts: Array  # [received, K]: local experts, or -1
    counts: Array  # the tokens that each local expert gets
    grouping: Grouping | None = None
    capacity: int | None = None  # the fixed number of output rows, if the caller asked for one

    @property
    def received(self) -> int:
        return len(self.positions)

    @property
    def used_rows(self) -> int:
        return len(self.grouping.experts) if self.grouping else self.received

    @property
    def rows(self) -> int:
        return self.used_rows if self.capacity is None else self.capacity

    @property
    def row_layouts(self) -> list[DispatchLayout]:
        """`layouts`, with the last stage changed to write to the final rows."""
        if self.grouping is None and self.capacity is None:
            return self.layouts
        *earlier, last = self.layouts
        indices = last.row_indices
        if self.grouping:
            indices = (
                self.grouping.row_indices if indices is None else self.grouping.row_indices[indices[:, 0]]
            )
        return [*earlier, last._replace(row_indices=indices, num_rows=self.rows)]
