"""Measures one-sided reads and writes. A call picks its blocks from prepared lists, starts, and waits."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np

from shoal._devices import finish_queued_work
from shoal.bench._memory import calls_in_a_round
from shoal.bench._tasks import Outcome, TransferTask
from shoal.bench.ranks._buffers import Buffers
from shoal.bench.ranks._calls import CallContender, allocate_buffers
from shoal.bench.ranks._driver import Calls
from shoal.bench.ranks._rounds import race
from shoal.bench.ranks._session import Session
from shoal.p2p import Agent, Blocks


def _nothing() -> None:
    pass


class _Transfers(CallContender):
    def __init__(
        self, session: Session, task: TransferTask, members: list[int], buffers: Buffers, agent: Agent
    ) -> None:
        super().__init__(session, task, "shoal", members, buffers)
        self._agent, self._own, self._block_bytes = agent, buffers, task.block_bytes
        self._order = np.random.default_rng(0).permutation(task.traffic.size_bytes // task.block_bytes)
        self._move = getattr(agent, task.traffic.operation)

    def _key(self, rank: int) -> str:
        return f"transfer/{self._session.serial}/{rank}"

    def _publish(self) -> None:
        for copy in self._own.outputs:
            self._agent.register(copy, writable=True)
        self._session.store.set(self._key(self._session.rank), self._agent.metadata())  # type: ignore[arg-type]

    def _call(self, local: Blocks, remote: Blocks) -> None:
        if len(self._order) > 1:
            local, remote = local[self._order], remote[self._order]
        self._move(local, remote).wait()

    def _bind(self) -> None:
        initiator, target = self._members
        each = [_nothing] * len(self._own.outputs)
        if self._session.rank == initiator:
            peer = self._agent.add_peer(self._session.store.get(self._key(target)))
            self._algorithm = f"{peer.link}, {peer.why}"
            each = [
                partial(self._call, region.split(self._block_bytes), peer[name].split(self._block_bytes))
                for name, region in self._agent.regions.items()
            ]
        self._calls = Calls(list(each), _nothing, upload=partial(finish_queued_work, self._own.device))

    def prepare(self) -> None:
        self._session.together(self._publish)
        super().prepare()


def measure_transfers(session: Session, task: TransferTask) -> list[Outcome]:
    members = task.placement.members(session.rank, session.topology)
    # To the buffers, it is a broadcast from the side that has the data.
    as_broadcast = replace(task.traffic, operation="broadcast", root=int(task.traffic.operation == "read"))

    with ExitStack() as agents:

        def enter(_: Sequence[str]) -> list[_Transfers]:
            buffers = session.together(
                partial(allocate_buffers, session, replace(task, traffic=as_broadcast), members)
            )
            agent = session.together(
                lambda: agents.enter_context(Agent(f"rank {session.rank}", timeout=session.timeout))
            )
            return [_Transfers(session, task, members, buffers, agent)]

        return race(session, task, calls_in_a_round(task), enter)
