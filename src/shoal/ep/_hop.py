"""One step of tokens towards their experts, or back.

A rank sends some of its *tokens* to each rank. What it gets, in the order of the senders, are its *arrivals*, and
each has some *places* among its *rows*. A dispatch copies along these paths, and a combine sums back along them.
"""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from shoal import _core

Array = npt.NDArray[Any]


class Hop(NamedTuple):
    """Its arrays are contiguous int64."""

    tokens: int
    sent: Array  # tokens, by rank and then ascending
    sent_counts: Array
    arrival_counts: Array
    rows: int
    places: Array | None = None  # [arrivals, any], with -1 for none. Without it, arrival i is row i.
    crosses_hosts: bool = False

    @property
    def arrivals(self) -> int:
        return int(self.arrival_counts.sum())

    def pairs(self) -> tuple[Array, Array]:
        """The arrival and the row of each copy."""
        if self.places is None:
            return (np.arange(self.arrivals),) * 2
        is_used = self.places >= 0
        return is_used.nonzero()[0], self.places[is_used]


def sends_for(wanted: Array) -> tuple[Array, Array]:
    """A hop's `sent` and `sent_counts`. `wanted` says for each rank and token whether it is sent there."""
    ranks, sent = np.divmod(wanted.ravel().nonzero()[0], wanted.shape[1] or 1)
    return sent, np.bincount(ranks, minlength=len(wanted))


def sends_to(experts: Array, local: int, ranks: int) -> tuple[Array, Array]:
    """The same for tokens that go to the ranks of their `experts`, int32 [T, K]."""
    sent, counts = np.empty(experts.size, np.int64), np.empty(ranks, np.int64)
    return sent[: _core.list_sends(experts, experts.shape[1], local, sent, counts)], counts


def _listed(wishes: Array) -> tuple[Array, Array, Array]:
    """The token and the expert of each wish, and each rank's count."""
    total = np.count_nonzero(wishes)
    lists = np.empty(total, np.int64), np.empty(total, np.int64), np.empty(len(wishes), np.int64)
    _core.list_wishes(wishes, wishes.shape[2], *lists)
    return lists


def returning_hop(sent: Array, received: Array, tokens: int) -> tuple[Hop, Array]:
    """For the wishes of a low-latency dispatch: a row for each token and expert, to be summed at the token's
    rank. Also each expert's count of rows.
    """
    ranks, most, local = sent.shape
    (own, _, sent_counts), (_, experts, arrival_counts) = _listed(sent), _listed(received)
    rows, places = local * ranks * most, np.empty((len(experts), 1), np.int64)
    _core.place_by_expert(experts, np.arange(0, rows, ranks * most), places)
    return Hop(tokens, own, sent_counts, arrival_counts, rows, places), np.bincount(experts, minlength=local)
