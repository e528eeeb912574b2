"""Writes the status file: that the process is alive, its stacks once it stops communicating, and how it ended."""

import atexit
import json
import multiprocessing.util
import os
import sys
import threading
import time
from contextlib import suppress
from traceback import walk_tb
from typing import Any

from shoal.trace.record._at_exit import run_last_at_exit
from shoal.trace.record._recorder import Recorder
from shoal.trace.record._stacks import GilWatchdog, StackSampler, stack_of, start_thread
from shoal.trace.record._threads import state_of

_INTERVAL_SECONDS = 0.4
_SECONDS_BETWEEN_WRITES = 5


def _without_stacks(status: dict[str, Any]) -> object:
    """The stack of a busy thread changes at every beat, which is no reason to write the file."""
    return status.get("events"), [thread | {"frames": None} for thread in status.get("threads", [])]


def _ending() -> dict[str, Any]:
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    if isinstance(error, SystemExit):  # torch's spawn turns an exception into a SystemExit.
        error = error.__context__ if error.code else None
    if error is None:
        return {}
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    return {"exception": text[:1000], "frames": stack_of(reversed([*walk_tb(error.__traceback__)]))}


class Heartbeat:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._pid, self._stacks = recorder, os.getpid(), StackSampler()
        self._written: dict[str, Any] = {}
        self._written_at = 0.0
        self._lock = threading.Lock()
        self._has_ended = False
        self._watchdog = GilWatchdog(f"{recorder.stem}.stacks")
        # The file is created early, so that it can say that tracing has stopped even if the disk fills up.
        self._write({})
        start_thread(self._beat)
        run_last_at_exit(self._at_exit)
        # An exception is written before the program's exit handlers run, since the failure may make a handler hang.
        atexit.register(self._at_exit, only_if_failed=True)
        if multiprocessing.parent_process():  # Such a process may not run `atexit`.
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)

    def _write(self, status: dict[str, Any]) -> None:
        recorder = self._recorder
        recorder.flush()
        with open(draft := f"{recorder.stem}.status.tmp", "w") as file:
            json.dump(status | {"time_ns": time.time_ns()}, file)
        os.replace(draft, f"{recorder.stem}.status")
        self._written, self._written_at = status, time.monotonic()

    def _write_stopped(self) -> None:
        """Overwrites the file in place, which needs no free disk space."""
        self._watchdog.turn_off()
        with suppress(OSError), open(f"{self._recorder.stem}.status", "r+") as file:
            file.write('{"stopped": true}')
            file.truncate()

    def _beat(self) -> None:
        main, main_serial = state_of(threading.main_thread()), -1
        while self._recorder.is_on:
            with self._lock:
                if self._has_ended:
                    return
                try:
                    previous, events, main_serial = main_serial, self._recorder.serial, main.last
                    is_idle = main_serial == previous
                    status = {"events": events, "threads": self._stacks.sample()} if is_idle else {}
                    is_due = time.monotonic() > self._written_at + _SECONDS_BETWEEN_WRITES
                    if is_due or _without_stacks(status) != _without_stacks(self._written):
                        self._write(status)
                except Exception as error:
                    self._recorder.stop(error)
            time.sleep(_INTERVAL_SECONDS)
        self._write_stopped()

    def _at_exit(self, only_if_failed: bool = False) -> None:
        if os.getpid() != self._pid:
            return
        ending: dict[str, Any] = {}
        with suppress(Exception):
            ending = _ending()
        if only_if_failed and not ending:
            return
        # The heartbeat may hold the lock for ever if the disk hangs.
        if not self._has_ended and self._lock.acquire(timeout=2):
            self._has_ended = True
            self._watchdog.turn_off()
            with suppress(Exception):
                self._write({"ending": ending}) if self._recorder.is_on else self._write_stopped()
            self._lock.release()
