"""Runs Python callbacks on background threads when the core's requests end.

Each group has a queue of callbacks, which run in order. But a callback may block, even on the future of a
collective that it has issued itself, as those of DDP's PowerSGD hook do. So requests that a callback issues get
another queue, one nesting level deeper, and one thread always stays free to wait for the next request to end.
The number of threads grows only with the number of callbacks that run at once.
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
QueueKey = tuple[_core.Group, int]  # the group and the nesting level
_STOP = 0  # the token that stops the threads; every other token stands for a request
_STOP_TIMEOUT_SECONDS = 10
_POLL_SECONDS = 0.1


class _Completions:
    def __init__(self) -> None:
        self._finished = _core.CompletionQueue()
        self._tokens = itertools.count(_STOP + 1)
        self._waiting: dict[int, tuple[QueueKey, Callback]] = {}
        self._running: dict[QueueKey, deque[Callback]] = {}
        self._nesting = threading.local()
        self.polled: dict[Callback, _core.Request] = {}
        self._next_poll = 0.0
        self._listening = threading.Lock()
        self._lock = threading.Lock()
        self._free_threads = 0
        self._stopped = False
        self._parked = False

    def add(self, request: _core.Request, callback: Callback) -> None:
        with self._lock:
            self._keep_one_thread_free()
            is_served = self._free_threads > 0 and not self._stopped
        if not is_served:  # The interpreter is exiting.
            callback()
            return
        token = next(self._tokens)
        self._waiting[token] = (request._group, getattr(self._nesting, "level", 0)), callback
        request._watch(self._finished, token)

    def poll(self, request: _core.Request, callback: Callback) -> None:
        self.polled[callback] = request
        if not self._free_threads:
            with self._lock:
                self._keep_one_thread_free()

    def stop(self) -> None:
        """Puts the threads to sleep forever, since they can neither run nor exit safely while Python exits.

        A thread that is inside torch at that time aborts the process. So may one that exits, because C++ destroys
        its thread-local objects after join() has returned.
        """
        with self._lock:
            self._stopped = True
        self._finished.push(_STOP)
        deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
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
        while self._run_next_queue():
            pass

    def _run_next_queue(self) -> bool:
        """Waits for a queue, and runs all its callbacks. Returns False when this thread should exit."""
        with self._listening:
            key = self._listen()
        self._nesting.level = key[1] + 1
        while True:
            self._running[key][0]()
            with self._lock:
                self._running[key].popleft()
                if not self._running[key]:
                    del self._running[key]
                    is_needed = self._free_threads < 2 or self._stopped
                    self._free_threads += is_needed
                    return is_needed

    def _listen(self) -> QueueKey:
        """Waits until a queue has a callback and no thread that serves it."""
        while (token := self._finished.pop(_POLL_SECONDS)) != _STOP:
            if self.polled and time.monotonic() > self._next_poll:
                self._poll()
            if token is None:
                self._abort_if_interrupted()
                continue
            with self._lock:
                if key := self._enqueue(*self._waiting.pop(token)):
                    self._free_threads -= 1
                    self._keep_one_thread_free()
                    return key
        self._parked = True
        while True:  # This thread keeps `_listening`, so the other threads stay asleep too.
            threading.Event().wait()

    def _poll(self) -> None:
        self._next_poll = time.monotonic() + _POLL_SECONDS / 2
        for callback, request in self.polled.copy().items():
            if request.done() and self.polled.pop(callback, None) is not None:
                callback()

    def _enqueue(self, key: QueueKey, callback: Callback) -> QueueKey | None:
        """Returns `key` if the queue was empty, and so needs a thread."""
        callbacks = self._running.setdefault(key, deque())
        callbacks.append(callback)
        return key if len(callbacks) == 1 else None

    def _abort_if_interrupted(self) -> None:
        """DDP and Future.wait() block in C++, where Ctrl-C takes effect only once the future has ended."""
        if interrupt_is_stuck():
            for (group, _), _ in list(self._waiting.values()):
                group.abort()


# The last instance belongs to this process. A forked child keeps its parent's instance alive, because destroying
# that CompletionQueue would wait forever for the parent's listening thread, which does not exist in the child.
_instances = [_Completions()]
os.register_at_fork(after_in_child=lambda: _instances.append(_Completions()))
atexit.register(lambda: _instances[-1].stop())


def when_done(request: _core.Request, callback: Callback) -> None:
    """Runs `callback` once `request` has ended. `callback` must not raise."""
    _instances[-1].add(request, callback)


def poll_until_done(request: _core.Request, callback: Callback) -> None:
    """Like when_done, but up to 0.1 s later and without waking a thread. `callback` must not raise or block."""
    _instances[-1].poll(request, callback)


def stop_polling(callback: Callback) -> None:
    _instances[-1].polled.pop(callback, None)
