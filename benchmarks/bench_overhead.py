"""Measures the overhead that `shoal bench` adds to a timed call, against a bare loop over the same buffers."""

import statistics
import time

import torch
import torch.distributed as dist
from harness import heading, row

from shoal.bench._call_task import CallSpec
from shoal.bench.ranks._buffers import Buffers
from shoal.bench.ranks._timer import time_each
from shoal.bench.ranks._torch_driver import call_of

CALLS, ROUNDS = 32, 3000
CPU = torch.device("cpu")


def compare(group: dist.ProcessGroup) -> tuple[float, float, float]:
    """Returns the median seconds per call of the bare loop, of `shoal bench`, and of their difference."""
    buffers = Buffers(CallSpec("all_reduce", "float32", 8, "sum"), group.rank(), group.size(), 1, CALLS, CPU)
    calls = [call_of(group, buffers, copy) for copy in range(CALLS)]
    all_reduce, tensors, op = dist.all_reduce, buffers.outputs, dist.ReduceOp.SUM

    def bare() -> float:
        dist.barrier(group)
        start = time.perf_counter()
        for tensor in tensors:
            all_reduce(tensor, op, group)
        return time.perf_counter() - start

    def harness() -> float:
        return sum(time_each(calls, CPU, lambda: dist.barrier(group)))

    times: dict[object, list[float]] = {bare: [], harness: []}
    for number in range(ROUNDS):
        for loop in (bare, harness) if number % 2 else (harness, bare):
            buffers.fill(number * CALLS)
            dist.barrier(group)
            times[loop].append(loop() / CALLS)
            if buffers.first_error():
                raise SystemExit("a result was wrong")
    differences = [ours - theirs for ours, theirs in zip(times[harness], times[bare], strict=True)]
    return statistics.median(times[bare]), statistics.median(times[harness]), statistics.median(differences)


def main() -> None:
    dist.init_process_group("shoal")
    alone, _ = dist.new_subgroups(1)
    heading("An all_reduce of 8 B on shoal", ["ranks", "bare loop", "shoal bench", "added"])
    for group in (alone, dist.group.WORLD):
        row([str(group.size()), *(f"{seconds * 1e6:.2f} us" for seconds in compare(group))])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
