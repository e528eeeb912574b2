"""Forks the processes of the ranks, passes on what rank 0 reports, and makes sure that none is left running.

Importing torch takes seconds, and minutes from a cluster's shared disk, so only the parent does it. The parent
touches no device and no backend, which lets each child initialize them from scratch.
"""

import ctypes
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from shoal.errors import PeerError, ShoalError, UsageError

_FORK = multiprocessing.get_context("fork")
_PR_SET_PDEATHSIG = 1
_ROOT_CAUSE_TIMEOUT = 2  # the seconds to wait, after a PeerError, for the error of the rank that failed first

# The main function of a child. Its argument is a function that sends a report to the parent.
Main = Callable[[Callable[[Any], None]], None]


def _run_child(main: Main, pipe: Connection, is_reporter: bool, parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # The child dies when its parent does.
    if os.getppid() != parent:
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def report(message: object) -> None:
        if is_reporter:
            pipe.send(message)
            # Waits for the parent, whose saving and drawing must not overlap the next measurement.
            pipe.recv()

    try:
        main(report)
    except Exception as error:
        pipe.send(error if isinstance(error, ShoalError) else ShoalError(f"{type(error).__name__}: {error}"))
        os._exit(1)


@contextmanager
def forked(mains: Mapping[int, Main]) -> Iterator[dict[int, tuple[BaseProcess, Connection]]]:
    children: dict[int, tuple[BaseProcess, Connection]] = {}
    try:
        for rank, main in mains.items():
            parent_end, child_end = _FORK.Pipe()
            process = _FORK.Process(target=_run_child, args=(main, child_end, rank == 0, os.getpid()))
            process.start()
            children[rank] = process, parent_end
            child_end.close()
        yield children
    finally:
        for child, _ in children.values():
            child.kill()
        for child, pipe in children.values():
            child.join()
            pipe.close()


def _exit_error(rank: int, process: BaseProcess) -> ShoalError | None:
    process.join()
    if not (code := process.exitcode):
        return None
    if -signal.SIGRTMIN < code < 0:
        return ShoalError(f"rank {rank} (pid {process.pid}) was ended by {signal.Signals(-code).name}")
    return ShoalError(f"rank {rank} (pid {process.pid}) ended with exit code {code}")


class Watchdog:
    """Ends a run that is stuck in a call with no timeout of its own, such as JAX's and MPI's."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._deadline = _FORK.RawValue("d", time.monotonic() + timeout)

    def heartbeat(self) -> None:
        self._deadline.value = time.monotonic() + self._timeout

    def wait(self, pipes: Iterable[Any]) -> list[Any]:
        while not (ready := wait(pipes, self._deadline.value - time.monotonic())):
            if time.monotonic() > self._deadline.value:
                raise ShoalError(
                    f"the ranks have been stuck for {self._timeout:g} s; if they are only slow, raise --timeout"
                )
        return ready


def run_ranks(mains: Mapping[int, Main], on_report: Callable[[Any], None], watchdog: Watchdog) -> None:
    with forked(mains) as children:
        running: dict[Any, int] = {pipe: rank for rank, (_, pipe) in children.items()}
        peer_error = None
        while running:
            ready: list[Any] = wait(running, _ROOT_CAUSE_TIMEOUT) if peer_error else watchdog.wait(running)
            if not ready:
                break
            for pipe in ready:
                rank = running[pipe]
                try:
                    message = pipe.recv()
                except (EOFError, OSError):
                    message = _exit_error(rank, children[rank][0])
                if message is not None and not isinstance(message, ShoalError):
                    on_report(message)
                    watchdog.heartbeat()
                    with suppress(OSError):  # If the rank has exited, the next read finds that out.
                        pipe.send(None)
                    continue
                del running[pipe]
                if isinstance(message, PeerError):  # Another rank failed first, and its error says more.
                    peer_error = peer_error or message
                elif message:
                    needs_no_rank = isinstance(message, UsageError) or f"rank {rank}" in str(message)
                    raise message if needs_no_rank else ShoalError(f"rank {rank}: {message}")
        if peer_error:
            raise peer_error
