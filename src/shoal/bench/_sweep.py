"""One rank's part of an all_reduce sweep over sizes and backends.

Backends take turns within every round, so that a noisy moment hits them alike. A round times several calls back
to back, each on a buffer of its own, and checks them all afterwards. Its time is the slowest rank's.
"""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from shoal.units import KIB, MIB

SIZES = (8, 128, KIB, 8 * KIB, 32 * KIB, 256 * KIB, MIB, 16 * MIB, 128 * MIB)
TIMEOUT = timedelta(seconds=120)
_SECONDS_PER_SIZE = 0.8
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 100
_PERIOD = 251


@dataclass(frozen=True)
class Measurement:
    nbytes: int
    seconds: dict[str, float]  # the median per call, by backend
    wrong: list[str]  # the backends that gave a wrong result


class Buffers:
    """Inputs that depend on rank, position and round. They are small integers, so their sums are exact."""

    def __init__(self, nbytes: int, rank: int, ranks: int) -> None:
        count = nbytes // 4
        calls = min(max(MIB // nbytes, 1), 32)
        self._rank, self._ranks = rank, ranks
        self._all = torch.empty(calls * count)
        self._expected = torch.empty_like(self._all)
        self._pattern = torch.arange(_PERIOD, dtype=torch.float32).repeat(len(self._all) // _PERIOD + 2)
        self._round = 0
        self.each = self._all.split(count)

    def _shifted_pattern(self) -> torch.Tensor:
        return self._pattern[self._round % _PERIOD :][: len(self._all)]

    def refill(self) -> None:
        self._round += 1
        torch.add(self._shifted_pattern(), self._rank % _PERIOD + 1, out=self._all)

    def hold_the_sum(self) -> bool:
        torch.mul(self._shifted_pattern(), self._ranks, out=self._expected)
        self._expected += sum(rank % _PERIOD + 1 for rank in range(self._ranks))
        return bool((self._all.numpy() == self._expected.numpy()).all())


def _run_round(buffers: Buffers, group: dist.ProcessGroup) -> list[float]:
    """Seconds per call, and 1 if a result was wrong."""
    buffers.refill()
    dist.barrier(group)
    start = time.perf_counter()
    for buffer in buffers.each:
        dist.all_reduce(buffer, group=group)
    seconds = (time.perf_counter() - start) / len(buffers.each)
    dist.barrier(group)  # so that checking takes no core or memory bandwidth from a slower rank
    return [seconds, not buffers.hold_the_sum()]


def _worst_of_ranks(values: object) -> torch.Tensor:
    worst = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return worst


def measure(nbytes: int, groups: dict[str, dist.ProcessGroup]) -> Measurement:
    buffers = Buffers(nbytes, dist.get_rank(), dist.get_world_size())
    start = time.perf_counter()
    rounds = [[_run_round(buffers, group) for group in groups.values()]]  # a warm-up: checked, but not timed
    affordable = _SECONDS_PER_SIZE / float(_worst_of_ranks(time.perf_counter() - start))
    for _ in range(min(max(int(affordable), _FEWEST_ROUNDS), _MOST_ROUNDS)):
        rounds.append([_run_round(buffers, group) for group in groups.values()])
    seconds, wrong = _worst_of_ranks(rounds).permute(2, 1, 0).tolist()
    return Measurement(
        nbytes,
        {name: statistics.median(times[1:]) for name, times in zip(groups, seconds, strict=True)},
        [name for name, flags in zip(groups, wrong, strict=True) if any(flags)],
    )


def sweep(store: dist.Store, rank: int, ranks: int, backends: Sequence[str]) -> Iterator[Measurement]:
    torch.set_num_threads(1)
    dist.init_process_group(backends[0], store=store, rank=rank, world_size=ranks, timeout=TIMEOUT)
    groups = {name: dist.new_group(backend=name, timeout=TIMEOUT) for name in backends}
    for nbytes in SIZES:
        yield measure(nbytes, groups)
    dist.barrier()
    dist.destroy_process_group()
