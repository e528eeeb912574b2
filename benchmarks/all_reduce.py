"""all_reduce on 2 ranks of one host, beside gloo, Open MPI and memcpy. Run it under mpirun."""

import statistics
import sys
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from cases import Case
from harness import Batch, heading, race, ratio, row, say
from mpi4py import MPI

import shoal
from shoal.units import KIB, MIB, format_seconds, format_size

SIZES = (8, 128, KIB, 8 * KIB, 32 * KIB, 128 * KIB, MIB, 4 * MIB, 16 * MIB, 128 * MIB)
GLOO_TARGETS = {MIB: 10, 16 * MIB: 5, 128 * MIB: 5} | {size: 25 for size in SIZES if size <= 32 * KIB}


def memcpy_batch(nbytes: int) -> Batch:
    """On rank 0 alone, with the other core idle: the fastest that a copy gets."""
    count = nbytes if dist.get_rank() == 0 else 1
    source, copy = torch.ones(count, dtype=torch.uint8).numpy(), torch.zeros(count, dtype=torch.uint8).numpy()
    return Batch(
        [partial(np.copyto, copy, source)], partial(copy.fill, 0), lambda: bool(copy.all()), dist.barrier
    )


def main(store_path: str) -> None:
    world = MPI.COMM_WORLD
    store = dist.FileStore(store_path, world.size)
    dist.init_process_group("shoal", store=store, rank=world.rank, world_size=world.size)
    gloo = dist.new_group(backend="gloo")
    communicator = shoal.Communicator(store, world.rank, world.size)

    for dtype in (torch.float32, torch.bfloat16):
        columns = [
            "size",
            "Shoal",
            "gloo",
            "Open MPI",
            "vs gloo",
            "vs Open MPI",
            "Communicator",
            "vs Open MPI",
        ]
        heading(f"all_reduce, {str(dtype).removeprefix('torch.')}, {world.size} ranks", columns)
        over_mpi = []
        for nbytes in SIZES:
            case = Case("all_reduce", nbytes, dtype)
            # MPI and NumPy have no bfloat16, so they get float32 of as many bytes.
            plain = case if dtype == torch.float32 else Case("all_reduce", nbytes, torch.float32)
            batches = {
                "shoal": case.on(dist.group.WORLD),
                "gloo": case.on(gloo),
                "mpi": plain.batch(
                    lambda t, _: partial(world.Allreduce, MPI.IN_PLACE, t.numpy()), world.Barrier
                ),
            }
            if plain is case:
                batches["direct"] = case.batch(
                    lambda t, _: partial(communicator.all_reduce, t.numpy()), communicator.barrier
                )
            if nbytes == SIZES[-1]:
                batches["memcpy"] = memcpy_batch(nbytes)
            seconds = race(batches)
            if nbytes >= 32 * KIB:
                over_mpi.append(seconds["mpi"] / seconds["shoal"])
            direct = seconds.get("direct")
            row(
                [
                    format_size(nbytes),
                    *(format_seconds(seconds[name]) for name in ("shoal", "gloo", "mpi")),
                    ratio(seconds["gloo"] / seconds["shoal"], GLOO_TARGETS.get(nbytes)),
                    ratio(seconds["mpi"] / seconds["shoal"], 1 if nbytes >= 32 * KIB else None),
                    format_seconds(direct) if direct else "",
                    ratio(seconds["mpi"] / direct, 1) if direct else "",
                ]
            )
        say(
            f"\nFrom 32 KiB, the geometric mean over Open MPI is {ratio(statistics.geometric_mean(over_mpi), 1.5)}."
        )
        copies = seconds["shoal"] / seconds["memcpy"]
        say(
            f"128 MiB takes {copies:.3g} times one memcpy ({format_seconds(seconds['memcpy'])})"
            + (" (MISSES 1.5)." if copies > 1.5 else ".")
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
