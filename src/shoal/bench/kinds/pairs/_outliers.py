"""Finds slow ranks and slow links, from the times that each rank has measured on its own links.

A link here is a pair of ranks. Links within a node and links between nodes are two classes, and a link is
compared with the typical time of its class. That is the lower quartile, because one slow rank in four already
slows half of all links.
"""

import math
import statistics
from collections import Counter
from typing import Any

from shoal.bench._placement import Topology
from shoal.bench.ranks._control_plane import ControlPlane
from shoal.results import Link, Scan, Suspect

MAX_RANKS_FOR_ALL_PAIRS = 64
_MIN_SLOWDOWN = 1.5
_MAX_REPORTED = 100
_LOG_SCALE = 100  # A time falls into the bin round(log(time) * 100), which keeps it to within 1%.

Histogram = dict[str, int]


def _add_histograms(one: list[Histogram], other: list[Histogram]) -> list[Histogram]:
    return [Counter(mine) + Counter(theirs) for mine, theirs in zip(one, other, strict=True)]


def _lower_quartile(histogram: Histogram) -> float | None:
    left = sum(histogram.values()) / 4
    for key in sorted(histogram, key=int):
        if (left := left - histogram[key]) <= 0:
            return math.exp(int(key) / _LOG_SCALE)
    return None


def _slowest(one: list[Any], other: list[Any]) -> list[Any]:
    return sorted(one + other, key=lambda entry: -entry["slowdown"])[:_MAX_REPORTED]


def find_outliers(scan: Scan, seconds: dict[int, float], control: ControlPlane, topology: Topology) -> Scan:
    """All ranks call this with their `seconds` by partner. Fills in `scan`, which is complete only on rank 0."""
    rank, node_of = control.rank, topology.node_of
    is_local = {partner: node_of[partner] == node_of[rank] for partner in seconds}
    classes = [[partner for partner in seconds if is_local[partner] == local] for local in (False, True)]
    histograms: list[Histogram] = [
        Counter(str(round(math.log(seconds[peer]) * _LOG_SCALE)) for peer in peers if peer > rank)
        for peers in classes
    ]
    histograms = control.reduce(histograms, _add_histograms)
    typical = control.broadcast(list(map(_lower_quartile, histograms)))
    slowdown = {partner: time / (typical[is_local[partner]] or time) for partner, time in seconds.items()}

    # A rank is slow if most of its links of one class are slow. A single link cannot show which end is at fault.
    medians = [statistics.median_low(slowdown[peer] for peer in peers) for peers in classes if len(peers) > 1]
    own = Suspect(rank=rank, host=topology.names[node_of[rank]], slowdown=max(medians, default=1))
    suspects = control.all_reduce([own.model_dump()] if own.slowdown >= _MIN_SLOWDOWN else [], _slowest)
    slow_ranks = {entry["rank"] for entry in suspects}
    links: list[Any] = [
        {"ranks": (rank, peer), "same_node": is_local[peer], "time_seconds": time, "slowdown": slowdown[peer]}
        for peer, time in seconds.items()
        if peer > rank
    ]
    unexplained = [link for link in links if slow_ranks.isdisjoint(link["ranks"])]
    slow = [link for link in unexplained if link["slowdown"] >= _MIN_SLOWDOWN]
    scan.slow_ranks = [Suspect(**entry) for entry in suspects]
    scan.slow_links = [Link(**link) for link in control.reduce(_slowest(slow, []), _slowest)]
    listed = links if control.size <= MAX_RANKS_FOR_ALL_PAIRS else []
    scan.links = [Link(**link) for link in control.reduce(listed, list.__add__)]
    scan.pairs = sum(sum(histogram.values()) for histogram in histograms)
    scan.across_nodes_seconds, scan.within_node_seconds = typical
    return scan
