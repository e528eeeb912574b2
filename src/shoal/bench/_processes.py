"""Forks the processes of ranks, passes on what rank 0 reports, and leaves none behind.

Importing torch takes seconds, and minutes from a cluster's shared disk, so it is done once. The process that forks
has touched no device and no communication library, and so each of its children starts them afresh.
"""

import ctypes
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from shoal.errors import PeerError, ShoalError, UsageError

_FORK = multiprocessing.get_context("fork")
_PR_SET_PDEATHSIG = 1
_SECONDS_FOR_THE_CAUSE = 2

Body = Callable[[Callable[[Any], None]], None]


def _live(body: Body, pipe: Connection, reports: bool, parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def report(news: object) -> None:
        if reports:
            pipe.send(news)
            pipe.recv()  # Saving and drawing must not overlap the next measurement.

    try:
        body(report)
    except Exception as error:
        pipe.send(error if isinstance(error, ShoalError) else ShoalError(f"{type(error).__name__}: {error}"))
        os._exit(1)


@contextmanager
def forked(bodies: Mapping[int, Body]) -> Iterator[dict[int, tuple[BaseProcess, Connection]]]:
    children: dict[int, tuple[BaseProcess, Connection]] = {}
    try:
        for rank, body in bodies.items():
            near, far = _FORK.Pipe()
            process = _FORK.Process(target=_live, args=(body, far, rank == 0, os.getpid()))
            process.start()
            children[rank] = process, near
            far.close()
        yield children
    finally:
        for child, _ in children.values():
            child.kill()
        for child, pipe in children.values():
            child.join()
            pipe.close()


def _ending(rank: int, process: BaseProcess) -> ShoalError | None:
    process.join()
    if not (code := process.exitcode):
        return None
    how = (
        f"was ended by {signal.Signals(-code).name}"
        if -signal.SIGRTMIN < code < 0
        else f"ended with exit code {code}"
    )
    return ShoalError(f"rank {rank} (pid {process.pid}) {how}")


class Watchdog:
    """For calls that have no timeout of their own, such as JAX's and MPI's."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._latest = _FORK.RawValue("d", time.monotonic())

    def show_life(self) -> None:
        self._latest.value = time.monotonic()

    def wait(self, pipes: Iterable[Any]) -> list[Any]:
        while not (ready := wait(pipes, self._latest.value + self._patience - time.monotonic())):
            if time.monotonic() > self._latest.value + self._patience:
                raise ShoalError(
                    f"the ranks have been stuck for {self._patience:g} s; if they are only slow, raise --timeout"
                )
        return ready


def run_ranks(bodies: Mapping[int, Body], on_news: Callable[[Any], None], watchdog: Watchdog) -> None:
    with forked(bodies) as children:
        running: dict[Any, int] = {pipe: rank for rank, (_, pipe) in children.items()}
        complaint = None
        while running and (
            ready := wait(running, _SECONDS_FOR_THE_CAUSE) if complaint else watchdog.wait(running)
        ):
            for pipe in ready:
                rank = running[pipe]
                process, connection = children[rank]
                try:
                    news = connection.recv()
                except (EOFError, OSError):
                    news = _ending(rank, process)
                if news is not None and not isinstance(news, ShoalError):
                    on_news(news)
                    watchdog.show_life()
                    try:
                        connection.send(None)
                    except OSError:
                        continue  # Its end is read next.
                    continue
                del running[pipe]
                if isinstance(news, PeerError):  # It only tells of another rank's end.
                    complaint = complaint or news
                elif news:
                    raise (
                        news
                        if isinstance(news, UsageError) or f"rank {rank}" in str(news)
                        else ShoalError(f"rank {rank}: {news}")
                    )
        if complaint:
            raise complaint
