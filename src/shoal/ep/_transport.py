"""The interface for moving rows, which _native_transport.py and _torch_transport.py implement.

All tensors are contiguous matrices, and the ranks have already agreed on their widths and dtypes.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from shoal.ep._indexer import Indexer
from shoal.ep._layout import DispatchLayout

Wait = Callable[[], object]  # It blocks until the call that returned it has completed.
Pairs = Sequence[tuple[Tensor, Tensor]]  # Each is an input of tokens and its output of rows.


class CombineArgs(NamedTuple):
    """Each of the `tokens` is set to the sum of its biases and its weighted `rows`."""

    rows: Tensor
    tokens: Tensor
    row_weights: Tensor | None = None  # float32, for each row
    send_weights: Tensor | None = None  # float32, for each of the layout's `send_indices`
    biases: Sequence[Tensor] = ()

    def has_partial_sums(self, layout: DispatchLayout) -> bool:
        """Whether a rank weights or sums its rows before it sends them back."""
        return self.row_weights is not None or (
            layout.row_indices is not None and layout.row_indices.shape[1] > 1
        )

    def sends_float32(self, layout: DispatchLayout) -> bool:
        """Partial sums of half types can travel as float32, so that a result is rounded only once."""
        return (
            self.has_partial_sums(layout) and self.rows.element_size() < 4 and not layout.rounds_partial_sums
        )


class Transport(Protocol):
    @property
    def indexer(self) -> Indexer: ...

    def all_to_all(self, operation: str, sent: bytearray, received: bytearray, is_async: bool) -> Wait:
        """Sends each rank an equal part of the bytes. `operation` is the call's name in errors and traces."""

    def dispatch(self, layout: DispatchLayout, pairs: Pairs) -> None: ...

    def dispatch_by_map(self, experts: Tensor, pairs: Pairs, send_map: Tensor, recv_map: Tensor) -> Wait:
        """The routing maps of _indexer.py travel with the tokens, and fill `recv_map`."""

    def combine(self, layout: DispatchLayout, args: CombineArgs, is_async: bool) -> Wait: ...
