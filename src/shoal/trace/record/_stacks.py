"""Samples the stacks of this process's threads, even when one of them holds the GIL."""

import faulthandler
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from traceback import walk_stack
from types import FrameType
from typing import Any

from shoal import _core
from shoal.trace._frames import Frame, users_frame
from shoal.trace.record._threads import state_of

_MAX_FRAMES = 100
_GIL_TIMEOUT_SECONDS = 3
_THREAD_NAME = "shoal-trace"
_RECORDER_FOLDER = os.path.dirname(__file__) + os.sep


def start_thread(target: Any) -> None:
    threading.Thread(target=target, name=_THREAD_NAME, daemon=True).start()


class GilWatchdog:
    """A thread keeps postponing an alarm. If it cannot get the GIL, the alarm makes faulthandler dump stacks."""

    def __init__(self, path: str) -> None:
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115
        self._is_on = True
        start_thread(self._keep_postponing)

    def _keep_postponing(self) -> None:
        with suppress(OSError, RuntimeError):
            faulthandler.register(number := signal.SIGRTMAX - 3, self._file, all_threads=True)
            # The signal goes to this thread alone, so that it interrupts none of the job's system calls.
            _core.start_alarm(number)
            while self._is_on:
                if self._file.tell():  # The GIL is free again, so the dumped stacks are out of date.
                    self._file.truncate(0)
                    self._file.seek(0)
                _core.put_off_alarm(_GIL_TIMEOUT_SECONDS * self._is_on)
                time.sleep(0.5)
        self.turn_off()

    def turn_off(self) -> None:
        self._is_on = False
        _core.put_off_alarm(0)  # 0 cancels the alarm.


def stack_of(walk: Iterable[tuple[FrameType, int]]) -> list[Frame]:
    """`walk` has frames and their line numbers, innermost first."""
    innermost = islice(walk, _MAX_FRAMES)
    return [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in innermost]


def _current_stacks() -> tuple[dict[int, FrameType], dict[int, list[Frame]]]:
    """The innermost frame and the stack of each thread."""
    # On Python 3.11, reading a frame can start a garbage collection, whose finalizers may let the frame's thread
    # run on and free it. That crashes the process. Jobs switch gc.disable() themselves, so this uses the threshold.
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        frames = sys._current_frames()
        return frames, {ident: stack_of(walk_stack(frame)) for ident, frame in frames.items()}
    finally:
        gc.set_threshold(*thresholds)


def _thread_wait(innermost: FrameType) -> dict[str, Any]:
    """Says whether a thread is joining another, or waiting on a condition, with no timeout."""
    for frame in (innermost, innermost.f_back):
        if frame is None or frame.f_code.co_filename != threading.__file__:
            break
        name = frame.f_code.co_name
        if name == "_shutdown":
            others = (other for other in threading.enumerate() if not other.daemon and state_of(other).number)
            return {"joins": next((state_of(other).number for other in others), None)}
        if name in ("join", "wait") and frame.f_locals.get("timeout") is None:
            return {"joins": state_of(frame.f_locals["self"]).number} if name == "join" else {"parked": True}
    return {}


def _cpu_ticks(thread: threading.Thread) -> str:
    """The CPU time that a sleeping thread has used. It is empty for a thread that is running."""
    with suppress(OSError), open(f"/proc/self/task/{thread.native_id}/stat") as file:
        fields = file.read().rpartition(")")[2].split()
        return " ".join(fields[11:13]) if fields[0] == "S" else ""
    return ""


def _running_callbacks(stacks: dict[int, list[Frame]]) -> list[dict[str, Any]]:
    """Describes the threads that run user code as callbacks of futures, and so may yet make a missing call.

    A callback that is already inside a call is left out, because its calls count as the main thread's.
    """
    return [
        {"number": -ident, "name": "a callback", "frames": stack}
        for ident, stack in stacks.items()
        if users_frame(stack) and not any(file.startswith(_RECORDER_FOLDER) for file, _, _ in stack)
    ]


class StackSampler:
    def __init__(self) -> None:
        self._before: dict[int, object] = {}

    def sample(self) -> list[dict[str, Any]]:
        """A thread counts as asleep if it has not run since the previous sample."""
        (frames, stacks), before, self._before = _current_stacks(), self._before, {}
        described = []
        for thread in threading.enumerate():
            if (state := state_of(thread)).acts_for_main:
                continue
            if (stack := stacks.pop(ident := thread.ident or 0, None)) is None or thread.name == _THREAD_NAME:
                continue
            ticks = _cpu_ticks(thread)
            self._before[state.number] = ticks, stack, state.last
            asleep = bool(ticks) and before.get(state.number) == self._before[state.number]
            entry = {"number": state.number, "name": thread.name, "frames": stack, "asleep": asleep}
            described.append(entry | {"is_users": state.is_users} | _thread_wait(frames[ident]))
        return described + _running_callbacks(stacks)
