"""The handle of a read, a write or a notification."""

import itertools
import threading
from collections.abc import Callable, Generator
from contextlib import suppress
from numbers import Real
from typing import Any, Protocol

from shoal import _core
from shoal.errors import UsageError, WaitTimeoutError


def seconds_of(timeout: object) -> float:
    if isinstance(timeout, float | int | Real) and (seconds := float(timeout)) >= 0:
        return seconds
    raise UsageError(f"a timeout must be a number of seconds, 0 or more, not {timeout!r}")


class Callbacks:
    """Runs callbacks when the core's jobs end, on a thread that exits when no callback is pending."""

    def __init__(self) -> None:
        self._queue = _core.CompletionQueue()
        self._tokens = itertools.count()
        self._by_token: dict[int, Callable[[], None]] = {}
        self._lock = threading.Lock()
        self._is_running = False

    def add(self, job: _core.Job, callback: Callable[[], None]) -> None:
        with self._lock:
            job.watch(self._queue, token := next(self._tokens))
            self._by_token[token] = callback
            if not self._is_running:
                threading.Thread(target=self._run, name="shoal-await", daemon=True).start()
                self._is_running = True

    def _run(self) -> None:
        while True:
            token = self._queue.pop(0.5)
            with self._lock:
                if token is None and not self._by_token:
                    self._is_running = False
                    return
                if token is not None:
                    self._by_token.pop(token)()


class Owner(Protocol):
    """What a transfer needs of its agent. The transfer also keeps the agent alive, and so open."""

    timeout: float
    _callbacks: Callbacks


class Transfer:
    """A running transfer. Poll `done()`, block in `wait()`, or `await` it. Dropping it does not cancel it."""

    __slots__ = ("_agent", "_job")

    def __init__(self, agent: Owner, job: _core.Job) -> None:
        self._agent, self._job = agent, job

    @property
    def nbytes(self) -> int:
        return self._job.nbytes

    @property
    def merged_blocks(self) -> int:
        """The number of blocks after merging those that are adjacent in both local and remote memory."""
        return self._job.merged_blocks

    @property
    def seconds(self) -> float:
        """The time from the transfer's start to its end, or until now if it has not ended."""
        return self._job.seconds

    def done(self) -> bool:
        """Whether the transfer has ended, with or without an error. `wait()` then raises the error."""
        return self._job.poll()

    def wait(self, timeout: float | None = None) -> None:
        """Wait for the transfer to end, and raise its error, if any.

        After `timeout` seconds (by default the agent's), raise WaitTimeoutError while the transfer continues.
        """
        seconds = self._agent.timeout if timeout is None else seconds_of(timeout)
        if not self._job.wait(seconds):
            raise self._timeout_error(seconds)

    def cancel(self) -> None:
        """Start no further copies, so that the transfer ends with AbortedError. Any part may have been copied."""
        self._job.cancel()

    def _timeout_error(self, seconds: float) -> WaitTimeoutError:
        return WaitTimeoutError(
            f"a transfer of {self.nbytes} bytes with {self._job.peer} has not ended after "
            f"{seconds:g} s; it goes on unless cancelled"
        )

    async def _ended(self) -> None:
        import asyncio

        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(ended.set)

        if not self.done():
            self._agent._callbacks.add(self._job, wake)
            alarm = loop.call_later(min(self._agent.timeout, 1e9), ended.set)
            try:
                await ended.wait()
            finally:
                alarm.cancel()
        if not self._job.wait(0.0):
            raise self._timeout_error(self._agent.timeout)

    def __await__(self) -> Generator[Any, None, None]:
        return self._ended().__await__()
