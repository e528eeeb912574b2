"""The engines that transfers.py compares, each used in the fastest known way. As a script, it is one side."""

import json
import os
import statistics
import sys
import time
import zlib
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

SIZE = 256 << 20
Move = Callable[[], object]


class Shoal:
    def __init__(self, role: str, memory: np.ndarray) -> None:
        from shoal.p2p import Agent

        self.agent = Agent(role)
        self.region = self.agent.register(memory, "memory", writable=True)
        self.metadata = self.agent.metadata().hex()

    def connect(self, metadata: str, address: int) -> None:
        self.theirs = self.agent.add_peer(bytes.fromhex(metadata))["memory"]

    def plan(self, operation: str, length: int, here: np.ndarray, there: np.ndarray) -> Move:
        start = getattr(self.agent, operation)
        local, remote = self.region.split(length), self.theirs.split(length)
        if len(here) > 1:
            return lambda: start(local[here], remote[there]).wait()
        local, remote = local[here], remote[there]
        return lambda: start(local, remote).wait()


class Nixl:
    module = "nixl_cu12._api"

    def __init__(self, role: str, memory: np.ndarray) -> None:
        api = import_module(self.module)
        # An initiator that polls needs no progress thread, which would spin on its core.
        spins = role == "target" or "NIXL_DEFAULTS" in os.environ
        self.agent = api.nixl_agent(role, api.nixl_agent_config(enable_prog_thread=spins))
        self.address = memory.ctypes.data
        self.agent.register_memory([(self.address, SIZE, 0, "")], "DRAM")
        self.metadata = self.agent.get_agent_metadata().hex()

    def connect(self, metadata: str, address: int) -> None:
        self.peer, self.their_address = self.agent.add_remote_agent(bytes.fromhex(metadata)), address

    def plan(self, operation: str, length: int, here: np.ndarray, there: np.ndarray) -> Move:
        agent, offsets = self.agent, np.arange(0, SIZE, length)
        local, remote = (
            agent.prep_xfer_dlist(
                name,
                np.stack([base + offsets, 0 * offsets + length, 0 * offsets], 1).astype(np.uint64),
                "DRAM",
            )
            for name, base in (("NIXL_INIT_AGENT", self.address), (self.peer, self.their_address))
        )

        def make() -> Any:
            return agent.make_prepped_xfer(operation.upper(), local, here, remote, there)

        def post(handle: Any) -> None:
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)

        if len(here) > 1:
            return lambda: post(make())
        handle = make()
        return lambda: post(handle)


class ShoalAsNixl(Nixl):
    module = "shoal.compat.nixl"


class Mooncake:
    def __init__(self, role: str, memory: np.ndarray) -> None:
        self.engine = import_module("mooncake.engine").TransferEngine()
        self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
        self.address = memory.ctypes.data
        self.engine.register_memory(self.address, SIZE)
        self.metadata = f"127.0.0.1:{self.engine.get_rpc_port()}"

    def connect(self, metadata: str, address: int) -> None:
        self.peer, self.their_address = metadata, address

    def plan(self, operation: str, length: int, here: np.ndarray, there: np.ndarray) -> Move:
        local, remote = (
            (base + length * pages.astype(np.int64)).tolist()
            for base, pages in ((self.address, here), (self.their_address, there))
        )
        if len(here) > 1:
            batch, lengths = getattr(self.engine, f"batch_transfer_sync_{operation}"), [length] * len(here)
            return lambda: batch(self.peer, local, remote, lengths)
        single = getattr(self.engine, f"transfer_sync_{operation}")
        return lambda: single(self.peer, local[0], remote[0], length)


class Side:
    """Its methods are what transfers.py may ask for."""

    def __init__(self, engine: str, role: str) -> None:
        self.memory = np.ones(SIZE, np.uint8)
        self.noise = np.random.default_rng(0).integers(0, 1 << 62, SIZE // 8)
        self.engine = globals()[engine](role, self.memory)
        self.plans: dict[object, Move] = {}

    def _pages(self, length: int, count: int, side: int) -> np.ndarray:
        """Shuffled, and no two side by side."""
        return 2 * np.random.default_rng(side).permutation(max(SIZE // length // 2, 1))[:count].astype(
            np.int32
        )

    def metadata(self) -> tuple[str, int]:
        return self.engine.metadata, self.memory.ctypes.data

    def connect(self, metadata: str, address: int) -> None:
        self.engine.connect(metadata, address)

    def fill(self, seed: int) -> None:
        np.bitwise_xor(self.noise, seed * 0x01010101010101, out=self.memory.view(np.int64))

    def checksum(self, length: int, count: int, side: int) -> int:
        checksum = 0
        for page in self._pages(length, count, side).tolist():
            checksum = zlib.crc32(self.memory[page * length : (page + 1) * length], checksum)
        return checksum

    def time(self, operation: str, length: int, count: int, repeats: int, pause: float) -> float:
        if (key := (operation, length, count)) not in self.plans:
            self.plans[key] = self.engine.plan(
                operation, length, self._pages(length, count, 0), self._pages(length, count, 1)
            )
        move, times = self.plans[key], []
        for _ in range(repeats):
            if pause:
                time.sleep(pause)
            start = time.perf_counter()
            move()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    def cpu_share(self, seconds: float) -> float:
        used = time.process_time()
        time.sleep(seconds)
        return (time.process_time() - used) / seconds


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    side = Side(*sys.argv[1:])
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(side, method)(*arguments)), file=answers, flush=True)
