"""Runs Python code when a request ends, on threads that sleep until then.

A group's callbacks run in order, in its `lane`. But a callback may block, and must hold up neither other groups nor
the futures that it waits for itself (DDP's PowerSGD hook does that). So what a callback asks for has a lane one
level deeper, and one thread always stays free to listen. Threads grow only with the callbacks that run at once.
"""

import atexit
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from shoal import _core
from shoal.torch._interrupt import interrupt_is_stuck

Callback = Callable[[], None]
Lane = tuple[_core.Group, int]
_STOP = 0
_MAX_SECONDS_TO_STOP = 10
_SECONDS_PER_CHECK = 0.1


class _Completions:
    def __init__(self) -> None:
        self._queue = _core.CompletionQueue()
        self._tokens = itertools.count(_STOP + 1)
        self._waiting: dict[int, tuple[Lane, Callback]] = {}
        self._running: dict[Lane, deque[Callback]] = {}
        self._depth = threading.local()
        self.polled: dict[Callback, _core.Request] = {}
        self._next_poll = 0.0
        self._listening = threading.Lock()
        self._lock = threading.Lock()
        self._free_threads = 0
        self._stopped = False
        self._parked = False

    def add(self, group: _core.Group, request: _core.Request, callback: Callback) -> None:
        with self._lock:
            self._keep_one_thread_free()
            is_served = self._free_threads > 0 and not self._stopped
        if not is_served:  # Python is ending
            callback()
            return
        token = next(self._tokens)
        self._waiting[token] = (group, getattr(self._depth, "value", 0)), callback
        request._watch(self._queue, token)

    def poll(self, request: _core.Request, callback: Callback) -> None:
        self.polled[callback] = request
        if not self._free_threads:
            with self._lock:
                self._keep_one_thread_free()

    def stop(self) -> None:
        """Parks the threads for good. One that is inside torch while Python ends aborts the process, and so may
        one that ends then, since C++ destroys its thread-local objects after join() has returned."""
        with self._lock:
            self._stopped = True
        self._queue.push(_STOP)
        deadline = time.monotonic() + _MAX_SECONDS_TO_STOP
        while time.monotonic() < deadline:
            with self._lock:
                if not self._running and (self._parked or self._free_threads == 0):
                    return
            time.sleep(0.001)

    def _keep_one_thread_free(self) -> None:
        if self._free_threads == 0 and not self._stopped:
            with suppress(RuntimeError):  # Python 3.12 starts no thread in an exit handler
                threading.Thread(target=self._serve, name="shoal-completion", daemon=True).start()
                self._free_threads += 1

    def _serve(self) -> None:
        while self._run_next_lane():
            pass

    def _run_next_lane(self) -> bool:
        """False when this thread should end."""
        with self._listening:
            lane = self._listen()
        self._depth.value = lane[1] + 1
        while True:
            self._running[lane][0]()
            with self._lock:
                self._running[lane].popleft()
                if not self._running[lane]:
                    del self._running[lane]
                    is_needed = self._free_threads < 2 or self._stopped
                    self._free_threads += is_needed
                    return is_needed

    def _listen(self) -> Lane:
        """The next lane that has a callback to run, and no thread."""
        while (token := self._queue.pop(_SECONDS_PER_CHECK)) != _STOP:
            if self.polled and time.monotonic() > self._next_poll:
                self._poll()
            if token is None:
                self._abort_if_interrupted()
                continue
            with self._lock:
                if lane := self._enqueue(*self._waiting.pop(token)):
                    self._free_threads -= 1
                    self._keep_one_thread_free()
                    return lane
        self._parked = True
        while True:  # It keeps the lock, and so the other threads, too.
            threading.Event().wait()

    def _poll(self) -> None:
        self._next_poll = time.monotonic() + _SECONDS_PER_CHECK / 2
        for callback, request in self.polled.copy().items():
            if request.done() and self.polled.pop(callback, None) is not None:
                callback()

    def _enqueue(self, lane: Lane, callback: Callback) -> Lane | None:
        callbacks = self._running.setdefault(lane, deque())
        callbacks.append(callback)
        return lane if len(callbacks) == 1 else None

    def _abort_if_interrupted(self) -> None:
        """DDP and Future.wait() wait in C++, where only the future's end lets Ctrl-C through."""
        if interrupt_is_stuck():
            for (group, _), _ in list(self._waiting.values()):
                group.abort()


# The last is this process's. A forked child keeps its parent's, since destroying a queue that a vanished thread
# waits on would block.
_instances = [_Completions()]
os.register_at_fork(after_in_child=lambda: _instances.append(_Completions()))
atexit.register(lambda: _instances[-1].stop())


def when_done(group: _core.Group, request: _core.Request, callback: Callback) -> None:
    """`callback` must not raise."""
    _instances[-1].add(group, request, callback)


def soon_after(request: _core.Request, callback: Callback) -> None:
    """Up to 0.1 s later than when_done, but no thread wakes for it. `callback` must neither raise nor block."""
    _instances[-1].poll(request, callback)


def cancel(callback: Callback) -> None:
    """Undoes soon_after."""
    _instances[-1].polled.pop(callback, None)
