"""Plays ping-pong between pairs of ranks. A link counts with its best pass, so a noisy moment accuses nobody."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations, product
from typing import Any

import torch
import torch.distributed as dist

from shoal.bench._memory import scan_calls
from shoal.bench._placement import Topology
from shoal.bench._tasks import Outcome, ScanTask
from shoal.bench.ranks._buffers import Buffers
from shoal.bench.ranks._rounds import race
from shoal.bench.ranks._session import Session
from shoal.bench.ranks._stopwatch import time_each
from shoal.bench.ranks._suspects import MAX_FOR_ALL_PAIRS, judge
from shoal.bench.ranks._tally import Tally, merge, verdict
from shoal.results import Scan

_MAX_ONE_AT_A_TIME = 16
_PASSES, _PASSES_BEFORE_ACCUSING = 3, 10
_SAMPLED_ROUNDS = 16


def _sample(count: int, everything: bool) -> Sequence[int]:
    return (
        range(count)
        if everything or count <= _SAMPLED_ROUNDS
        else [index * count // _SAMPLED_ROUNDS + index for index in range(_SAMPLED_ROUNDS)]
    )


def partners(rank: int, topology: Topology) -> Iterator[int | None]:
    """For each round. With few ranks only one pair plays at a time; with many, each rank meets a sample.

    Otherwise whole nodes meet, so that a network card that ranks share has the same load in every round.
    """
    if topology.size <= _MAX_ONE_AT_A_TIME:
        yield from (
            sum(pair) - rank if rank in pair else None for pair in combinations(range(topology.size), 2)
        )
        return
    nodes, node, index = topology.nodes, topology.node_of[rank], topology.local_index(rank)
    widest, everything = max(map(len, nodes)), topology.size <= MAX_FOR_ALL_PAIRS
    meetings = [(node, (total - index) % widest) for total in _sample(widest, everything)]
    totals = _sample(len(nodes), everything) if len(nodes) > 1 else []
    shifts = range(widest if everything else min(widest, _SAMPLED_ROUNDS // max(len(totals) - 1, 1) or 1))
    for number, (total, shift) in enumerate(product(totals, shifts)):
        other, shift = (total - node) % len(nodes), shift + number // len(shifts)
        meetings.append(
            (other, (index + (shift if node < other else -shift)) % widest if other != node else index)
        )
    for other, place in meetings:
        yield nodes[other][place] if place < len(nodes[other]) and nodes[other][place] != rank else None


def _ping_pong(sent: torch.Tensor, received: torch.Tensor, partner: int, serves: bool, group: Any) -> None:
    if serves:
        dist.send(sent, partner, group)
    dist.recv(received, partner, group)
    if not serves:
        dist.send(sent, partner, group)


class _Backend:
    def __init__(self, session: Session, task: ScanTask, name: str, device: torch.device) -> None:
        self._session, self._task, self._name, self._device = session, task, name, device
        self._tally = Tally()
        self._best: dict[int, float] = {}
        self._iteration = task.backends.index(name) << 32

    def _open(self) -> Any:
        everyone = list(range(self._session.control.size))
        return self._session.driver.open(self._name, self._task.placement, everyone, self._device)

    def prepare(self) -> None:
        self._session.together(lambda: self._open() and None)

    def _fill(self, partner: int | None) -> Buffers | None:
        session = self._session
        self._iteration += scan_calls(self._task)
        if partner is None:
            return None
        traffic = replace(
            self._task.traffic, send_to=(partner - session.rank,), receive_from=(partner - session.rank,)
        )
        buffers = Buffers(
            traffic, session.rank, session.control.size, session.serial, scan_calls(self._task), self._device
        )
        buffers.fill(self._iteration)
        return buffers

    def _play(self, partner: int | None, buffers: Buffers | None) -> None:
        if partner is not None and buffers:
            play = partial(
                _ping_pong, partner=partner, serves=self._session.rank < partner, group=self._open()
            )
            calls = [partial(play, *pair) for pair in zip(buffers.inputs, buffers.outputs, strict=True)]
            # A first exchange lines the two up. It has a buffer of its own, so that it hides no lost message.
            times = time_each(calls, self._device, partial(play, *torch.zeros(2, 1, device=self._device)))
            self._best[partner] = min(statistics.median(times) / 2, self._best.get(partner, float("inf")))

    def _check(self, partner: int | None, buffers: Buffers | None) -> None:
        if buffers and self._task.verify and (error := buffers.first_error()):
            self._tally.note_error(error)

    def run_round(self, iterations: int, timed: bool) -> None:
        for partner in partners(self._session.rank, self._session.topology):
            buffers = self._session.together(partial(self._fill, partner))
            self._session.together(partial(self._play, partner, buffers))
            self._session.together(partial(self._check, partner, buffers))

    def _judge(self) -> Scan:
        session = self._session
        summary = session.control.gather(self._tally.summary(session.rank, session.control.size), merge)
        scan = self._task.outcome(self._name, *verdict(summary, self._task.verify))
        return judge(scan, self._best, session.control, session.topology)

    def finish(self) -> Outcome:
        scan = self._judge()
        for _ in range(_PASSES_BEFORE_ACCUSING - _PASSES):
            if not self._session.control.broadcast(bool(scan.slow_ranks or scan.slow_links)):
                break
            self.run_round(1, timed=True)
            scan = self._judge()
        return scan


def scan_pairs(session: Session, task: ScanTask) -> list[Outcome]:
    def enter(names: Sequence[str]) -> list[_Backend]:
        device = session.together(partial(session.device, task, task.placement))
        return [_Backend(session, task, name, device) for name in names]

    return race(session, replace(task, iterations=_PASSES, warmup=0), 1, enter)
