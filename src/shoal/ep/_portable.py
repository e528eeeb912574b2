"""Moves rows with torch's operations and all_to_all, on any process group and device."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shoal.ep._hop import Array, Hop, returning_hop
from shoal.ep._memory import Pool
from shoal.ep._mover import Finish, Sum
from shoal.units import MIB


def _bytes(rows: Tensor) -> Tensor:
    """Not every backend and operation knows every dtype."""
    return (
        rows.view(torch.uint8)
        if rows.numel()
        else rows.new_empty((len(rows), rows.shape[1] * rows.element_size()), dtype=torch.uint8)
    )


def _words(rows: Tensor) -> Tensor:
    """Indexing copies element by element, so wide ones are quicker."""
    width, offset = (count * rows.element_size() for count in (rows.shape[1], rows.storage_offset()))
    return rows.view(torch.int64) if rows.numel() and width % 8 == offset % 8 == 0 else _bytes(rows)


def _slices(count: int, rows: Tensor) -> Iterator[slice]:
    """Temporary copies stay within a CPU's cache, or a small share of a device."""
    step = max((MIB // 2 if rows.is_cpu else 256 * MIB) // (4 * rows.shape[1]), 1)
    return (slice(start, start + step) for start in range(0, count, step))


class PortableMover:
    def __init__(self, group: dist.ProcessGroup, pool: Pool, device: torch.device) -> None:
        self._group, self._pool, self._device = group, pool, device

    def _upload(self, numbers: Array) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(numbers)).to(self._device)

    def _send(self, sent: Tensor, received: Tensor, counts: Sequence[Array] = ()) -> Finish:
        splits = [each.tolist() for each in reversed(counts)] or [None, None]
        work = dist.all_to_all_single(_bytes(received), _bytes(sent), splits[0], splits[1], self._group, True)
        assert work is not None
        finish: Finish = work.wait
        return finish

    def _select(self, rows: Tensor, indices: Array) -> Tensor:
        selected = self._pool.empty((len(indices), rows.shape[1]), rows)
        torch.index_select(_bytes(rows), 0, self._upload(indices), out=_bytes(selected))
        return selected

    def _copy(self, source: Tensor, indices: Array, rows: Tensor, places: Array) -> None:
        chosen, to = self._upload(indices), self._upload(places)
        for part in _slices(len(indices), rows):
            _words(rows).index_copy_(0, to[part], _words(source).index_select(0, chosen[part]))

    def _add(
        self, total: Tensor, places: Tensor, rows: Tensor, chosen: Tensor | None, weights: Tensor | None
    ) -> None:
        for part in _slices(len(places), rows):
            terms = (rows[part] if chosen is None else rows.index_select(0, chosen[part])).float()
            if weights is not None:
                terms = terms * weights[part, None]
            # Each keeps the order of the terms only on its own kind of device.
            if total.is_cpu:
                total.index_add_(0, places[part], terms)
            else:
                total.index_put_((places[part],), terms, accumulate=True)

    def _zeros(self, count: int, rows: Tensor) -> Tensor:
        return self._pool.empty((count, rows.shape[1]), rows.new_empty(0, dtype=torch.float32)).zero_()

    def swap(self, operation: str, sent: Array, received: Array, is_async: bool) -> Finish:
        ours = self._upload(sent)
        theirs = torch.empty_like(ours)
        arrive = self._send(ours, theirs)

        def finish() -> None:
            arrive()
            received[:] = theirs.numpy(force=True)

        return finish

    def carry(self, hop: Hop, table: Array) -> Array:
        tokens = self._upload(table)
        rows = tokens.new_empty((hop.rows, table.shape[1]))
        self.spread(hop, [(tokens, rows)])
        return rows.numpy(force=True)

    def spread(self, hop: Hop, columns: Sequence[tuple[Tensor, Tensor]]) -> None:
        for tokens, rows in columns:
            if not tokens.shape[1]:
                continue
            shape = (hop.arrivals, rows.shape[1])
            arrivals = rows[: shape[0]] if hop.places is None else self._pool.empty(shape, rows)
            self._send(self._select(tokens, hop.sent), arrivals, (hop.sent_counts, hop.arrival_counts))()
            if hop.places is not None:
                indices, places = hop.pairs()
                self._copy(arrivals, indices, rows, places)

    def spread_by_wishes(
        self, hop: Hop, columns: Sequence[tuple[Tensor, Tensor]], sent: Array, received: Array
    ) -> Finish:
        """A backend must know every size beforehand, so each rank is sent all `max_tokens` rows."""
        ranks, most, local = sent.shape
        ours = self._upload(sent.reshape(ranks, -1))
        theirs = torch.empty_like(ours)
        waits, arrivals = [self._send(ours, theirs)], []
        for tokens, _ in columns:
            padded, arrived = (self._pool.empty((ranks * most, tokens.shape[1]), tokens) for _ in range(2))
            blocks = _bytes(padded).unflatten(0, (ranks, most))
            blocks[:, : len(tokens)], blocks[:, len(tokens) :] = _bytes(tokens), 0
            waits.append(self._send(padded, arrived))
            arrivals.append(arrived)

        def finish() -> None:
            for wait in waits:
                wait()
            received[:] = theirs.numpy(force=True).reshape(sent.shape)
            places = returning_hop(sent, received, hop.tokens)[0].pairs()[1]
            for (_, rows), arrived in zip(columns, arrivals, strict=True):
                self._copy(arrived, received.ravel().nonzero()[0] // local, rows, places)

        return finish

    def _one_row_for_each_arrival(self, hop: Hop, job: Sum) -> Tensor:
        if not job.is_summed_twice(hop):
            return (
                job.rows[: hop.arrivals] if hop.places is None else self._select(job.rows, hop.places[:, 0])
            )
        arrivals, places = map(self._upload, hop.pairs())
        total = self._zeros(hop.arrivals, job.rows)
        self._add(
            total, arrivals, job.rows, places, None if job.row_weights is None else job.row_weights[places]
        )
        return total if job.travels_wide(hop) else total.to(job.rows.dtype)

    def fold(self, hop: Hop, job: Sum, is_async: bool) -> Finish:
        if not job.rows.shape[1]:
            return lambda: None
        sent = self._one_row_for_each_arrival(hop, job)
        returned = self._pool.empty((len(hop.sent), sent.shape[1]), sent)
        arrive = self._send(sent, returned, (hop.arrival_counts, hop.sent_counts))

        def finish() -> None:
            total = self._zeros(hop.tokens, sent)
            for bias in job.biases:
                total += bias
            arrive()
            weights = None if job.sent_weights is None else self._upload(job.sent_weights)
            self._add(total, self._upload(hop.sent), returned, None, weights)
            job.tokens.copy_(total)

        return finish
