"""One step of tokens towards their experts, or back.

A rank sends some of its *tokens* to each rank. What it gets, in the order of the senders, are its *arrivals*, and
each has some *places* among its *rows*. A dispatch copies along these paths, and a combine sums back along them.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]


@dataclass(frozen=True)
class Hop:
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


def hop_for(wanted: Array, arrival_counts: Array, crosses_hosts: bool) -> Hop:
    """`wanted` says for each rank and token whether it is sent there."""
    tokens = wanted.shape[1]
    ranks, sent = np.divmod(wanted.ravel().nonzero()[0], max(tokens, 1))
    sent_counts = np.bincount(ranks, minlength=len(wanted))
    arrival_counts = np.ascontiguousarray(arrival_counts, np.int64)
    return Hop(tokens, sent, sent_counts, arrival_counts, int(arrival_counts.sum()), None, crosses_hosts)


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
