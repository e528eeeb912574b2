"""Says that the process is alive, where its threads stand once it has stopped communicating, and how it ended."""

import atexit
import json
import multiprocessing.util
import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import Any

from shoal.trace.record._last_words import at_the_very_end
from shoal.trace.record._recorder import Recorder
from shoal.trace.record._stacks import MAX_FRAMES, GilAlarm, Stacks, start_thread
from shoal.trace.record._threads import state_of

_BEAT_SECONDS = 0.4
_SECONDS_BETWEEN_WRITES = 5


def _gist(status: dict[str, Any]) -> object:
    """Without the stacks: a thread that is at work would be news at every beat."""
    return status.get("events"), [thread | {"frames": None} for thread in status.get("threads", [])]


def _ending() -> dict[str, Any]:
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    if isinstance(error, SystemExit):  # torch's spawn turns an exception into one.
        error = error.__context__ if error.code else None
    if error is None:
        return {}
    frames = [
        (frame.f_code.co_filename, line or 0, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return {
        "exception": f"{type(error).__name__}: {error}".removesuffix(": ")[:1000],
        "frames": frames[::-1][:MAX_FRAMES],
    }


class Heartbeat:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._pid, self._stacks = recorder, os.getpid(), Stacks()
        self._written: dict[str, Any] = {}
        self._written_at = 0.0
        self._lock = threading.Lock()
        self._has_ended = False
        self._alarm = GilAlarm(f"{recorder.stem}.stacks")
        # Made now, since a full disk would have no room for the news that tracing has stopped.
        self._write({})
        start_thread(self._beat)
        at_the_very_end(self._at_exit)
        atexit.register(self._at_exit, only_if_failed=True)  # An exit handler may hang because of that.
        if multiprocessing.parent_process():  # Such a process may not run `atexit`.
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)

    def _write(self, status: dict[str, Any]) -> None:
        journal = self._recorder
        journal.publish()
        with open(draft := f"{journal.stem}.status.tmp", "w") as file:
            json.dump(status | {"time_ns": time.time_ns()}, file)
        os.replace(draft, f"{journal.stem}.status")
        self._written, self._written_at = status, time.monotonic()

    def _say_stopped(self) -> None:
        """In place, which takes no room."""
        self._alarm.turn_off()
        with suppress(OSError), open(f"{self._recorder.stem}.status", "r+") as file:
            file.write('{"stopped": true}')
            file.truncate()

    def _beat(self) -> None:
        main, seen = state_of(threading.main_thread()), (-1, -1)
        while self._recorder.is_on:
            with self._lock:
                if self._has_ended:
                    return
                try:
                    before, seen = seen, (self._recorder.serial, main.last)
                    status = (
                        {"events": seen[0], "threads": self._stacks.look()} if before[1] == seen[1] else {}
                    )
                    if (
                        _gist(status) != _gist(self._written)
                        or time.monotonic() > self._written_at + _SECONDS_BETWEEN_WRITES
                    ):
                        self._write(status)
                except Exception as error:
                    self._recorder.stop(error)
            time.sleep(_BEAT_SECONDS)
        self._say_stopped()

    def _at_exit(self, only_if_failed: bool = False) -> None:
        if os.getpid() != self._pid:
            return
        ending: dict[str, Any] = {}
        with suppress(Exception):
            ending = _ending()
        if only_if_failed and not ending:
            return
        # The disk may be what hangs.
        if not self._has_ended and self._lock.acquire(timeout=2):
            self._has_ended = True
            self._alarm.turn_off()
            with suppress(Exception):
                self._write({"ending": ending}) if self._recorder.is_on else self._say_stopped()
            self._lock.release()
