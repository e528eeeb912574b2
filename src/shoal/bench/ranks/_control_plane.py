"""Synchronizes the ranks and collects their results, without relying on the backend that is being measured.

The ranks form a tree, in which a parent and its children are a small Shoal group. So no rank, not even rank 0,
talks to more than FAN_OUT + 1 others, and the exit of a rank is noticed within seconds.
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


def _join_group(store: Store, parent: int, rank: int, size: int, timeout: float) -> Communicator:
    members = [parent, *children_of(parent, size)]
    group = Communicator.__new__(Communicator)
    group._join(store, f"bench-control-{parent}", members.index(rank), members, timeout)
    return group


def _encoded(value: object) -> Any:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


class ControlPlane:
    """Offers collectives on small Python values, which travel as JSON."""

    def __init__(self, store: Store, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size = rank, size
        self._children = _join_group(store, rank, rank, size, timeout) if children_of(rank, size) else None
        self._parent = _join_group(store, (rank - 1) // FAN_OUT, rank, size, timeout) if rank else None
        self._bottom_up = [group for group in (self._children, self._parent) if group]

    def set_timeout(self, seconds: float) -> None:
        for group in self._bottom_up:
            group.timeout = seconds

    def barrier(self) -> None:
        self.any(False)

    def any(self, flag: bool) -> bool:
        """Returns whether `flag` is true on any rank, once all ranks have called this."""
        value = np.array([flag], np.uint8)
        for group in self._bottom_up:
            group.reduce(value, 0, "max")
        for group in reversed(self._bottom_up):
            group.broadcast(value, 0)
        return bool(value[0])

    def reduce(self, value: T, merge: Callable[[T, T], T]) -> T:
        """Returns the merge of all ranks' values on rank 0, and of its own subtree's values on any other rank."""
        if self._children:
            lengths = np.empty(self._children.size, np.int64)
            self._children.gather(lengths, np.zeros(1, np.int64), 0)
            for child in range(1, self._children.size):
                message = np.empty(lengths[child], np.uint8)
                self._children.recv(message, child)
                value = merge(value, json.loads(message.tobytes()))
        if self._parent:
            message = _encoded(value)
            self._parent.gather(None, np.array([len(message)], np.int64), 0)
            self._parent.send(message, 0)
        return value

    def broadcast(self, value: T) -> T:
        """Returns the value of rank 0."""
        message = _encoded(None if self.rank else value)
        for group in reversed(self._bottom_up):
            length = np.array([len(message)], np.int64)
            group.broadcast(length, 0)
            message = np.empty(length[0], np.uint8) if group.rank else message
            group.broadcast(message, 0)
        result: T = json.loads(message.tobytes())
        return result

    def all_reduce(self, value: T, merge: Callable[[T, T], T]) -> T:
        return self.broadcast(self.reduce(value, merge))

    def close(self) -> None:
        for group in self._bottom_up:
            group.close()
