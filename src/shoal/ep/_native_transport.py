"""The transport for host tensors on Shoal's backend. The core copies directly between tensors and links."""

from typing import Any

import numpy as np
from torch import Tensor

from shoal.ep._layout import Array, DispatchLayout
from shoal.ep._native_indexer import NativeIndexer
from shoal.ep._transport import CombineArgs, Pairs, Wait
from shoal.torch import DTYPES, ShoalBackend, fast_path_observer


def _addresses(tokens: Tensor, rows: Tensor) -> tuple[int, int, int]:
    return tokens.data_ptr(), rows.data_ptr(), tokens.shape[1] * tokens.itemsize


def _finished() -> None:
    pass


class NativeTransport:
    indexer = NativeIndexer()

    def __init__(self, backend: ShoalBackend) -> None:
        self._backend, self._native, self._ones = backend, backend._native, np.ones(backend.size(), np.int64)

    def _run(self, operation: str, width: int, sent: Array, received: Array, *call: Any) -> Wait:
        """`call` is a method of the core and its arguments, ending with `async_op`.

        The recorder gets the bytes in a row (`width`), and the rows `sent` to and `received` from each rank.
        """
        backend = self._backend
        if observer := fast_path_observer():
            rows = "rows", operation, width, sent.tolist(), received.tolist()
            work = observer(backend, call[-1], rows, backend._move_rows, (operation, *call))
        else:
            work = backend._move_rows(operation, *call)
        return _finished if work is None else work.wait

    def all_to_all(self, operation: str, sent: bytearray, received: bytearray, is_async: bool) -> Wait:
        call = self._native._exchange_headers, operation, received, sent, is_async
        return self._run(operation, len(sent) // len(self._ones), self._ones, self._ones, *call)

    def dispatch(self, layout: DispatchLayout, pairs: Pairs) -> None:
        raw = [_addresses(*pair) for pair in pairs]
        call = self._native._dispatch, layout, raw, None, None, False  # no maps, nothing to keep, blocking
        self._run("dispatch", sum([pair[2] for pair in raw]), layout.send_counts, layout.recv_counts, *call)

    def dispatch_by_map(self, experts: Tensor, pairs: Pairs, send_map: Tensor, recv_map: Tensor) -> Wait:
        raw, (ranks, _, local) = [_addresses(*pair) for pair in pairs], send_map.shape
        layout = DispatchLayout(len(experts), *self.indexer.sends(experts, local, ranks), 0 * self._ones, 0)
        maps = send_map.data_ptr(), recv_map.data_ptr(), send_map.numel(), local
        max_counts = self._ones * send_map.shape[1]  # The receiver does not know the true counts yet.
        call = self._native._dispatch, layout, raw, maps, (layout, pairs, send_map, recv_map), True
        return self._run("dispatch", sum(pair[2] for pair in raw), max_counts, max_counts, *call)

    def combine(self, layout: DispatchLayout, args: CombineArgs, is_async: bool) -> Wait:
        pair, sends_float32 = _addresses(args.tokens, args.rows), args.sends_float32(layout)
        row_weights = 0 if args.row_weights is None else args.row_weights.data_ptr()
        send_weights = 0 if args.send_weights is None else args.send_weights.data_ptr()
        terms = DTYPES[args.rows.dtype], row_weights, send_weights, [bias.data_ptr() for bias in args.biases]
        call = self._native._combine, layout, pair, *terms, sends_float32, (layout, args), is_async
        counts = layout.recv_counts, layout.send_counts
        return self._run("combine", pair[2] * (1 + sends_float32), *counts, *call)
