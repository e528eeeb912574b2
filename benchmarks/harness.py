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
    """Calls that run back to back, or, if `one_by_one`, each after a barrier and with a time of its own."""

    calls: Sequence[Action]
    refill: Action
    is_correct: Callable[[], bool]
    barrier: Action
    one_by_one: bool = False


def batch_length(nbytes: int) -> int:
    return min(max(8 * MIB // nbytes, 1), 50)


def _time(calls: Sequence[Action], barrier: Action) -> float:
    remaining, clock = iter(calls), time.perf_counter
    barrier()
    start = clock()
    for call in remaining:
        call()
    return (clock() - start) / len(calls)


def _run(batch: Batch) -> list[float]:
    batch.refill()
    batch.barrier()  # This one absorbs the wake-up after another contender's turn.
    parts = [[call] for call in batch.calls] if batch.one_by_one else [batch.calls]
    seconds = [_time(calls, batch.barrier) for calls in parts]
    batch.barrier()
    if not batch.is_correct():
        raise SystemExit("a result was wrong")
    return seconds


def slowest_rank(values: object) -> torch.Tensor:
    worst = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return worst


def race(batches: dict[str, Batch], seconds: float = 2.0, min_rounds: int = 11) -> dict[str, float]:
    """Each contender's median time per call, where every time is that of the slowest rank."""
    start = time.perf_counter()
    for batch in batches.values():
        _run(batch)
    count = min(max(int(seconds / slowest_rank(time.perf_counter() - start)), min_rounds), 101)
    rounds = slowest_rank([[_run(batch) for batch in batches.values()] for _ in range(count)])
    by_contender = rounds.transpose(0, 1).flatten(1).tolist()
    return {name: statistics.median(times) for name, times in zip(batches, by_contender, strict=True)}


def say(text: str = "") -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(text, flush=True)


def heading(title: str, columns: Sequence[str]) -> None:
    say(f"\n{title}\n")
    row(columns)
    row(["---"] * len(columns))


def row(cells: Iterable[str]) -> None:
    say("| " + " | ".join(cells) + " |")


def ratio(value: float, target: float | None = None) -> str:
    return f"{value:.3g}x" + (f" (MISSES {target:g}x)" if target and value < target else "")
