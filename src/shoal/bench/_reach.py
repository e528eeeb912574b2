"""Checks that ranks can exchange data."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shoal.comm import Communicator
from shoal.errors import ShoalError
from shoal.units import KIB

# Beyond this many ranks, connecting all pairs would be a load test of its own.
_MAX_FOR_ALL_PAIRS = 128
# Longer than any MTU, so that a path that drops full-sized packets shows.
_WORDS = 16 * KIB


class _MemoryStore(dict[str, bytes]):
    def set(self, key: str, value: bytes) -> None:
        self[key] = value


def _exchange_with_others(group: Communicator) -> None:
    distances = range(1, group.size)
    for distance in (d for d in distances if group.size <= _MAX_FOR_ALL_PAIRS or d.bit_count() == 1):
        source = (group.rank - distance) % group.size
        received = np.empty(_WORDS, np.int64)
        arrival = group.recv(received, source, async_op=True)
        group.send(np.arange(_WORDS) + group.rank, (group.rank + distance) % group.size)
        arrival.wait()
        if not np.array_equal(received, np.arange(_WORDS) + source):
            group.abort()
            raise ShoalError(
                f"data from rank {source} arrived damaged; suspect the network card or the memory"
            )
    group.barrier()


def check_loopback() -> None:
    """Two ranks in this process, over the real link."""
    store = _MemoryStore()

    def run(rank: int) -> None:
        with Communicator(store, rank, 2, timeout=10, name="self-test") as group:
            _exchange_with_others(group)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(run, range(2)))


def check_ranks(timeout: float) -> list[str]:
    """For the ranks of a launched job. Returns what it found, line by line."""
    with Communicator(timeout=timeout, name="doctor") as group:
        try:
            _exchange_with_others(group)
        except ShoalError as error:
            raise ShoalError(
                f"{error}. Check the firewall, and name the cluster's interface in SHOAL_SOCKET_IFNAME"
            ) from None
        paths = group._paths
        whom = "each other" if group.size <= _MAX_FOR_ALL_PAIRS else "their neighbours"
        lines = [f"all {group.size} reach {whom}; from rank {group.rank}:", *paths.describe()]
    if paths.crowded:
        lines.append(
            "ranks outnumber usable cores here, so they sleep while waiting; use fewer for low latency"
        )
    return lines
