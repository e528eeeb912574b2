"""What the recorder adds to a call and to a DDP step. Run it under torchrun.

A traced and an untraced copy of each rank take turns, since the recorder cannot be taken out of a process.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from training import BATCH, LAYERS, TOKENS, WIDTH, Block

from shoal.trace import open_trace
from shoal.units import format_seconds

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
CALLS, CALL_ROUNDS, STEP_ROUNDS = 200, 101, 301


def calls(group: dist.ProcessGroup) -> dict[str, Callable[[], object]]:
    tensor, other = torch.ones(2), torch.ones(2)
    return {
        "all_reduce": lambda: dist.all_reduce(tensor, group=group),
        "all_reduce, async, and its wait": lambda: dist.all_reduce(tensor, group=group, async_op=True).wait(),
        "broadcast": lambda: dist.broadcast(tensor, 0, group),
        "all_gather": lambda: dist.all_gather([other], tensor, group),
        "barrier": lambda: dist.barrier(group),
        "all_reduce from C++": lambda: torch.ops._c10d_functional.wait_tensor(
            torch.ops._c10d_functional.all_reduce_(tensor, "sum", group.group_name)
        ),
    }


def ddp_step(group: dist.ProcessGroup) -> Callable[[], float]:
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(*(Block() for _ in range(LAYERS))), process_group=group
    )
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(BATCH, TOKENS, WIDTH) + RANK

    def step() -> float:
        optimizer.zero_grad()
        (loss := model(inputs).square().mean()).backward()
        optimizer.step()
        return loss.item()

    return step


def serve(pipe: Connection, folder: str, store: str) -> None:
    os.environ["SHOAL_TRACE"] = folder
    dist.init_process_group("gloo", store=dist.FileStore(store, SIZE), rank=RANK, world_size=SIZE)
    groups = {backend: dist.new_group(backend=backend) for backend in ("gloo", "shoal")}
    if SIZE == 1:
        cases = {
            (name, backend): call for backend, group in groups.items() for name, call in calls(group).items()
        }
    else:
        cases = {("DDP step", backend): ddp_step(group) for backend, group in groups.items()}
    pipe.send(list(cases))
    count = CALLS if SIZE == 1 else 1
    while case := pipe.recv():
        dist.barrier(groups["shoal"])
        start = time.perf_counter()
        for _ in range(count):
            result = cases[case]()
        pipe.send(((time.perf_counter() - start) / count, repr(result)))


def main(store: str) -> None:
    fork, pipes = multiprocessing.get_context("fork"), []
    with tempfile.TemporaryDirectory() as folder:
        for index, trace in enumerate(("", folder)):
            near, far = fork.Pipe()
            fork.Process(target=serve, args=(far, trace, f"{store}{index}"), daemon=True).start()
            far.close()
            pipes.append(near)
        cases, _ = (pipe.recv() for pipe in pipes)
        lines = [
            f"\nRecording, {SIZE} ranks\n",
            "| | backend | untraced | added | share |",
            "|---|---|---|---|---|",
        ]
        for case in cases:
            rounds = []
            for number in range(CALL_ROUNDS if SIZE == 1 else STEP_ROUNDS):
                answers = {}
                for index in (number % 2, 1 - number % 2):
                    pipes[index].send(case)
                    answers[index] = pipes[index].recv()
                if answers[0][1] != answers[1][1]:
                    sys.exit("the results differ")
                rounds.append((answers[0][0], answers[1][0] - answers[0][0]))
            bare, added = map(statistics.median, zip(*rounds, strict=True))
            lines.append(
                f"| {' | '.join(case)} | {format_seconds(bare)} | {added * 1e6:.3g} us | {added / bare:.2%} |"
            )
        if (rank := open_trace([Path(folder)]).ranks[RANK]).status.stopped or len(rank.events) < STEP_ROUNDS:
            sys.exit("the calls were not recorded")
        for pipe in pipes:
            pipe.send(None)
        for process in fork.active_children():
            process.join()
    if RANK == 0:
        print("\n".join(lines))


if __name__ == "__main__":
    main(sys.argv[1])
