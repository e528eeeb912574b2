"""Finds slow ranks and links from the times that each rank has for its own links.

Links within a node and across nodes are two `kinds`, each judged against its own usual time. That is the lower
quartile, since one slow rank in four spoils half of all links.
"""

import math
import statistics
from collections import Counter
from typing import Any

from shoal.bench._placement import Topology
from shoal.bench.ranks._control import Control
from shoal.results import Link, Scan, Suspect

MAX_FOR_ALL_PAIRS = 64
SLOW = 1.5
_MAX_NAMED = 100
_BINS_PER_E = 100  # so a time is kept to within 1%

Histogram = dict[str, int]


def _added(one: list[Histogram], other: list[Histogram]) -> list[Histogram]:
    return [Counter(mine) + Counter(theirs) for mine, theirs in zip(one, other, strict=True)]


def _lower_quartile(histogram: Histogram) -> float | None:
    left = sum(histogram.values()) / 4
    for key in sorted(histogram, key=int):
        if (left := left - histogram[key]) <= 0:
            return math.exp(int(key) / _BINS_PER_E)
    return None


def _worst(one: list[Any], other: list[Any]) -> list[Any]:
    return sorted(one + other, key=lambda entry: -entry["slowdown"])[:_MAX_NAMED]


def judge(scan: Scan, seconds: dict[int, float], control: Control, topology: Topology) -> Scan:
    """`seconds` is by partner. Rank 0 gets the findings."""
    rank, node_of = control.rank, topology.node_of
    is_near = {partner: node_of[partner] == node_of[rank] for partner in seconds}
    histograms: list[Histogram] = [
        Counter(
            str(round(math.log(time) * _BINS_PER_E))
            for partner, time in seconds.items()
            if partner > rank and is_near[partner] == near
        )
        for near in (False, True)
    ]
    histograms = control.gather(histograms, _added)
    usual = control.broadcast(list(map(_lower_quartile, histograms)))
    slowdown = {partner: time / (usual[is_near[partner]] or time) for partner, time in seconds.items()}

    # A slow rank is one whose links of a kind are slow by a majority. Of two links, one says nothing.
    kinds = [
        [ratio for partner, ratio in slowdown.items() if is_near[partner] == near] for near in (False, True)
    ]
    own = max((statistics.median_low(ratios) for ratios in kinds if len(ratios) > 1), default=1)
    suspect = Suspect(rank=rank, host=topology.names[node_of[rank]], slowdown=own).model_dump()
    suspects = control.agree([suspect] if own >= SLOW else [], _worst)
    blamed = {entry["rank"] for entry in suspects}
    links = [
        Link(
            ranks=(rank, partner), same_node=is_near[partner], time_seconds=time, slowdown=slowdown[partner]
        ).model_dump()
        for partner, time in seconds.items()
        if partner > rank
    ]
    unexplained = [link for link in links if link["slowdown"] >= SLOW and not blamed & set(link["ranks"])]
    scan.slow_ranks = [Suspect(**entry) for entry in suspects]
    scan.slow_links = [Link(**link) for link in control.gather(_worst(unexplained, []), _worst)]
    scan.links = [
        Link(**link)
        for link in control.gather(links if control.size <= MAX_FOR_ALL_PAIRS else [], list.__add__)
    ]
    scan.pairs = sum(sum(histogram.values()) for histogram in histograms)
    scan.across_nodes_seconds, scan.within_node_seconds = usual
    return scan
