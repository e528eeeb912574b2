"""Times contenders in turn, round after round, and checks every result."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from shoal.units import MIB

Action = Callable[[], object]


@dataclass
class Batch:
    """Calls that run back to back, each on buffers of its own."""

    calls: Sequence[Action]
    refill: Action
    is_correct: Callable[[], bool]
    barrier: Action


def batch_length(nbytes: int) -> int:
    return min(max(8 * MIB // nbytes, 1), 50)


def _run(batch: Batch) -> float:
    batch.refill()
    # Two barriers: the first absorbs the wake-up after another contender's turn.
    batch.barrier()
    batch.barrier()
    start = time.perf_counter()
    for call in batch.calls:
        call()
    seconds = (time.perf_counter() - start) / len(batch.calls)
    batch.barrier()
    if not batch.is_correct():
        raise SystemExit("a result was wrong")
    return seconds


def slowest_rank(values: object) -> torch.Tensor:
    worst = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return worst


def race(batches: dict[str, Batch], seconds: float = 2.0) -> dict[str, float]:
    """Each contender's median time per call, where a round counts with its slowest rank."""
    start = time.perf_counter()
    for batch in batches.values():
        _run(batch)
    count = min(max(int(seconds / slowest_rank(time.perf_counter() - start)), 11), 101)
    rounds = slowest_rank([[_run(batch) for batch in batches.values()] for _ in range(count)])
    return {name: statistics.median(times) for name, times in zip(batches, rounds.T.tolist(), strict=True)}


def say(text: str = "") -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def heading(title: str, columns: Sequence[str]) -> None:
    say(f"\n{title}\n")
    row(columns)
    row(["---"] * len(columns))


def row(cells: Iterable[str]) -> None:
    say("| " + " | ".join(cells) + " |")


def ratio(value: float, target: float | None = None) -> str:
    return f"{value:.3g}x" + (f" (MISSES {target:g}x)" if target and value < target else "")
