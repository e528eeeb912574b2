"""How ranks keep in step and hand in their findings, without trusting the backend that is being measured.

They form a tree. A rank and its children are a small Shoal group, so no rank, and not rank 0 either, talks to more
than FAN_OUT + 1 others or gets more than FAN_OUT messages in a round, and an exit is noticed within seconds.
"""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from shoal.comm import Communicator, Store

FAN_OUT = 32
T = TypeVar("T")


def children_of(rank: int, size: int) -> range:
    return range(rank * FAN_OUT + 1, min((rank + 1) * FAN_OUT + 1, size))


def _family(store: Store, parent: int, rank: int, size: int, timeout: float) -> Communicator:
    members = [parent, *children_of(parent, size)]
    family = Communicator.__new__(Communicator)
    family._join(store, f"bench-control-{parent}", members.index(rank), members, timeout)
    return family


def _encoded(value: object) -> Any:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


class Control:
    """Values travel as JSON."""

    def __init__(self, store: Store, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size = rank, size
        self._below = _family(store, rank, rank, size, timeout) if children_of(rank, size) else None
        self._above = _family(store, (rank - 1) // FAN_OUT, rank, size, timeout) if rank else None

    def be_patient(self, seconds: float) -> None:
        for family in filter(None, (self._below, self._above)):
            family.timeout = seconds

    def any(self, flag: bool) -> bool:
        """Also a barrier."""
        value = np.array([flag], np.uint8)
        for family in filter(None, (self._below, self._above)):
            family.reduce(value, 0, "max")
        for family in filter(None, (self._above, self._below)):
            family.broadcast(value, 0)
        return bool(value[0])

    def gather(self, value: T, merge: Callable[[T, T], T]) -> T:
        """The whole on rank 0, and only a part on the others."""
        if self._below:
            lengths = np.empty(self._below.size, np.int64)
            self._below.gather(lengths, np.zeros(1, np.int64), 0)
            for child in range(1, self._below.size):
                message = np.empty(lengths[child], np.uint8)
                self._below.recv(message, child)
                value = merge(value, json.loads(message.tobytes()))
        if self._above:
            message = _encoded(value)
            self._above.gather(None, np.array([len(message)], np.int64), 0)
            self._above.send(message, 0)
        return value

    def broadcast(self, value: T) -> T:
        """Rank 0's."""
        message = _encoded(None if self.rank else value)
        for family in filter(None, (self._above, self._below)):
            length = np.array([len(message)], np.int64)
            family.broadcast(length, 0)
            message = np.empty(length[0], np.uint8) if family.rank else message
            family.broadcast(message, 0)
        result: T = json.loads(message.tobytes())
        return result

    def agree(self, value: T, merge: Callable[[T, T], T]) -> T:
        return self.broadcast(self.gather(value, merge))

    def close(self) -> None:
        for family in filter(None, (self._below, self._above)):
            family.close()
