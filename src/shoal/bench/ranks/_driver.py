"""`Driver` is the interface to a framework, PyTorch or JAX, through which the backends are called."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch

from shoal.bench._task import Task
from shoal.bench.ranks._buffers import Buffers
from shoal.bench.ranks._timer import Call, do_nothing


@dataclass(eq=False)
class BoundCalls:
    """Calls whose group and buffers are already bound, so that timing them adds no overhead."""

    calls: list[Call]
    barrier: Call
    # These copy the buffers to and from a framework that cannot work on them directly.
    upload: Call = do_nothing
    download: Call = do_nothing


class Driver(ABC):
    @abstractmethod
    def device(self, task: Task, device_id: int | None, local_index: int) -> torch.device:
        """The device on which the buffers are allocated."""

    @abstractmethod
    def device_name(self, device: torch.device) -> str: ...

    @abstractmethod
    def group(self, backend: str, key: object, members: list[int], device: torch.device) -> Any:
        """Returns a group. All ranks call this with an equal `key`. A rank in no group passes no `members`."""

    @abstractmethod
    def bind(self, group: Any, buffers: Buffers) -> BoundCalls:
        """Returns one call for each copy of the buffers."""

    @abstractmethod
    def close(self) -> None: ...

    def algorithm(self, group: Any, operation: str) -> str:
        """The algorithm of the group's last call of `operation`, or "" if the backend does not tell."""
        return ""

    def track(self, bound: BoundCalls) -> BoundCalls:
        """Registers calls that refer to groups, so that `abort_groups` can drop those references."""
        return bound

    def abort_groups(self) -> None:  # noqa: B027
        """Destroys all groups after an error, so that the ranks that wait for this one fail too."""

    def restart(self) -> None:  # noqa: B027
        """Allows new groups again. All ranks call this once they have aborted theirs."""
