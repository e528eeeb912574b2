"""Where one batch's tokens go."""

from dataclasses import dataclass

import numpy as np

from shoal import _core
from shoal.ep._hop import Array, Hop


@dataclass(eq=False, repr=False)
class Routing:
    """A dispatch's record of its tokens. Hand it to `combine`, or to another `dispatch` of as many tokens."""

    _group: object
    _name: str  # the same on all ranks
    _tokens: int

    def __repr__(self) -> str:
        return f"<Routing of {self._tokens} tokens>"


@dataclass(frozen=True)
class Grouping:
    """A row for each token and expert, with each expert's rows side by side."""

    places: Array  # [received, K]
    ends: Array  # of each expert's rows, with the padding
    experts: Array  # of each row, or -1
    padding: Array

    @classmethod
    def of(cls, experts: Array, counts: Array, align: int) -> "Grouping":
        padded = counts if align == 1 else -(-counts // align) * align
        ends, places = padded.cumsum(), np.empty_like(experts)
        _core.place_by_expert(experts, ends - padded, places)
        of_rows = np.full(ends[-1] + 1, -1)  # The last takes those of other ranks.
        of_rows[places] = experts
        return cls(places, ends, of_rows[:-1], (of_rows[:-1] < 0).nonzero()[0])


@dataclass(eq=False, repr=False)
class ThroughputRouting(Routing):
    """Its `received` tokens are in the order of their ranks, and then of their positions there."""

    hops: list[Hop]  # from the tokens to the received ones
    source_counts: Array
    positions: Array
    experts: Array  # [received, K]: local ones, or -1
    counts: Array  # of tokens, for each local expert
    grouping: Grouping | None = None
    capacity: int | None = None  # rows in all, if there are spare ones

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
    def row_hops(self) -> list[Hop]:
        """From the tokens to the rows."""
        if self.grouping is None and self.capacity is None:
            return self.hops
        *earlier, last = self.hops
        places = last.places
        if self.grouping:
            places = self.grouping.places if places is None else self.grouping.places[places[:, 0]]
        return [*earlier, last._replace(places=places, rows=self.rows)]
