"""Collectives on NumPy arrays.

Run it with: torchrun --nproc-per-node 3 examples/numpy_ranks.py
"""

import numpy as np

import shoal

with shoal.Communicator() as world:
    values = np.full(4, world.rank + 1.0)
    world.all_reduce(values, "avg")

    ranks = np.empty(world.size, np.int64)
    request = world.all_gather(ranks, np.array([world.rank], np.int64), async_op=True)
    request.wait()

    if world.rank == 0:
        print(values, ranks)
