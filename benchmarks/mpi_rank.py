"""One rank of beside_mpi.py. It times Shoal and one MPI in turn, and rank 0 prints a line of JSON for each cell."""

import json
import sys
from functools import partial

import torch
import torch.distributed as dist
from cases import Case
from harness import Action, race, say
from mpi4py import MPI
from torch import Tensor

import shoal
from shoal.units import MIB

WORLD = MPI.COMM_WORLD
OTHER = WORLD.rank ^ 1


def mpi_call(case: Case, output_tensor: Tensor, input_tensor: Tensor) -> Action:
    output, input = output_tensor.numpy(), input_tensor.numpy()
    is_root = WORLD.rank == 0
    return {
        "all_reduce": partial(WORLD.Allreduce, MPI.IN_PLACE, output),
        "reduce": partial(WORLD.Reduce, *((MPI.IN_PLACE, output) if is_root else (output, None))),
        "broadcast": partial(WORLD.Bcast, output),
        "all_gather": partial(WORLD.Allgather, input, output),
        "reduce_scatter": partial(WORLD.Reduce_scatter_block, input, output),
        "all_to_all": partial(WORLD.Alltoall, input, output),
        "gather": partial(WORLD.Gather, input, output if is_root else None),
        "ping_pong": case.ping_pong(partial(WORLD.Send, input, OTHER), partial(WORLD.Recv, output, OTHER)),
    }[case.operation]


def communicator_call(
    comm: shoal.Communicator, case: Case, output_tensor: Tensor, input_tensor: Tensor
) -> Action:
    output, input = output_tensor.numpy(), input_tensor.numpy()
    return {
        "all_reduce": partial(comm.all_reduce, output),
        "reduce": partial(comm.reduce, output, 0),
        "broadcast": partial(comm.broadcast, output, 0),
        "all_gather": partial(comm.all_gather, output, input),
        "reduce_scatter": partial(comm.reduce_scatter, output, input),
        "all_to_all": partial(comm.all_to_all, output, input),
        "gather": partial(comm.gather, output if comm.rank == 0 else None, input, 0),
        "ping_pong": case.ping_pong(partial(comm.send, input, OTHER), partial(comm.recv, output, OTHER)),
    }[case.operation]


def main(store_path: str, cells: list[tuple[str, int]], contenders: list[str]) -> None:
    store = dist.FileStore(store_path, WORLD.size)
    dist.init_process_group("shoal", store=store, rank=WORLD.rank, world_size=WORLD.size)
    communicator = shoal.Communicator(store, WORLD.rank, WORLD.size)
    gloo = dist.new_group(backend="gloo") if "gloo" in contenders else None
    for operation, nbytes in cells:
        # A barrier before every call keeps a root from running ahead.
        case = Case(
            operation, nbytes, torch.float32, repeats=20 if nbytes <= MIB else 3 if nbytes <= 16 * MIB else 1
        )
        batches = {
            "torch": case.on(dist.group.WORLD),
            "mpi": case.batch(partial(mpi_call, case), WORLD.Barrier),
            "communicator": case.batch(partial(communicator_call, communicator, case), communicator.barrier),
            "gloo": case.on(gloo),
        }
        say(json.dumps(race({name: batches[name] for name in contenders}, seconds=0.3, min_rounds=7)))
    communicator.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], *json.loads(sys.argv[2]))
