"""Which thread is which, and what it has learnt of the others through `threading` and `queue`.

Two threads' calls can only race if nothing orders them. So a thread that signals leaves a `mark` of how far it and
all it knows of had come, and one that gets the signal takes that mark over.
"""

import functools
import itertools
import queue
import sys
import threading
from collections.abc import Callable
from concurrent import futures
from types import FrameType
from typing import Any

from shoal.torch import never_compiled
from shoal.trace._frames import is_library

Mark = dict[int, int]  # the serial of the latest event, by thread
_numbers = itertools.count(1)
# Shoal runs the callbacks of futures on these, as gloo does on threads of C++.
_CALLBACK_THREAD = "shoal-completion"


class ThreadState:
    __slots__ = (
        "batch",
        "call",
        "held",
        "inside",
        "is_stand_in",
        "is_users",
        "issued",
        "knows",
        "last",
        "name",
        "news",
        "number",
    )

    def __init__(self, number: int, name: str, is_stand_in: bool = False) -> None:
        self.number, self.name, self.is_stand_in = number, name, is_stand_in
        self.is_users = False  # User code has started it, or given it a task.
        self.last = -1  # the serial of its latest event
        self.inside = False  # a call that is being recorded
        # Of the call in the dispatcher: what its hooks are not told, with the calling frame, and its event.
        self.call: Any = None
        self.issued: Any = None
        self.held: object = None  # the latest Work, until it is waited for
        self.batch = -1
        self.knows: Mark = {}
        self.news: Mark = {}  # what is not in the trace yet

    def mark(self) -> Mark:
        return self.knows | {self.number: self.last} if self.last >= 0 else dict(self.knows)

    def learn(self, mark: Mark) -> None:
        for number, serial in list(mark.items()):
            if number != self.number and serial > self.knows.get(number, -1):
                self.knows[number] = self.news[number] = serial


def state_of(thread: Any) -> ThreadState:
    if thread is None or isinstance(thread, threading._DummyThread) or thread.name == _CALLBACK_THREAD:
        # A thread that Python did not start, such as autograd's for a GPU, works for the main one, which waits.
        return ThreadState(0, "MainThread", is_stand_in=True)
    if "_shoal_state" not in vars(thread):
        number = 0 if thread is threading.main_thread() else next(_numbers)
        vars(thread).setdefault("_shoal_state", ThreadState(number, thread.name))
    state: ThreadState = thread._shoal_state
    return state


def _own() -> ThreadState:
    """Not by `current_thread`, which would register a thread that is just starting a second time."""
    return state_of(vars(threading)["_active"].get(threading.get_ident()))


class _Current(threading.local):
    def __init__(self) -> None:
        self.state = _own()


current = _Current()


def main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def _leave_mark(carrier: Any) -> None:
    if mark := _own().mark():
        marks = vars(carrier).setdefault("_shoal_mark", {})
        marks.update({number: serial for number, serial in mark.items() if serial > marks.get(number, -1)})


def _take_mark(carrier: Any) -> None:
    _own().learn(getattr(carrier, "_shoal_mark", {}))


def _wrap(
    owner: type, name: str, before: Callable[[Any], None] | None, after: Callable[[Any], None] | None
) -> None:
    original = getattr(owner, name)

    @never_compiled
    @functools.wraps(original)
    def wrapped(self: Any, *arguments: Any, **named: Any) -> Any:
        if before:
            before(self)
        result = original(self, *arguments, **named)
        if after:
            after(self)
        return result

    setattr(owner, name, wrapped)


def _is_users(caller: FrameType | None) -> bool:
    return caller is not None and not is_library(caller.f_code.co_filename)


def _before_start(thread: threading.Thread) -> None:
    (state := state_of(thread)).learn(_own().mark())
    state.is_users = _is_users(sys._getframe(1).f_back)


def _follow_pools() -> None:
    original: Any = futures.ThreadPoolExecutor.submit

    @never_compiled
    @functools.wraps(original)
    def submit(self: Any, function: Any, /, *arguments: Any, **named: Any) -> Any:
        mark, is_users = _own().mark(), _is_users(sys._getframe().f_back)

        def run() -> Any:
            (state := _own()).learn(mark)
            state.is_users |= is_users
            return function(*arguments, **named)

        return original(self, run)

    futures.ThreadPoolExecutor.submit = submit  # type: ignore[method-assign]


def _follow_ends() -> None:
    """A join may time out, and a program may poll instead."""
    is_alive = threading.Thread.is_alive

    def learn_if_over(thread: threading.Thread) -> None:
        if (state := state_of(thread)).number and not is_alive(thread):
            _own().learn(state.mark())

    for name in ("join", "is_alive"):
        _wrap(threading.Thread, name, None, learn_if_over)


def _follow_waits_for_many() -> None:
    """`wait` and `as_completed` may be imported by name, so they are caught where they read their futures."""

    def take_marks(reader: Any) -> None:
        for future in reader.futures:
            _take_mark(future)

    _wrap(futures._base._AcquireFutures, "__exit__", None, take_marks)
    # Only the last future to end sets the event that wakes the waiter.
    for name in ("add_result", "add_exception"):
        _wrap(futures._base._AllCompletedWaiter, name, lambda waiter: _leave_mark(waiter.event), None)


def follow_threads() -> None:
    _wrap(threading.Thread, "start", _before_start, None)
    _wrap(threading.Barrier, "wait", _leave_mark, _take_mark)
    for owner, signals, waits in (
        (threading.Event, "set", "wait is_set"),
        (threading.Condition, "notify", "wait wait_for"),
        (threading.Semaphore, "release", "acquire __enter__"),
        (threading.BoundedSemaphore, "release", ""),
        (queue.Queue, "put task_done", "get join"),
        (futures.Future, "set_result set_exception", "result exception done"),
    ):
        for name in signals.split():
            _wrap(owner, name, _leave_mark, None)
        for name in waits.split():
            _wrap(owner, name, None, _take_mark)
    _follow_ends()
    _follow_waits_for_many()
    _follow_pools()
