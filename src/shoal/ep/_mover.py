"""What moves rows along a hop. Its tensors are contiguous matrices that all ranks have agreed on."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from shoal.ep._hop import Array, Hop

Finish = Callable[[], object]


class Sum(NamedTuple):
    """Each token gets its biases, and the rows that came of it, times their weights."""

    rows: Tensor
    tokens: Tensor
    row_weights: Tensor | None = None  # float32
    sent_weights: Array | None = None  # float32, for each entry of the hop's `sent`
    biases: Sequence[Tensor] = ()

    def is_summed_twice(self, hop: Hop) -> bool:
        return self.row_weights is not None or (hop.places is not None and hop.places.shape[1] > 1)

    def travels_wide(self, hop: Hop) -> bool:
        """Within a host partial sums stay float32, so that a result is rounded once."""
        return self.is_summed_twice(hop) and self.rows.element_size() < 4 and not hop.crosses_hosts


class Mover(Protocol):
    """A call has ended once its Finish has returned. `columns` are pairs of tokens and rows."""

    def swap(self, operation: str, sent: Array, received: Array, is_async: bool) -> Finish:
        """An all_to_all of int64 [ranks, any]."""

    def carry(self, hop: Hop, table: Array) -> Array:
        """`spread` for a small table on the host."""

    def spread(self, hop: Hop, columns: Sequence[tuple[Tensor, Tensor]]) -> None: ...

    def spread_by_wishes(
        self, hop: Hop, columns: Sequence[tuple[Tensor, Tensor]], sent: Array, received: Array
    ) -> Finish:
        """Only the sending half of `hop` is known. The wishes are bool [ranks, max_tokens, local experts]."""

    def fold(self, hop: Hop, job: Sum, is_async: bool) -> Finish: ...
