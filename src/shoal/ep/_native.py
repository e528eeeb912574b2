"""Moves host tensors in Shoal's core, straight between the tensors and the links."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shoal.ep._hop import Array, Hop
from shoal.ep._mover import Finish, Sum
from shoal.torch._group import ShoalProcessGroup
from shoal.torch._staging import DTYPES
from shoal.torch._work import RowOptions

_NO_WISHES = (0, 0, 0, 0)


def _arrays(hop: Hop) -> tuple[Array, Array, Array, Array | None]:
    return hop.sent, hop.sent_counts, hop.arrival_counts, hop.places


def _column(tokens: Tensor, rows: Tensor) -> tuple[int, int, int]:
    return tokens.data_ptr(), rows.data_ptr(), tokens.shape[1] * tokens.element_size()


def _raw(numbers: Array) -> tuple[int, int, int, Array]:
    return numbers.ctypes.data, numbers.size, DTYPES[torch.int64], numbers


class NativeMover:
    def __init__(self, group: ShoalProcessGroup) -> None:
        self._group, self._core, self._ones = group, group._native, [1] * group.size()

    def _run(
        self,
        operation: str,
        width: int,
        sent: list[int],
        received: list[int],
        is_async: bool,
        start: Callable[[], Any],
    ) -> Finish:
        return self._group._move_rows(operation, width, sent, received, RowOptions(is_async, start)).wait

    def swap(self, operation: str, sent: Array, received: Array, is_async: bool) -> Finish:
        def start() -> Any:
            return self._core._announce(operation, _raw(received), _raw(sent), is_async)

        return self._run(operation, sent.strides[0], self._ones, self._ones, is_async, start)

    def _spread(
        self, hop: Hop, columns: Sequence[tuple[Tensor, Tensor]], wishes: tuple[Array, Array] | None
    ) -> Finish:
        raw, lists = [_column(*column) for column in columns], _NO_WISHES
        counts = hop.sent_counts.tolist(), hop.arrival_counts.tolist()
        if wishes:
            sent, received = wishes
            lists = sent.ctypes.data, received.ctypes.data, sent.size, sent.shape[2]
            counts = ([sent.shape[1]] * len(sent),) * 2  # Only this bound is known on both sides.

        def start() -> Any:
            return self._core._dispatch(_arrays(hop), raw, lists, (hop, columns, wishes), bool(wishes))

        return self._run("dispatch", sum(column[2] for column in raw), *counts, bool(wishes), start)

    def spread(self, hop: Hop, columns: Sequence[tuple[Tensor, Tensor]]) -> None:
        self._spread(hop, columns, None)

    def spread_by_wishes(
        self, hop: Hop, columns: Sequence[tuple[Tensor, Tensor]], sent: Array, received: Array
    ) -> Finish:
        return self._spread(hop, columns, (sent, received))

    def fold(self, hop: Hop, job: Sum, is_async: bool) -> Finish:
        column, is_wide = _column(job.tokens, job.rows), job.travels_wide(hop)

        def start() -> Any:
            return self._core._combine(
                _arrays(hop),
                column,
                DTYPES[job.rows.dtype],
                hop.tokens,
                0 if job.row_weights is None else job.row_weights.data_ptr(),
                0 if job.sent_weights is None else job.sent_weights.ctypes.data,
                [bias.data_ptr() for bias in job.biases],
                is_wide,
                (hop, job),
                is_async,
            )

        counts = hop.arrival_counts.tolist(), hop.sent_counts.tolist()
        return self._run("combine", column[2] * (1 + is_wide), *counts, is_async, start)
