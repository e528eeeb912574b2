"""Runs Python code when a request ends, on a thread that sleeps until then.

One thread serves all groups. But a future's callback may issue a collective and wait for its future (DDP's
PowerSGD hook does), which that thread could never resolve. So what is asked for on one thread is served by the
next, which starts only then.
"""

import atexit
import itertools
import os
import threading
from collections.abc import Callable

from shoal import _core

_MOST_THREADS = 4
_STOP = 0


class _Completer(threading.Thread):
    def __init__(self, level: int) -> None:
        super().__init__(name=f"shoal-completion-{level}", daemon=True)
        self.level = level
        self.queue = _core.CompletionQueue()
        self.callbacks: dict[int, Callable[[], None]] = {}

    def run(self) -> None:
        while (token := self.queue.pop()) != _STOP:
            self.callbacks.pop(token)()


_completers: dict[int, _Completer] = {}
_starting = threading.Lock()
_tokens = itertools.count(_STOP + 1)
_exiting = False


def when_done(request: _core.Request, callback: Callable[[], None]) -> None:
    """`callback` must not raise."""
    if _exiting:
        return callback()
    current = threading.current_thread()
    level = (current.level + 1) % _MOST_THREADS if isinstance(current, _Completer) else 0
    if level not in _completers:
        with _starting:
            if level not in _completers:
                _completers[level] = _Completer(level)
                _completers[level].start()
    completer = _completers[level]
    token = next(_tokens)
    completer.callbacks[token] = callback
    return request._watch(completer.queue, token)


@atexit.register
def _stop() -> None:
    """A daemon thread that is inside torch when Python ends would abort the process."""
    global _exiting
    _exiting = True
    for completer in list(_completers.values()):
        completer.queue.push(_STOP)
        completer.join(1)


def _forget_threads() -> None:
    global _starting
    _starting = threading.Lock()
    _inherited.extend(_completers.values())
    _completers.clear()


# Kept in a forked child, because destroying a queue that a vanished thread waits on would block.
_inherited: list[_Completer] = []
os.register_at_fork(after_in_child=_forget_threads)
