"""Random work for the ranks of a job. All draw the same choices from one seed, and check every result."""

import random
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.tensor  # or the first assert_close would, for seconds that count as a death unnoticed

from shoal import ep
from shoal.bench._call_task import CallSpec
from shoal.bench.ranks._buffers import Buffers
from shoal.bench.ranks._torch_driver import call_of, wait_for_all
from shoal.ops import ELEMENT_BYTES, IN_BLOCKS, OPERATIONS, REDUCING
from shoal.p2p import Agent
from support.experts import Case, assert_rounded

PAGE, PAGES = 4096, 512
MAX_GROUPS = 4


class Work:
    def __init__(self, place, seed):
        self.rank, self.size, self.random = place.rank, place.size, random.Random(seed)
        self.everyone = list(range(place.size))
        self.groups = [(self.everyone, dist.group.WORLD)]
        self.agent, self.dispatchers = Agent(f"rank {place.rank}", timeout=30), {}
        self.done = 0

    def create_group(self):
        if len(self.groups) > MAX_GROUPS:
            return self.destroy_group()
        members = sorted(self.random.sample(self.everyone, self.random.randint(2, self.size)))
        return self.groups.append((members, dist.new_group(members)))

    def destroy_group(self):
        if len(self.groups) > 1:
            members, group = self.groups.pop(self.random.randrange(1, len(self.groups)))
            if self.rank in members:
                dist.destroy_process_group(group)

    def _draw_call(self):
        pick = self.random
        (members, group), operation = pick.choice(self.groups), pick.choice(list(OPERATIONS))
        dtype = pick.choice(["float32", "bfloat16", "float16", "float64", "int8", "int64"])
        grain = ELEMENT_BYTES[dtype] * (len(members) if operation in IN_BLOCKS else 1)
        size = max(int(2 ** pick.uniform(0, 23.5)) // grain, 1) * grain
        reduction = pick.choice(["sum", "sum", "max", "min", "product"]) if operation in REDUCING else ""
        traffic, seed = (
            CallSpec(operation, dtype, size, reduction, pick.randrange(len(members))),
            pick.getrandbits(30),
        )
        if self.rank not in members:
            return None
        buffers = Buffers(traffic, members.index(self.rank), len(members), seed, 1, torch.device("cpu"))
        buffers.fill(0)
        return call_of(group, buffers, 0), buffers

    def collectives(self):
        """One by itself, or several under way at once."""
        count = self.random.choice([1, 1, 2, 5])
        calls = list(filter(None, [self._draw_call() for _ in range(count)]))
        for work in [call(async_op=count > 1) for call, _ in calls]:
            wait_for_all(work if isinstance(work, list) else [work] if work else [])
        for _, buffers in calls:
            assert not (error := buffers.first_error()), f"{buffers.call}: {error}"

    def transfers(self):
        """Each rank reads scattered pages from its neighbour, and writes them back elsewhere."""
        seed, count = self.random.getrandbits(30), self.random.choice([1, 7, PAGES])
        pages_of = partial(np.random.default_rng, seed)
        shared, picked = (
            pages_of().integers(0, 256, (PAGES, PAGE), np.uint8),
            pages_of().permutation(PAGES)[:count],
        )
        following = (self.rank + 1) % self.size
        source, target, landing = shared ^ self.rank, np.zeros_like(shared), np.zeros((count, PAGE), np.uint8)
        regions = [
            self.agent.register(source, "source"),
            self.agent.register(target, "target", writable=True),
        ]
        regions.append(local := self.agent.register(landing))
        cards = [None] * self.size
        dist.all_gather_object(cards, self.agent.metadata())
        peer = self.agent.add_peer(cards[following])
        self.agent.read(local.split(PAGE), peer["source"].split(PAGE)[picked]).wait()
        assert (landing == shared[picked] ^ following).all()
        self.agent.write(local.split(PAGE), peer["target"].split(PAGE)[picked]).wait()
        dist.barrier()
        assert (target[picked] == source[picked]).all()
        assert not np.delete(target, picked, 0).any()
        self.agent.deregister(*regions)
        if self.random.random() < 0.3:
            self.agent.remove_peer(peer)

    def experts(self):
        case = Case.draw(self.random.getrandbits(30), self.size)
        if case.num_experts not in self.dispatchers:
            self.dispatchers[case.num_experts] = ep.Dispatcher(case.num_experts)
        dispatcher = self.dispatchers[case.num_experts]
        got = dispatcher.dispatch(
            *(each[self.rank] for each in (case.x, case.experts, case.weights)), grouped=True
        )
        rows = got.x * 2 ** ((got.experts[:, None] + dispatcher.local_experts.start) % 3)
        assert_rounded(dispatcher.combine(rows, got.routing, got.weights).x, case.layer(self.rank), 3)

    def step(self, changes_groups=True):
        kinds = [self.collectives, self.transfers, self.experts, self.create_group, self.destroy_group]
        self.random.choices(kinds, [40, 3, 3, 2 * changes_groups, 2 * changes_groups])[0]()
        self.done += 1

    def come_to_rest(self):
        while len(self.groups) > 1:
            self.destroy_group()
        self.dispatchers.clear()
        dist.barrier()
