"""Finds what has become slower than in a baseline, by more than the noise of both."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from shoal.errors import UsageError
from shoal.results._model import GOOD, Measurement, Results, Step
from shoal.units import format_size

Timed = Measurement | Step


@dataclass(frozen=True)
class Regression:
    what: str
    baseline_seconds: float
    seconds: float | None  # None if it no longer gives a good result
    allowed: float  # the slowdown that would still have passed, as a share


@dataclass
class Comparison:
    compared: int = 0
    only_here: int = 0
    only_in_baseline: int = 0
    regressions: list[Regression] = field(default_factory=list)


def describe(row: Timed) -> str:
    if isinstance(row, Step):
        return f"a step of {row.task} on {row.backend}"
    size = "" if row.operation == "barrier" else f" of {format_size(row.size_bytes)} {row.dtype}"
    return f"{row.task + ': ' if row.task else ''}{row.operation}{size} on {row.backend}, {row.ranks} ranks"


def _key(row: Timed, with_backend: bool) -> Hashable:
    backend = row.backend if with_backend else ""
    if isinstance(row, Step):
        return backend, row.task, row.ranks, row.compute_alone_seconds is None
    # Tables call both kinds of 16-bit float "half".
    dtype = "float16" if row.dtype == "bfloat16" else row.dtype
    return backend, row.operation, row.reduction, dtype, row.size_bytes, row.ranks, row.groups, row.variant


def _timed(runs: Sequence[Results]) -> Iterator[Timed]:
    for results in runs:
        yield from results.measurements
        yield from results.steps


def _likest(row: Timed, peers: list[Timed]) -> list[Timed]:
    """Other tools do not record all fields, so these only choose among several."""
    if isinstance(row, Measurement):
        peers = [
            peer
            for peer in peers
            if None in (row.nodes, nodes := getattr(peer, "nodes", None)) or nodes == row.nodes
        ]
    for name in ("dtype", "layout", "task", "device", "framework"):
        peers = [peer for peer in peers if getattr(peer, name, "") == getattr(row, name, "")] or peers
    return peers


def _spread(row: Timed) -> float:
    return row.timing.spread if row.timing else 0.0


def compare(runs: Sequence[Results], baselines: Sequence[Results], tolerance: float) -> Comparison:
    """Backends are compared with themselves, unless the baseline has just one and the results lack it."""
    theirs = [row for row in _timed(baselines) if row.status in GOOD and row.time_seconds]
    backends = {row.backend for row in theirs}
    with_backend = len(backends) > 1 or any(row.backend in backends for row in _timed(runs))
    by_key = defaultdict(list)
    for row in theirs:
        by_key[_key(row, with_backend)].append(row)
    comparison = Comparison()
    used: set[int] = set()
    for row in _timed(runs):
        peers = _likest(row, by_key.get(_key(row, with_backend), []))
        if not peers:
            comparison.only_here += 1
            continue
        comparison.compared += 1
        used.update(map(id, peers))
        times = [peer.time_seconds or 0 for peer in peers]
        usual = statistics.median(times)
        # Repeats in the baseline show the noise between runs, which no single run does.
        allowed = tolerance + _spread(row) + max(max(times) / usual - 1, *map(_spread, peers))
        seconds = row.time_seconds if row.status in GOOD else None
        if row.status not in GOOD or (seconds or 0) > usual * (1 + allowed):
            comparison.regressions.append(Regression(describe(row), usual, seconds, allowed))
    comparison.only_in_baseline = len(theirs) - len(used)
    if not comparison.compared:
        raise UsageError(
            "the baseline has nothing to compare with: no good row has the same operation, dtype, size, ranks, "
            "nodes and backend"
        )
    return comparison
