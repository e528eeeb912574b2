"""Times ping-pong between pairs of ranks, in several passes. Each pair's best pass counts, to filter out noise."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations, product
from typing import Any

import torch
import torch.distributed as dist

from shoal.bench._placement import Topology
from shoal.bench.kinds.pairs._outliers import MAX_RANKS_FOR_ALL_PAIRS, find_outliers
from shoal.bench.kinds.pairs._plan import PairsTask
from shoal.bench.ranks._buffers import Buffers
from shoal.bench.ranks._measurer import Measurer
from shoal.bench.ranks._timer import time_each
from shoal.results import Scan

_MAX_RANKS_FOR_ONE_PAIR_AT_A_TIME = 16
_MIN_PASSES, _MAX_PASSES = 3, 10
_SAMPLE_SIZE = 16


def _sample(count: int, everything: bool) -> Sequence[int]:
    if everything or count <= _SAMPLE_SIZE:
        return range(count)
    return [index * count // _SAMPLE_SIZE + index for index in range(_SAMPLE_SIZE)]


def partners(rank: int, topology: Topology) -> Iterator[int | None]:
    """The rank's partner in each turn of a pass, or None while it is idle.

    In a small job one pair runs at a time. In a larger job whole nodes pair up, so that a shared network card has
    the same load in every turn. In a very large job, each rank meets only a sample of the others.
    """
    if topology.size <= _MAX_RANKS_FOR_ONE_PAIR_AT_A_TIME:
        for pair in combinations(range(topology.size), 2):
            yield sum(pair) - rank if rank in pair else None
        return
    nodes, node, index = topology.nodes, topology.node_of[rank], topology.local_index(rank)
    widest, everything = max(map(len, nodes)), topology.size <= MAX_RANKS_FOR_ALL_PAIRS
    # Two ranks of a node, or two nodes, pair up in the turn in which their indices add up to `total`.
    # A place is a node and an index within it.
    places = [(node, (total - index) % widest) for total in _sample(widest, everything)]
    totals = _sample(len(nodes), everything) if len(nodes) > 1 else []
    shifts = range(widest if everything else min(widest, _SAMPLE_SIZE // max(len(totals) - 1, 1) or 1))
    for number, (total, shift) in enumerate(product(totals, shifts)):
        other, shift = (total - node) % len(nodes), shift + number // len(shifts)
        place = (index + (shift if node < other else -shift)) % widest
        places.append((other, index if other == node else place))
    for other, place in places:
        yield nodes[other][place] if place < len(nodes[other]) and nodes[other][place] != rank else None


def _ping_pong(sent: torch.Tensor, received: torch.Tensor, partner: int, starts: bool, group: Any) -> None:
    if starts:
        dist.send(sent, partner, group)
    dist.recv(received, partner, group)
    if not starts:
        dist.send(sent, partner, group)


class PairsMeasurer(Measurer):
    """One round is a pass over all pairs."""

    task: PairsTask

    def schedule(self) -> Iterator[tuple[int, bool]]:
        return iter([(1, True)] * _MIN_PASSES)  # timed rounds of one iteration

    def prepare(self) -> None:
        self._best_seconds: dict[int, float] = {}  # by partner
        self.on_all_ranks(lambda: self.group() and None)  # Creates the group, and keeps no reference to it.

    def _fill(self, partner: int | None) -> Buffers | None:
        rank, copies = self.context.rank, self.task.buffer_copies
        self.iteration += copies
        if partner is None:
            return None
        call = replace(self.task.call, send_to=(partner - rank,), receive_from=(partner - rank,))
        buffers = Buffers(call, rank, len(self.members), self.context.task_index, copies, self.device)
        buffers.fill(self.iteration)
        return buffers

    def _time(self, partner: int | None, buffers: Buffers | None) -> None:
        if partner is not None and buffers:
            starts = self.context.rank < partner
            trip = partial(_ping_pong, partner=partner, starts=starts, group=self.group())
            calls = [partial(trip, *pair) for pair in zip(buffers.inputs, buffers.outputs, strict=True)]
            # An untimed round trip synchronizes the pair. It has its own buffer, so it hides no lost message.
            times = time_each(calls, self.device, partial(trip, *torch.zeros(2, 1, device=self.device)))
            seconds = statistics.median(times) / 2
            self._best_seconds[partner] = min(seconds, self._best_seconds.get(partner, seconds))

    def _verify(self, buffers: Buffers | None) -> None:
        if buffers and self.task.verify:
            self.samples.note_error(buffers.first_error())

    def run_round(self, iterations: int, timed: bool) -> None:
        for partner in partners(self.context.rank, self.context.topology):
            buffers = self.on_all_ranks(partial(self._fill, partner))
            self.on_all_ranks(partial(self._time, partner, buffers))
            self.on_all_ranks(partial(self._verify, buffers))

    def _scan(self) -> Scan:
        scan, _ = self.collect()
        return find_outliers(scan, self._best_seconds, self.context.control, self.context.topology)

    def finish(self) -> Scan:
        """Adds passes while anything looks slow, in case that was only noise."""
        scan = self._scan()
        for _ in range(_MAX_PASSES - _MIN_PASSES):
            if not self.context.control.broadcast(bool(scan.slow_ranks or scan.slow_links)):
                break
            self.run_round(1, timed=True)
            scan = self._scan()
        return scan
