"""Random checked work on 4 ranks over every link, and then ranks killed at random moments.

Usage, with tests/ on the path: python -m soak.run [SECONDS [KILLS [SEED]]]
"""

import ctypes
import gc
import os
import random
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import shoal
from soak.traffic import Work
from support.ranks import DIED, FABRICS, LAYOUTS, job

RANKS = 4
LINKS = (*LAYOUTS, "two copies", "fabric tcp")
MIB = 1 << 20
# The core keeps up to 16 MiB of spare blocks for each thread, and fills those free lists as sizes come up.
MAX_GROWTH = 24 * MIB
SECONDS_TO_NOTICE = 2
_SET_CHILD_SUBREAPER = 36
_still_serving = []


class _Heap(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "arena a b c mapped d e used f g".split()]  # noqa: SIM905


def holdings():
    """Bytes that malloc has handed out, resident bytes, threads and descriptors."""
    gc.collect()
    libc, process = ctypes.CDLL(None), psutil.Process()
    libc.malloc_trim(0)
    libc.mallinfo2.restype = _Heap
    heap = libc.mallinfo2()
    return heap.used + heap.mapped, process.memory_info().rss, process.num_threads(), process.num_fds()


def _work_for(work, seconds):
    end, goes_on = time.monotonic() + seconds, torch.ones(1)
    while goes_on:
        for _ in range(10):
            work.step()
        dist.all_reduce(goes_on.fill_(time.monotonic() < end), dist.ReduceOp.MIN)
    work.come_to_rest()


def _endure(place, seconds, seed):
    place.init(timeout=30)
    dist.barrier(async_op=True).get_future().wait()  # starts the two completion threads
    dist.all_to_all_single(*torch.zeros(2, RANKS * MIB))  # opens the pipes that long messages use
    marks, steps = [], 0
    # The first part makes the connections, and fills the caches.
    for part, share in enumerate((0.3, 0.7)):
        work = Work(place, seed + part)
        _work_for(work, share * seconds)
        work.agent.close()
        steps, work = steps + work.done, None
        place.meet()
        time.sleep(0.2)
        marks.append(holdings())
        place.meet()
    dist.destroy_process_group()
    return steps, [after - before for before, after in zip(*marks, strict=True)]


def endure(link, seconds, seed):
    with job(_endure, RANKS, link) as ranks:
        results = ranks.call(seconds, seed, timeout=seconds + 90)
        assert ranks.finish() == [0] * RANKS, f"on {link}, the ranks do not end by themselves"
    heap, resident, threads, descriptors = map(max, zip(*(growth for _, growth in results), strict=True))
    print(
        f"{link:11}{results[0][0]:7} steps, all correct; growth on the worst rank: heap {heap / MIB:+.1f} MiB, "
        f"resident {resident / MIB:+.1f} MiB, {threads:+} threads, {descriptors:+} descriptors",
        flush=True,
    )
    # libfabric allocates large pools for each peer, whose pages come and go with their use.
    assert max(heap, 0 if link in FABRICS else resident) < MAX_GROWTH
    assert max(threads, descriptors) <= 0


def _until_one_dies(place, victim, delay, seed):
    """A death while a group is being formed shows only at the timeout, so the groups come first."""
    place.init(timeout=30)
    work = Work(place, seed)
    for _ in range(2):
        work.create_group()
    place.meet()
    if place.rank == victim:
        threading.Timer(delay, place.die).start()
    try:
        while True:
            work.step(changes_groups=False)
    except shoal.ShoalError as error:
        late = place.seconds_since_death()
        # As a job that ends would, for those who wait for this rank in a group without the victim.
        with suppress(shoal.ShoalError):
            dist.destroy_process_group()
        _still_serving.append(work.agent)
        return late, str(error)


def kill(rounds, seed):
    pick, slowest = random.Random(seed), 0
    for number in range(rounds):
        link, victim = LINKS[number % len(LINKS)], pick.randrange(RANKS)
        with job(_until_one_dies, RANKS, link) as ranks:
            results = ranks.call(victim, pick.uniform(0, 0.3), seed + number, timeout=60, may_die=[victim])
        survivors = dict(enumerate(results))
        assert survivors.pop(victim) == DIED
        # A group knows nothing of transfers, so a rank that leaves since one failed is named itself.
        causes = [victim, *(rank for rank, (_, error) in survivors.items() if "agent" in error)]
        for late, error in survivors.values():
            assert late < SECONDS_TO_NOTICE, f"round {number} on {link}: {late:.1f} s after the kill: {error}"
            named = [victim] if "agent" in error else causes
            assert any(f"rank {rank}" in error for rank in named), f"round {number} on {link}: {survivors}"
            slowest = max(slowest, late)
    print(
        f"{rounds} kills: every other rank raised and named the cause, the slowest after {slowest:.2f} s",
        flush=True,
    )


def main(seconds=420, kills=100, seed=0):
    before = set(Path("/dev/shm").iterdir())
    # So that what a rank leaves running becomes a child of this process.
    assert ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    for link in LINKS:
        endure(link, seconds / len(LINKS), seed)
    kill(kills, seed)
    assert not psutil.Process().children(recursive=True)
    assert set(Path("/dev/shm").iterdir()) <= before
    print("no process and no file is left")


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    main(*map(int, sys.argv[1:]))
