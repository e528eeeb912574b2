"""Runs an execution graph on real local ranks and sees how far they get, for `shoal reproduce`."""

import ctypes
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from collections import deque
from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist

from shoal.diagnose._actions import ExecutionGraph, Invocation
from shoal.diagnose._dummy_calls import bytes_of, dummy_call
from shoal.diagnose._finding import Fact, merge_facts
from shoal.diagnose._text import describe_exit_code
from shoal.errors import ShoalError, UsageError
from shoal.trace import Trace
from shoal.units import format_size

_MAX_RANKS = 64
_CACHED_CALLS = 8
_MAX_UNAWAITED = 256
_START_TIMEOUT_SECONDS = 120
_NO_TIMEOUT = timedelta(days=1)
_FINISHED = -1  # in place of an action's index
_AT_START = -1  # in place of a rank, for an error before the first action
_PR_SET_PDEATHSIG = 1
_FORK = multiprocessing.get_context("fork")


class Outcome(NamedTuple):
    result: str  # "finished", "is stuck" or "failed"
    calls_issued: int
    facts: list[Fact]  # the ranks' errors, and the calls that never returned


def _raised(error: Exception) -> str:
    return f"raised {type(error).__name__}: " + str(error).partition("\n")[0][:300]


class _Reproduction:
    """The parent creates this before it forks the ranks, which report their progress through shared memory."""

    def __init__(self, trace: Trace, graph: ExecutionGraph, backend: str, folder: str) -> None:
        self._trace, self._graph, self._backend, self._folder = trace, graph, backend, folder
        # For each thread: how many actions it has run, and the index of the action whose call it waits for.
        self.done = _FORK.RawArray("q", len(graph))
        self.waits_in = _FORK.RawArray("q", [0 if thread.actions else _FINISHED for thread in graph])
        self._ready_ranks = _FORK.Value("i", 0)
        self._errors: Any = _FORK.SimpleQueue()  # pairs of a rank and its error
        self._works: dict[Invocation, Any] = {}

    def run_rank(self, rank: int) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        os.environ.update(GLOO_SOCKET_IFNAME="lo", SHOAL_TRACE="", SHOAL_REPLACE="")
        torch.set_num_threads(1)
        try:
            groups = self._create_groups(rank)
            self._dummy_call = lru_cache(_CACHED_CALLS)(
                lambda call: dummy_call(call, groups[call.group], rank)
            )
            for index, thread in enumerate(self._graph):
                if thread.rank == rank and thread.actions:
                    threading.Thread(target=self._run_thread, args=(index,), daemon=True).start()
            with self._ready_ranks.get_lock():
                self._ready_ranks.value += 1
        except Exception as error:
            self._errors.put((_AT_START, _raised(error)))
        # A rank that exited would turn the others' hang into an error.
        threading.Event().wait()

    def _create_groups(self, rank: int) -> dict[str, Any]:
        trace, store = self._trace, dist.FileStore(f"{self._folder}/store", -1)
        dist.init_process_group(
            self._backend, store=store, rank=rank, world_size=trace.size, timeout=_NO_TIMEOUT
        )
        posts = (action for thread in self._graph for action in thread.actions if action.kind == "post")
        used = sorted({action.invocation.call.group for action in posts})
        groups = {key: dist.new_group(list(trace.groups[key].members), _NO_TIMEOUT) for key in used}
        dist.barrier()
        return groups

    def _wait(self, invocation: Invocation) -> None:
        if work := self._works.pop(invocation, None):
            work.wait()

    def _run_thread(self, thread: int) -> None:
        try:
            self._run_actions(thread)
        except Exception as error:
            self._errors.put((self._graph[thread].rank, _raised(error)))

    def _run_actions(self, thread: int) -> None:
        actions, store = self._graph[thread].actions, dist.FileStore(f"{self._folder}/keys", -1)
        unawaited: deque[int] = deque()  # The trace has no waits for the calls from C++.
        for index, action in enumerate(actions):
            invocation, call, self.waits_in[thread] = action.invocation, action.invocation.call, index
            while self.done[action.after_thread] < action.after_count:
                time.sleep(0.001)
            if action.kind == "post":
                self._works[invocation] = self._dummy_call(call)(invocation.peer)
                if call.role == "native" and call.is_collective:
                    unawaited.append(index)
            elif action.kind == "wait":
                self._wait(invocation)
            elif action.kind == "store_set":
                for key in call.keys:
                    store.set(key, "")
            elif action.kind == "store_get":
                store.wait(list(call.keys), _NO_TIMEOUT)
            self.done[thread] = index + 1
            while len(unawaited) > (0 if action is actions[-1] else _MAX_UNAWAITED):
                self.waits_in[thread] = oldest = unawaited.popleft()
                self._wait(actions[oldest].invocation)
        self.waits_in[thread] = _FINISHED

    def wait_for_ranks(self, processes: list[Any], stall_after: float) -> dict[int, str]:
        """Returns the errors by rank, once all threads have finished or none has progressed for a while."""
        errors: dict[int, str] = {}
        progress, progress_time, ready = None, time.monotonic(), self._ready_ranks
        while max(self.waits_in, default=_FINISHED) != _FINISHED or ready.value < len(processes):
            time.sleep(0.02)
            while not self._errors.empty():
                errors.setdefault(*self._errors.get())
            if _AT_START in errors:
                raise ShoalError(f"a local rank could not start: it {errors[_AT_START]}")
            for rank, process in enumerate(processes):
                if (code := process.exitcode) is not None:
                    errors[rank] = describe_exit_code(code)
            if (now := (list(self.done), list(self.waits_in), ready.value, len(errors))) != progress:
                progress, progress_time = now, time.monotonic()
            idle = time.monotonic() - progress_time
            if ready.value < len(processes) and not errors:
                if idle > _START_TIMEOUT_SECONDS:
                    raise ShoalError(f"the local ranks did not start within {_START_TIMEOUT_SECONDS} s")
            elif idle > (min(stall_after, 1) if errors else stall_after):
                break
        return errors


def _check_size(trace: Trace) -> None:
    if trace.size > _MAX_RANKS:
        raise UsageError(
            f"the job has {trace.size} ranks, and at most {_MAX_RANKS} run here; use diagnose --steps"
        )
    sizes = (sorted(map(bytes_of, set(rank.calls)))[-_CACHED_CALLS:] for rank in trace.ranks.values())
    if (needed := sum(map(sum, sizes))) > (free := psutil.virtual_memory().available):
        raise UsageError(
            f"the tensors need {format_size(needed)} of memory, and {format_size(free)} are free"
        )


def reproduce(trace: Trace, graph: ExecutionGraph, backend: str, stall_after: float) -> Outcome:
    _check_size(trace)
    with tempfile.TemporaryDirectory(prefix="shoal-reproduce-") as folder:
        run = _Reproduction(trace, graph, backend, folder)
        processes = [
            _FORK.Process(target=run.run_rank, args=[rank], daemon=True) for rank in range(trace.size)
        ]
        try:
            for process in processes:
                process.start()
            errors = run.wait_for_ranks(processes, stall_after)
            done, waits_in = list(run.done), list(run.waits_in)
        finally:
            for process in (process for process in processes if process.pid):
                process.kill()
                process.join()
    issued, waits = 0, []
    for thread, count, index in zip(graph, done, waits_in, strict=True):
        issued += sum(action.kind == "post" for action in thread.actions[:count])
        # A thread that waits for another thread of its rank is not in a call.
        if index != _FINISHED and done[(last := thread.actions[index]).after_thread] >= last.after_count:
            waits.append(last.invocation.as_fact(trace, "stopped in" if errors else "waits in"))
    facts = [Fact(ranks=[rank], text=text) for rank, text in sorted(errors.items())] + merge_facts(waits)
    return Outcome("failed" if errors else "is stuck" if waits else "finished", issued, facts)
