"""What a framework must offer to be measured."""

from dataclasses import dataclass
from typing import Protocol

import torch

from shoal.bench._tasks import Task
from shoal.bench.ranks._buffers import Buffers
from shoal.bench.ranks._stopwatch import Call


def _nothing() -> None:
    pass


@dataclass(eq=False)
class Calls:
    each: list[Call]  # one for each copy of the buffers
    barrier: Call
    # For a framework that cannot work on the buffers themselves.
    upload: Call = _nothing
    download: Call = _nothing


class Driver(Protocol):
    def device(self, task: Task, device_id: int | None, local_index: int) -> torch.device:
        """Where the buffers live."""

    def device_name(self, device: torch.device) -> str: ...

    def open(self, backend: str, layout: object, members: list[int], device: torch.device) -> object:
        """A group. All ranks call it with an equal `layout`, and those that take no part with no `members`."""

    def bind(self, group: object, buffers: Buffers) -> Calls: ...

    def algorithm(self, group: object, operation: str) -> str: ...

    def abandon(self) -> None:
        """Drops all groups after an error, so that ranks that wait for this one notice."""

    def begin_anew(self) -> None:
        """All ranks call it, once they have abandoned their groups."""

    def close(self) -> None: ...
