"""Moves host tensors in Shoal's core, straight between the tensors and the links."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from shoal._core import address_of
from shoal.ep._hop import Array, Hop
from shoal.ep._mover import Finish, Sum
from shoal.torch import DTYPES, ShoalBackend, fast_path_observer


def _column(tokens: Tensor, rows: Tensor) -> tuple[int, int, int]:
    return tokens.data_ptr(), rows.data_ptr(), tokens.shape[1] * tokens.element_size()


def _finished() -> None:
    pass


class NativeMover:
    def __init__(self, backend: ShoalBackend) -> None:
        self._backend, self._core, self._ones = backend, backend._native, [1] * backend.size()

    def _run(self, operation: str, width: int, sent: list[int], received: list[int], *call: Any) -> Finish:
        """`call` is a method of the core with its arguments, the last of which says whether it is asynchronous."""
        backend = self._backend
        if observer := fast_path_observer():
            rows = "rows", operation, width, sent, received
            work = observer(backend, call[-1], rows, backend._move_rows, (operation, *call))
        else:
            work = backend._move_rows(operation, *call)
        return _finished if work is None else work.wait

    def swap(self, operation: str, sent: Array, received: Array, is_async: bool) -> Finish:
        call = self._core._announce, operation, received, sent, is_async
        return self._run(operation, sent.strides[0], self._ones, self._ones, *call)

    def _spread(self, hop: Hop, columns: list[tuple[int, int, int]]) -> None:
        width, counts = (
            sum([column[2] for column in columns]),
            (hop.sent_counts.tolist(), hop.arrival_counts.tolist()),
        )
        self._run("dispatch", width, *counts, self._core._dispatch, hop, columns, None, None, False)

    def carry(self, hop: Hop, table: Array) -> Array:
        rows = np.empty((hop.rows, table.shape[1]), table.dtype)
        self._spread(hop, [(address_of(table), address_of(rows), table.shape[1] * table.itemsize)])
        return rows

    def spread(self, hop: Hop, columns: Sequence[tuple[Tensor, Tensor]]) -> None:
        self._spread(hop, [_column(*column) for column in columns])

    def spread_by_wishes(
        self, hop: Hop, columns: Sequence[tuple[Tensor, Tensor]], sent: Array, received: Array
    ) -> Finish:
        raw = [_column(*column) for column in columns]
        wishes = address_of(sent), address_of(received), sent.size, sent.shape[2]
        bound = [sent.shape[1]] * len(sent)  # Nothing closer is known on both sides.
        call = self._core._dispatch, hop, raw, wishes, (hop, columns, sent, received), True
        return self._run("dispatch", sum(column[2] for column in raw), bound, bound, *call)

    def fold(self, hop: Hop, job: Sum, is_async: bool) -> Finish:
        column, is_wide = _column(job.tokens, job.rows), job.travels_wide(hop)
        return self._run(
            "combine",
            column[2] * (1 + is_wide),
            hop.arrival_counts.tolist(),
            hop.sent_counts.tolist(),
            self._core._combine,
            hop,
            column,
            DTYPES[job.rows.dtype],
            0 if job.row_weights is None else job.row_weights.data_ptr(),
            0 if job.sent_weights is None else address_of(job.sent_weights),
            [bias.data_ptr() for bias in job.biases],
            is_wide,
            (hop, job),
            is_async,
        )
