"""A rank's place in the run, and how all ranks get through a step together or give it up together."""

import os
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from shoal._names import printable
from shoal.bench._placement import Placement, Topology
from shoal.bench._tasks import Task
from shoal.bench.ranks._control import Control
from shoal.bench.ranks._driver import Driver

T = TypeVar("T")


class Trouble(Exception):
    """Raised on all ranks when one had an error. The groups are gone, and the run can go on."""


def _first_line(error: Exception) -> str:
    return printable(str(error).strip().partition("\n")[0][:400]) or type(error).__name__


def _cause(one: list[Any], other: list[Any]) -> list[Any]:
    """Of two (time, rank, message). A later error is that of a rank that waited for the first."""
    if one and other and one[2] == other[2]:
        return [min(one[0], other[0]), min(one[1], other[1]), one[2]]
    return min(filter(None, (one, other)), default=[])


def device_choice(
    placement: Placement, rank: int, topology: Topology, index_on_host: int | None
) -> tuple[int | None, int]:
    """The id that was asked for, and the rank's place. Simulated nodes share GPUs, so ids would collide."""
    if index_on_host is not None:
        return None, index_on_host
    return placement.device_id(rank, topology), topology.local_index(rank)


@dataclass
class Session:
    control: Control
    topology: Topology
    driver: Driver
    store: torch.distributed.Store
    timeout: float
    new_library_output: Callable[[], str] = str
    show_life: Callable[[], None] = lambda: None
    index_on_host: int | None = None  # if nodes are simulated
    serial: int = 0  # of the task
    # The median of each call measured so far, on rank 0, by backend, group and traffic.
    medians: dict[object, float] = field(default_factory=dict)

    @property
    def rank(self) -> int:
        return self.control.rank

    def together(self, work: Callable[[], T]) -> T:
        """Runs `work`, and waits until every rank has."""
        self.show_life()
        failure: list[Any] = []
        try:
            result = work()
        except Exception as error:
            failure = [time.time(), self.rank, _first_line(error)]
        if failure:
            self.driver.abandon()
        if not self.control.any(bool(failure)):
            return result
        self.driver.abandon()
        self.driver.begin_anew()
        _, rank, message = self.control.agree(failure, _cause)
        raise Trouble(f"rank {rank}: {message}")

    def seed(self, members: list[int]) -> int:
        """Differs between tasks, and between groups that run side by side."""
        return zlib.crc32(f"{self.serial}/{members[0]}".encode())

    def device(self, task: Task, placement: Placement) -> torch.device:
        return self.driver.device(
            task, *device_choice(placement, self.rank, self.topology, self.index_on_host)
        )

    def host_of(self, rank: int) -> str:
        return self.topology.names[self.topology.node_of[rank]]

    @contextmanager
    def pinned(self, task: Task) -> Iterator[None]:
        """On a CPU, DLComm's device ids are cores, which count only under CPU_BINDING=list:..."""
        before = os.sched_getaffinity(0)
        core = task.placement.device_id(self.rank, self.topology)
        if task.device == "cpu" and os.environ.get("CPU_BINDING", "").startswith("list:"):

            def pin() -> None:
                try:
                    os.sched_setaffinity(0, before if core is None else {core})
                except OSError:
                    raise RuntimeError(
                        f"CPU_BINDING asks for core {core}, which this host does not offer"
                    ) from None

            self.together(pin)
        try:
            yield
        finally:
            os.sched_setaffinity(0, before)
