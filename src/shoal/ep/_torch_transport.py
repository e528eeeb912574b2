"""The transport for any process group and device, built from torch's indexing operators and all_to_all."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shoal.ep._layout import Array, DispatchLayout, layout_from_maps
from shoal.ep._memory import Pool
from shoal.ep._transport import CombineArgs, Pairs, Wait
from shoal.units import MIB


def _as_bytes(rows: Tensor) -> Tensor:
    """Rows move as bytes, because not every backend and operator supports every dtype."""
    if rows.numel():
        return rows.view(torch.uint8)
    return rows.new_empty((len(rows), rows.shape[1] * rows.element_size()), dtype=torch.uint8)


def _as_words(rows: Tensor) -> Tensor:
    """Indexing copies element by element, so it is faster on a view with 8-byte elements."""
    width, offset = (count * rows.element_size() for count in (rows.shape[1], rows.storage_offset()))
    return rows.view(torch.int64) if rows.numel() and width % 8 == offset % 8 == 0 else _as_bytes(rows)


def _slices(count: int, rows: Tensor) -> Iterator[slice]:
    """Splits the rows so that a temporary copy fits a CPU's cache, or a small part of a device's memory."""
    step = max((MIB // 2 if rows.is_cpu else 256 * MIB) // (4 * rows.shape[1]), 1)
    return (slice(start, start + step) for start in range(0, count, step))


class TorchTransport:
    def __init__(self, group: dist.ProcessGroup, pool: Pool, device: torch.device) -> None:
        self._group, self._pool, self._device = group, pool, device

    def _upload(self, numbers: Array) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(numbers)).to(self._device)

    def _exchange(
        self,
        sent: Tensor,
        received: Tensor,
        send_counts: Array | None = None,
        recv_counts: Array | None = None,
    ) -> Wait:
        """Without counts, the rows are split evenly among the ranks."""
        splits = [None if counts is None else counts.tolist() for counts in (recv_counts, send_counts)]
        work = dist.all_to_all_single(
            _as_bytes(received), _as_bytes(sent), splits[0], splits[1], self._group, async_op=True
        )
        assert work is not None
        return work.wait

    def _select(self, rows: Tensor, indices: Array) -> Tensor:
        selected = self._pool.empty((len(indices), rows.shape[1]), rows)
        torch.index_select(_as_bytes(rows), 0, self._upload(indices), out=_as_bytes(selected))
        return selected

    def _copy(self, source: Tensor, rows: Tensor, indices: Array, row_indices: Array) -> None:
        chosen, targets = self._upload(indices), self._upload(row_indices)
        for part in _slices(len(indices), rows):
            _as_words(rows).index_copy_(0, targets[part], _as_words(source).index_select(0, chosen[part]))

    def _add(
        self, total: Tensor, targets: Tensor, rows: Tensor, chosen: Tensor | None, weights: Tensor | None
    ) -> None:
        """Adds `weights[i] * rows[chosen[i]]` to `total[targets[i]]`. If `chosen` is None, it takes all rows."""
        for part in _slices(len(targets), rows):
            terms = (rows[part] if chosen is None else rows.index_select(0, chosen[part])).float()
            if weights is not None:
                terms = terms * weights[part, None]
            # index_add_ is deterministic only on a CPU, and index_put_ only on an accelerator.
            if total.is_cpu:
                total.index_add_(0, targets[part], terms)
            else:
                total.index_put_((targets[part],), terms, accumulate=True)

    def _zeros(self, count: int, rows: Tensor) -> Tensor:
        return self._pool.empty((count, rows.shape[1]), rows.new_empty(0, dtype=torch.float32)).zero_()

    def all_to_all(self, operation: str, sent: bytearray, received: bytearray, is_async: bool) -> Wait:
        arrays = (np.frombuffer(each, np.uint8).reshape(self._group.size(), -1) for each in (sent, received))
        return self._exchange_arrays(*arrays)

    def _exchange_arrays(self, sent: Array, received: Array) -> Wait:
        ours = self._upload(sent)
        theirs = torch.empty_like(ours)
        wait_for_data = self._exchange(ours, theirs)

        def finish() -> None:
            wait_for_data()
            received[:] = theirs.numpy(force=True)

        return finish

    def dispatch_array(self, layout: DispatchLayout, table: Array) -> Array:
        tokens = self._upload(table)
        rows = tokens.new_empty((layout.num_rows, table.shape[1]))
        self.dispatch(layout, [(tokens, rows)])
        return rows.numpy(force=True)

    def dispatch(self, layout: DispatchLayout, pairs: Pairs) -> None:
        for tokens, rows in pairs:
            if not tokens.shape[1]:
                continue
            shape = (layout.num_received, rows.shape[1])
            received = rows[: shape[0]] if layout.row_indices is None else self._pool.empty(shape, rows)
            sent = self._select(tokens, layout.send_indices)
            self._exchange(sent, received, layout.send_counts, layout.recv_counts)()
            del sent  # Its memory returns to the pool before the rows are copied.
            if layout.row_indices is not None:
                self._copy(received, rows, *layout.copies())

    def dispatch_by_map(self, layout: DispatchLayout, pairs: Pairs, send_map: Array, recv_map: Array) -> Wait:
        """A backend must know every size beforehand, so each rank is sent all `max_tokens` rows."""
        ranks, max_tokens, local = send_map.shape
        maps = send_map.reshape(ranks, -1), recv_map.reshape(ranks, -1)
        waits, received = [self._exchange_arrays(*maps)], []
        for tokens, _ in pairs:
            shape = ranks * max_tokens, tokens.shape[1]
            padded, padded_rows = self._pool.empty(shape, tokens), self._pool.empty(shape, tokens)
            blocks = _as_bytes(padded).unflatten(0, (ranks, max_tokens))
            blocks[:, : len(tokens)], blocks[:, len(tokens) :] = _as_bytes(tokens), 0
            waits.append(self._exchange(padded, padded_rows))
            received.append(padded_rows)

        def finish() -> None:
            for wait in waits:
                wait()
            row_indices = layout_from_maps(send_map, recv_map, layout.num_tokens)[0].copies()[1]
            for (_, rows), padded_rows in zip(pairs, received, strict=True):
                self._copy(padded_rows, rows, recv_map.ravel().nonzero()[0] // local, row_indices)

        return finish

    def _rows_to_return(self, layout: DispatchLayout, args: CombineArgs) -> Tensor:
        """One row for each received token, which is the weighted sum of that token's rows."""
        if not args.has_partial_sums(layout):
            if layout.row_indices is None:
                return args.rows[: layout.num_received]
            return self._select(args.rows, layout.row_indices[:, 0])
        received, row_indices = map(self._upload, layout.copies())
        total = self._zeros(layout.num_received, args.rows)
        weights = None if args.row_weights is None else args.row_weights[row_indices]
        self._add(total, received, args.rows, row_indices, weights)
        return total if args.sends_float32(layout) else total.to(args.rows.dtype)

    def combine(self, layout: DispatchLayout, args: CombineArgs, is_async: bool) -> Wait:
        if not args.rows.shape[1]:
            return lambda: None
        sent = self._rows_to_return(layout, args)
        returned = self._pool.empty((len(layout.send_indices), sent.shape[1]), sent)
        wait_for_data = self._exchange(sent, returned, layout.recv_counts, layout.send_counts)

        def finish() -> None:
            total = self._zeros(layout.num_tokens, sent)
            for bias in args.biases:
                total += bias
            wait_for_data()
            weights = None if args.send_weights is None else self._upload(args.send_weights)
            self._add(total, self._upload(layout.send_indices), returned, None, weights)
            args.tokens.copy_(total)

        return finish
