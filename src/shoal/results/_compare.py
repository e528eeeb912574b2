"""Finds what has become slower than in a baseline, by more than the noise of both."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from shoal.errors import UsageError
from shoal.results._model import GOOD, Measurement, Results, Step
from shoal.units import format_size

Timed = Measurement | Step
_PREFERRED = ("dtype", "layout", "task", "device", "framework")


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
    differences: dict[str, None] = field(default_factory=dict)
    regressions: list[Regression] = field(default_factory=list)


def describe(row: Timed) -> str:
    if isinstance(row, Step):
        return f"{'' if row.is_replay else 'a step of '}{row.task} on {row.backend}"
    size = "" if row.operation == "barrier" else f" of {format_size(row.size_bytes)} {row.dtype}"
    return f"{row.task + ': ' if row.task else ''}{row.operation}{size} on {row.backend}, {row.ranks} ranks"


def _key(row: Timed, with_backend: bool) -> Hashable:
    backend = row.backend if with_backend else ""
    if isinstance(row, Step):
        return backend, row.task, row.ranks, row.compute
    dtype = "float16" if row.dtype == "bfloat16" else row.dtype
    return (
        backend,
        row.operation,
        row.reduction,
        dtype,
        row.size_bytes,
        row.ranks,
        row.groups,
        row.variant,
        row.barrier,
    )


def _timed(runs: Sequence[Results]) -> Iterator[Timed]:
    for results in runs:
        yield from results.measurements
        yield from results.steps


def _traits(row: Timed) -> tuple[object, ...]:
    return tuple(getattr(row, name, None) or None for name in ("nodes", *_PREFERRED))


def _may_pair(row: Timed, peer: Timed) -> bool:
    """Tables do not record nodes, and call both kinds of 16-bit float "half"."""
    if isinstance(row, Step) or isinstance(peer, Step):
        return True
    return (None in (row.nodes, peer.nodes) or row.nodes == peer.nodes) and (
        row.dtype == peer.dtype or not (row.framework and peer.framework)
    )


def _likest(row: Timed, peers: list[Timed]) -> list[Timed]:
    """Other tools do not record all fields, so these only choose among several."""
    peers = [peer for peer in peers if _may_pair(row, peer)]
    for name in _PREFERRED:
        peers = [peer for peer in peers if getattr(peer, name, "") == getattr(row, name, "")] or peers
    return peers


def _spread(row: Timed) -> float:
    return row.timing.spread if row.timing else 0.0


def _usual(peers: list[Timed]) -> tuple[float, float]:
    """The time, and its noise. Repeats show the noise between runs, which no single run does."""
    times = [peer.time_seconds or 0 for peer in peers]
    usual = statistics.median(times)
    return usual, max(max(times) / usual - 1, *map(_spread, peers))


def _differences(row: Timed, peer: Timed) -> Iterator[str]:
    for name in ("backend", "framework", "device"):
        own, theirs = getattr(row, name, ""), getattr(peer, name, "")
        if own and theirs and own != theirs:
            yield f"the {name} is {own} here, and {theirs} in the baseline"


def compare(runs: Sequence[Results], baselines: Sequence[Results], tolerance: float) -> Comparison:
    """Backends are compared with themselves, unless the baseline has just one and the results lack it."""
    theirs = [row for row in _timed(baselines) if row.status in GOOD and row.time_seconds]
    backends = {row.backend for row in theirs}
    with_backend = len(backends) > 1 or any(row.backend in backends for row in _timed(runs))
    by_key, alike = defaultdict(list), defaultdict(list)
    for row in theirs:
        by_key[_key(row, with_backend)].append(row)
    for row in _timed(runs):
        alike[_key(row, with_backend), _traits(row)].append(row)
    comparison = Comparison()
    used: set[int] = set()
    for (key, _), rows in alike.items():
        if not (peers := _likest(rows[0], by_key.get(key, []))):
            comparison.only_here += len(rows)
            continue
        comparison.compared += len(rows)
        comparison.differences |= dict.fromkeys(_differences(rows[0], peers[0]))
        used.update(map(id, peers))
        usual, noise = _usual(peers)
        for row in rows:
            allowed, seconds = (
                tolerance + _spread(row) + noise,
                row.time_seconds if row.status in GOOD else None,
            )
            if row.status not in GOOD or (seconds or 0) > usual * (1 + allowed):
                comparison.regressions.append(Regression(describe(row), usual, seconds, allowed))
    missing = [row for row in theirs if id(row) not in used]
    if all(results.complete for results in runs):
        comparison.only_in_baseline = len(missing)
    elif comparison.compared or not any(
        _timed(runs)
    ):  # What a run that died never reached has no good result.
        comparison.compared += len(missing)
        comparison.regressions += [
            Regression(describe(row), row.time_seconds or 0, None, tolerance) for row in missing
        ]
    if not comparison.compared:
        raise UsageError(
            "the baseline has nothing to compare with: no good row has the same operation, dtype, size, ranks, "
            "nodes, barrier setting and backend. Scans of pairs are not compared"
        )
    return comparison
