"""The direct path beside staging, NCCL and a plain copy on the GPU. Run it under torchrun, with 2 ranks."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from harness import Batch, heading, race, ratio, row, say

from shoal.p2p import Agent
from shoal.units import KIB, MIB, format_seconds

BLOCKS, BLOCK = 4096, 32 * KIB
PATHS = ("direct", "staged")


def timed(call: Callable[[], object], refill: Callable[[], object], is_correct: Callable[[], bool]) -> Batch:
    """Each call is timed until the GPU has run it."""

    def barrier() -> None:
        torch.cuda.synchronize()
        dist.barrier()

    return Batch(
        [lambda: (call(), torch.cuda.synchronize())] * 4, refill, is_correct, barrier, one_by_one=True
    )


def plain_copy(nbytes: int) -> Batch:
    """Only rank 0 copies, so that it has the GPU to itself."""
    source, target = torch.ones(2, nbytes, dtype=torch.uint8, device="cuda")
    is_first = dist.get_rank() == 0
    return timed(
        lambda: is_first and target.copy_(source), target.zero_, lambda: bool(target.eq(is_first).all())
    )


def all_reduce(has_own_gpu: bool) -> None:
    groups = {"nccl": dist.new_group(backend="nccl")} if has_own_gpu else {}
    settings = {path: {"SHOAL_DEVICE_PATH": path} for path in PATHS}
    settings["direct, in one round"] = settings["direct"] | {"SHOAL_DEVICE_BUFFER_MIB": "256"}
    for name, variables in settings.items():
        with mock.patch.dict(os.environ, variables):
            groups[name] = dist.new_group(backend="shoal")
    tensor = torch.empty(64 * MIB // 4, device="cuda")
    refill, is_correct = partial(tensor.fill_, dist.get_rank() + 1), lambda: bool(tensor.eq(24).all())
    batches = {
        name: timed(partial(dist.all_reduce, tensor, group=group), refill, is_correct)
        for name, group in groups.items()
    }
    times = race(batches | {"copy": plain_copy(tensor.nbytes)})
    description = groups["direct"]._get_backend(tensor.device)._direct.description
    say(f"\nThe direct group's path is: {description}.")
    assert description.startswith("direct")
    heading("all_reduce of 64 MiB", ["path", "time", "vs staged", "of a plain copy's speed"])
    for name in groups:
        speed_up = ratio(times["staged"] / times[name], 10 * (name == "direct"))
        row([name, format_seconds(times[name]), speed_up, f"{times['copy'] / times[name]:.0%}"])


def scattered_blocks() -> None:
    rank, generator = dist.get_rank(), np.random.default_rng(0)
    here, there = generator.permutation(BLOCKS), generator.permutation(BLOCKS)
    values = torch.arange(BLOCKS, dtype=torch.int32, device="cuda")[:, None].repeat(1, BLOCK // 4)
    right, memory = torch.empty_like(values), values.clone()
    right[torch.from_numpy(here).cuda()] = values[torch.from_numpy(there).cuda()]
    with ExitStack() as stack:
        batches = {"copy": plain_copy(memory.nbytes)}
        for path in PATHS:
            with mock.patch.dict(os.environ, SHOAL_DEVICE_PATH=path):
                agent = stack.enter_context(Agent())
            region, metadata = agent.register(memory, "memory"), [b"", b""]
            dist.all_gather_object(metadata, agent.metadata())
            blocks = (
                region.split(BLOCK)[here],
                agent.add_peer(metadata[1 - rank])["memory"].split(BLOCK)[there],
            )
            batches[path] = timed(
                lambda agent=agent, blocks=blocks: rank or agent.read(*blocks).wait(),
                lambda: rank or memory.zero_(),
                lambda: memory.equal(values if rank else right),
            )
        times = race(batches)
    heading(f"Reading {BLOCKS} scattered blocks of 32 KiB", ["path", "time", "of a plain copy's speed"])
    for path in PATHS:
        row([path, format_seconds(times[path]), ratio(times["copy"] / times[path], 0.7 * (path == "direct"))])


def main() -> None:
    if not (gpus := torch.cuda.device_count()):
        sys.exit("this benchmark needs a GPU")
    dist.init_process_group("gloo")
    torch.cuda.set_device(dist.get_rank() % gpus)
    say(
        f"{torch.cuda.get_device_name()}: "
        + ("a GPU for each rank" if gpus > 1 else "the ranks share one GPU")
    )
    all_reduce(has_own_gpu=gpus > 1)
    scattered_blocks()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
