"""Runs a program on real local ranks, and sees how far they get."""

import ctypes
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from collections import deque
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from typing import Any

import psutil
import torch
import torch.distributed as dist

from shoal.diagnose._program import Operation, Strand
from shoal.diagnose._reissue import Issue, bytes_of, prepare
from shoal.errors import ShoalError, UsageError
from shoal.trace import Call, Trace
from shoal.units import format_size

MAX_RANKS = 64
_CALLS_KEPT_READY = 8
_MAX_UNAWAITED = 256
_SECONDS_TO_START = 120
_PR_SET_PDEATHSIG = 1
_FORK = multiprocessing.get_context("fork")


@dataclass
class Outcome:
    issued: int
    waits: list[Operation]  # that never ended
    errors: dict[int, str]  # by rank


class _Shared:
    """What the ranks tell their parent, by strand."""

    def __init__(self, strands: int) -> None:
        self.at = _FORK.RawArray("q", strands)
        # The step whose call it waits for, or -1 once it has ended.
        self.waits_for = _FORK.RawArray("q", strands)
        self.ready = _FORK.Value("i", 0)
        self.errors: Any = _FORK.SimpleQueue()


class _Rank:
    def __init__(
        self, rank: int, trace: Trace, strands: list[Strand], shared: _Shared, backend: str, folder: str
    ) -> None:
        self._rank, self._strands, self._shared = rank, strands, shared
        self._path = os.path.join(folder, "keys")
        store, timeout = dist.FileStore(os.path.join(folder, "store"), -1), timedelta(days=1)
        dist.init_process_group(backend, store=store, rank=rank, world_size=trace.size, timeout=timeout)
        used = {
            step.operation.call.group for strand in strands for step in strand.steps if step.kind == "post"
        }
        self._groups = {key: dist.new_group(list(trace.groups[key].members), timeout) for key in sorted(used)}
        dist.barrier()
        self._works: dict[Operation, Any] = {}
        self._prepared = lru_cache(_CALLS_KEPT_READY)(self._prepare)

    def _prepare(self, call: Call) -> Issue:
        return prepare(call, self._groups[call.group], self._rank)

    def _wait(self, operation: Operation) -> None:
        if work := self._works.pop(operation, None):
            work.wait()

    def _run(self, number: int) -> None:
        shared, store = self._shared, dist.FileStore(self._path, -1)
        unawaited: deque[tuple[int, Operation]] = deque()  # calls from C++
        for at, step in enumerate(self._strands[number].steps):
            operation, shared.waits_for[number] = step.operation, at
            while shared.at[step.strand] < step.steps:
                time.sleep(0.001)
            if step.kind == "post":
                self._works[operation] = self._prepared(operation.call)(operation.peer)
                unawaited += [(at, operation)] * (
                    operation.call.role == "native" and operation.call.is_collective
                )
            elif step.kind == "wait":
                self._wait(operation)
            elif step.kind == "store_set":
                for key in operation.call.keys:
                    store.set(key, "")
            elif step.kind == "store_get":
                store.wait(list(operation.call.keys), timedelta(days=1))
            shared.at[number] = at + 1
            while len(unawaited) > _MAX_UNAWAITED * (at + 1 < len(self._strands[number].steps)):
                shared.waits_for[number], oldest = unawaited.popleft()
                self._wait(oldest)
        shared.waits_for[number] = -1

    def _run_and_report(self, number: int) -> None:
        try:
            self._run(number)
        except Exception as error:
            self._shared.errors.put((self._rank, _raised(error)))

    def start(self) -> None:
        for number, strand in enumerate(self._strands):
            if strand.rank == self._rank and strand.steps:
                threading.Thread(target=self._run_and_report, args=(number,), daemon=True).start()


def _raised(error: Exception) -> str:
    return f"raised {type(error).__name__}: " + str(error).partition("\n")[0][:300]


def _main(rank: int, trace: Trace, strands: list[Strand], shared: _Shared, backend: str, folder: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", SHOAL_TRACE="", SHOAL_REPLACE="")
    torch.set_num_threads(1)
    try:
        _Rank(rank, trace, strands, shared, backend, folder).start()
        with shared.ready.get_lock():
            shared.ready.value += 1
    except Exception as error:
        shared.errors.put((-1, _raised(error)))
    # A rank that left would turn the others' hang into an error.
    threading.Event().wait()


def _check(trace: Trace) -> None:
    if trace.size > MAX_RANKS:
        raise UsageError(
            f"the job has {trace.size} ranks, and at most {MAX_RANKS} are replayed; use diagnose --replay"
        )
    sizes = (sorted(map(bytes_of, set(rank.calls)))[-_CALLS_KEPT_READY:] for rank in trace.ranks.values())
    if (needed := sum(map(sum, sizes))) > (free := psutil.virtual_memory().available):
        raise UsageError(
            f"the replay takes {format_size(needed)} of memory, and {format_size(free)} are free"
        )


def _follow(processes: list[Any], shared: _Shared, patience: float) -> dict[int, str]:
    """Until all have ended, or none has moved for a while. Gives the errors."""
    errors: dict[int, str] = {}
    seen, moved_at = None, time.monotonic()
    while max(shared.waits_for, default=-1) >= 0 or shared.ready.value < len(processes):
        time.sleep(0.02)
        while not shared.errors.empty():
            errors.setdefault(*shared.errors.get())
        if -1 in errors:
            raise ShoalError(f"a rank of the replay could not start: it {errors[-1]}")
        for rank, process in enumerate(processes):
            if (code := process.exitcode) is not None:
                errors[rank] = (
                    f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
                )
        if (now := (list(shared.at), list(shared.waits_for), shared.ready.value, len(errors))) != seen:
            seen, moved_at = now, time.monotonic()
        is_starting = shared.ready.value < len(processes)
        if time.monotonic() - moved_at > (
            min(patience, 1) if errors else _SECONDS_TO_START if is_starting else patience
        ):
            if is_starting and not errors:
                raise ShoalError(f"the replay's ranks did not start within {_SECONDS_TO_START} s")
            break
    return errors


def replay(trace: Trace, strands: list[Strand], backend: str, patience: float) -> Outcome:
    _check(trace)
    shared = _Shared(len(strands))
    for number, strand in enumerate(strands):
        shared.waits_for[number] = 0 if strand.steps else -1
    with tempfile.TemporaryDirectory(prefix="shoal-replay-") as folder:
        processes = [
            _FORK.Process(target=_main, args=(rank, trace, strands, shared, backend, folder), daemon=True)
            for rank in range(trace.size)
        ]
        try:
            for process in processes:
                process.start()
            errors = _follow(processes, shared, patience)
            places = list(zip(strands, shared.at, shared.waits_for, strict=True))
        finally:
            for process in (process for process in processes if process.pid):
                process.kill()
                process.join()
    issued = sum(step.kind == "post" for strand, at, _ in places for step in strand.steps[:at])
    stopped = [strand.steps[at] for strand, _, at in places if at >= 0]
    return Outcome(
        issued, [step.operation for step in stopped if places[step.strand][1] >= step.steps], errors
    )
