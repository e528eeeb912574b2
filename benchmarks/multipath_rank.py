"""One rank of multipath.py. Rank 0 prints its times as JSON."""

import json
import sys
import time

import torch
import torch.distributed as dist
from harness import Batch, batch_length, race

from shoal.units import MIB


def all_reduces(group: dist.ProcessGroup, nbytes: int) -> Batch:
    pattern = torch.arange(nbytes // 4, dtype=torch.float32) % 1000
    own, right = pattern + dist.get_rank(), 2 * pattern + 1
    tensors = [own.clone() for _ in range(batch_length(nbytes))]
    return Batch(
        [lambda tensor=tensor: dist.all_reduce(tensor, group=group) for tensor in tensors],
        lambda: [tensor.copy_(own) for tensor in tensors],
        lambda: all(torch.equal(tensor, right) for tensor in tensors),
        lambda: dist.barrier(group),
    )


def gathers() -> Batch:
    pattern = torch.arange(MIB, dtype=torch.int32)
    own = pattern + dist.get_rank()
    blocks = [own.clone() for _ in range(dist.get_world_size())] if dist.get_rank() == 0 else []
    return Batch(
        [lambda: dist.gather(own, blocks or None)],
        lambda: [block.zero_() for block in blocks],
        lambda: all(torch.equal(block, pattern + rank) for rank, block in enumerate(blocks)),
        dist.barrier,
    )


def series(seconds: float) -> list[tuple[float, float]]:
    """When each call began, and how long it took."""
    batch, times = all_reduces(dist.group.WORLD, 32 * MIB), []
    print("ready", flush=True)
    end, goes_on = time.time() + seconds, torch.ones(1)
    while goes_on.item():
        batch.refill()
        start = time.time()
        dist.broadcast(goes_on.fill_(start < end), 0)
        batch.calls[0]()
        times.append((start, time.time() - start))
        if not batch.is_correct():
            sys.exit("a result was wrong")
    return times


def main(store: str, rank: str, size: str, what: str, *more: str) -> None:
    dist.init_process_group("shoal", f"file://{store}", rank=int(rank), world_size=int(size))
    result: object
    if what == "race":
        groups = {backend: dist.new_group(backend=backend) for backend in more[1:]}
        result = race({name: all_reduces(group, int(more[0])) for name, group in groups.items()})
    else:
        result = race({"shoal": gathers()}) if what == "gather" else series(float(more[0]))
    dist.barrier()
    print(json.dumps(result), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
