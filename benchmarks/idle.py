"""The CPU that a group uses while it has nothing to do, and while it waits. Run it under torchrun."""

import time

import torch
import torch.distributed as dist
from harness import Action, heading, row, slowest_rank

SECONDS = 5


def report(state: str, action: Action) -> None:
    start, used = time.perf_counter(), time.process_time()
    action()
    percent = float(slowest_rank((time.process_time() - used) / (time.perf_counter() - start) * 100))
    row([state, f"{percent:.2f}%" + (" (MISSES 1%)" if percent >= 1 else "")])


def main() -> None:
    dist.init_process_group("shoal")
    rank = dist.get_rank()
    dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().wait()
    heading("CPU use of the busier rank's whole process", ["state", "share of a core"])
    report("idle", lambda: time.sleep(SECONDS))
    report("waiting for a late rank", lambda: (time.sleep(SECONDS * rank), dist.barrier()))
    arrival = dist.irecv(torch.empty(1), 1 - rank)
    report("idle with a recv posted", lambda: time.sleep(SECONDS))
    dist.send(torch.ones(1), 1 - rank)
    arrival.wait()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
