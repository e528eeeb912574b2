"""The steps that turn experts into index tensors. _native_indexer.py and _tensor_indexer.py implement them.

A token's *metadata* is a row of int32: its position, its experts and the bits of any weights. A *routing map* is
bool [ranks, max_tokens, local experts], and says whether a token goes to an expert. In a `send_map` the rank is the
token's destination, and in a `recv_map` it is the token's source. All arguments are contiguous.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from shoal.ep._layout import Array, DispatchLayout
from shoal.ep._routing import Grouping


class Unpacked(NamedTuple):
    positions: Tensor
    experts: Tensor  # int64 [received, K]: this rank's own numbers for its experts, and -1 for others
    counts: Tensor  # int64 [L]
    weights: Tensor  # float32, with no columns if there are none
    own_weights: Tensor | None  # with 0 for the experts of other ranks, if that came at no cost


class Indexer(Protocol):
    def narrow(self, experts: Tensor, num_experts: int) -> Tensor | None:
        """An int32 copy, or None if an entry is neither an expert nor -1."""

    def sends(self, experts: Tensor, local: int, ranks: int) -> tuple[Tensor, Array]:
        """A layout's `send_indices` and `send_counts`. Each rank holds `local` experts."""

    def pack(self, experts: Tensor, weights: Tensor | None) -> Tensor: ...

    def unpack(self, metadata: Tensor, top_k: int, first: int, local: int) -> Unpacked: ...

    def group(self, experts: Tensor, counts: Tensor, align: int) -> Grouping: ...

    def scatter(self, values: Tensor, row_indices: Tensor, rows: int, filler: int) -> Tensor:
        """Puts each value into its row, unless that is -1."""

    def maps(self, experts: Tensor, shape: tuple[int, int, int]) -> tuple[Tensor, Tensor]:
        """The `send_map`, and room for the `recv_map`."""

    def layout_of_maps(
        self, send_map: Tensor, recv_map: Tensor, tokens: int
    ) -> tuple[DispatchLayout, Tensor]:
        """The layout of a low-latency combine, where each row travels by itself, and each expert's row count."""

    def send_weights(self, send_map: Tensor, experts: Tensor, weights: Tensor) -> Tensor | None:
        """The sum of the float32 weights of each true entry, or None if `experts` names a false one."""
