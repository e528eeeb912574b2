"""Measures one-sided reads and writes. A timed call selects prepared blocks, starts the transfer, and waits."""

from dataclasses import replace
from functools import partial

import numpy as np

from shoal.bench.kinds.transfer._plan import TransferTask
from shoal.bench.ranks._buffers import Buffers
from shoal.bench.ranks._call_measurer import CallMeasurer
from shoal.bench.ranks._driver import BoundCalls
from shoal.bench.ranks._timer import Call, do_nothing
from shoal.device import finish_queued_work
from shoal.p2p import Agent, Blocks


class TransferMeasurer(CallMeasurer):
    task: TransferTask
    shared: Buffers

    def allocate(self) -> Buffers:
        # A transfer is filled and verified as a broadcast from the side that has the data.
        call = replace(self.task.call, operation="broadcast", root=int(self.task.call.operation == "read"))
        return self.context.new_buffers(call, self.members, self.task.buffer_copies, self.device)

    def _store_key(self, rank: int) -> str:
        return f"transfer/{self.context.task_index}/{rank}"

    def _publish_memory(self) -> None:
        context = self.context
        self._agent = self.cleanup.enter_context(Agent(f"rank {context.rank}", timeout=context.timeout))
        for copy in self.shared.outputs:
            self._agent.register(copy, writable=True)
        context.store.set(self._store_key(context.rank), self._agent.metadata())  # type: ignore[arg-type]

    def bind(self) -> None:
        initiator, target = self.members
        block_bytes, move = self.task.block_bytes, getattr(self._agent, self.task.call.operation)
        order = np.random.default_rng(0).permutation(self.task.call.size_bytes // block_bytes)

        def transfer(local: Blocks, remote: Blocks) -> None:
            if len(order) > 1:
                local, remote = local[order], remote[order]
            move(local, remote).wait()

        calls: list[Call] = [do_nothing] * len(self.shared.outputs)
        if self.context.rank == initiator:
            peer = self._agent.add_peer(self.context.store.get(self._store_key(target)))
            self.algorithm = f"{peer.link}, {peer.why}"
            calls = [
                partial(transfer, region.split(block_bytes), peer[name].split(block_bytes))
                for name, region in self._agent.regions.items()
            ]
        self.bound = BoundCalls(calls, barrier=do_nothing, upload=partial(finish_queued_work, self.device))

    def prepare(self) -> None:
        self.on_all_ranks(self._publish_memory)
        super().prepare()
