"""One step of tokens towards their experts, or back.

A rank sends some of its *tokens* to each rank. What it gets, in the order of the senders, are its *arrivals*, and
each has some *places* among its *rows*. A dispatch copies along these paths, and a combine sums back along them.
"""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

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


def places_by_expert(experts: Array, counts: Array, starts: Array) -> Array:
    """Puts each expert's entries side by side from its start, in their order."""
    order = np.argsort(experts.astype(np.uint16) if len(counts) <= 1 << 16 else experts, kind="stable")
    places = np.empty(len(experts), np.int64)
    places[order] = np.arange(len(experts)) + np.repeat(starts - (counts.cumsum() - counts), counts)
    return places


def returning_hop(sent: Array, received: Array, tokens: int) -> Hop:
    """For the wishes of a low-latency dispatch: a row for each token and expert, to be summed at the token's
    rank.
    """
    ranks, most, local = sent.shape
    destinations, own = np.divmod(sent.ravel().nonzero()[0] // local, most)
    theirs, experts = np.divmod(received.ravel().nonzero()[0], local)
    places = places_by_expert(experts, np.bincount(experts, minlength=local), np.arange(local) * ranks * most)
    counts = (np.bincount(of, minlength=ranks) for of in (destinations, theirs // most))
    return Hop(tokens, own, next(counts), next(counts), local * ranks * most, places[:, None])
