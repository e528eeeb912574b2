"""Measures one kind of call.

In a round every rank fills its buffers, all wait for each other, the calls run back to back, all wait again, and
only then does anyone check. So nothing but the calls is timed, and no rank's checking slows another's call.
"""

import statistics
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

import torch

from shoal.bench._libraries import algorithm_in_log
from shoal.bench._memory import calls_in_a_round
from shoal.bench._tasks import CallTask, Outcome
from shoal.bench.ranks._buffers import Buffers
from shoal.bench.ranks._driver import Calls
from shoal.bench.ranks._matmul import time_one_matmul
from shoal.bench.ranks._rounds import race
from shoal.bench.ranks._session import Session
from shoal.bench.ranks._stopwatch import Call, time_each
from shoal.bench.ranks._tally import Tally, merge, timing_of, verdict

_LATE_SECONDS = 0.02


def _in_a_thread(call: Call) -> Future[object]:
    future: Future[object] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def time_copy_from_host(sent: torch.Tensor) -> float:
    """The input goes to the host, is wiped, and comes back, so the call's check covers the copy too."""
    on_host = torch.empty(len(sent), dtype=torch.uint8, pin_memory=not sent.is_cpu).copy_(sent)
    sent.zero_()
    return time_each([partial(sent.copy_, on_host, non_blocking=True)], sent.device)[0]


class CallContender:
    def __init__(
        self, session: Session, task: CallTask, name: str, members: list[int], buffers: Buffers | None
    ) -> None:
        """A rank that takes no part has no members and no buffers."""
        self._session, self._task, self._name, self._members, self._buffers = (
            session,
            task,
            name,
            members,
            buffers,
        )
        self._tally = Tally()
        self._calls: Calls | None = None
        self._host_copies: list[float] = []
        self._algorithm = ""
        # The backends share the buffers, so they must not share iterations.
        self._iteration = task.backends.index(name) << 32

    def _open(self) -> object:
        device = self._buffers.device if self._buffers else torch.device("cpu")
        return self._session.driver.open(self._name, self._task.placement, self._members, device)

    def _bind(self) -> None:
        start = time.perf_counter()
        group = self._open()
        self._tally.apart["group"] = time.perf_counter() - start
        if self._buffers:
            self._calls = self._session.driver.bind(group, self._buffers)
            if self._task.matmul:
                self._tally.apart["matmul"] = time_one_matmul(self._task.traffic.dtype, self._buffers.device)

    def prepare(self) -> None:
        self._session.together(self._bind)

    def _fill(self) -> None:
        if self._buffers and self._calls:
            if self._task.verify:
                self._buffers.fill(self._iteration)
            self._iteration += len(self._calls.each)
            if self._task.from_host and self._task.framework != "jax":
                self._host_copies.append(time_copy_from_host(self._buffers.sent()))
            start = time.perf_counter()
            self._calls.upload()
            if self._task.from_host and self._task.framework == "jax":
                self._host_copies.append((time.perf_counter() - start) / len(self._calls.each))

    def _time(self, iterations: int) -> list[float]:
        if not (self._buffers and self._calls):
            return []
        calls = self._calls
        calls.barrier()  # This one absorbs the waking up, and the next lines the ranks up.
        return time_each((calls.each * iterations)[:iterations], self._buffers.device, calls.barrier)

    def _check(self, iterations: int) -> None:
        if self._buffers and self._calls and self._task.verify:
            self._calls.download()
            self._tally.note_error(self._buffers.first_error(iterations))

    def run_round(self, iterations: int, timed: bool) -> None:
        self._session.together(self._fill)
        self._session.new_library_output()
        times = self._session.together(partial(self._time, iterations))
        if timed and times:
            self._tally.rounds.append(times)
        if output := self._session.new_library_output():
            self._algorithm = (
                algorithm_in_log(output, self._name, self._task.traffic.operation) or self._algorithm
            )
        self._session.together(partial(self._check, iterations))

    def _check_barrier(self, late: int) -> None:
        """One rank stays away, and nobody may get through meanwhile. No clock is compared, so no alarm is false."""
        is_late = not self._members or self._members[late] == self._session.rank

        def come_early() -> Future[object] | None:
            if is_late or not self._calls:
                return None
            entered = _in_a_thread(self._calls.barrier)
            time.sleep(_LATE_SECONDS)
            if entered.done() and not entered.exception():
                self._tally.note_error(f"it left the barrier before rank {self._members[late]} had entered")
            return entered

        entered = self._session.together(come_early)
        self._session.together(lambda: entered.result() if entered else self._calls and self._calls.barrier())

    def finish(self) -> Outcome:
        session, task = self._session, self._task
        if task.traffic.operation == "barrier" and task.verify:
            self._check_barrier(late=0)
            self._check_barrier(late=-1)
        if self._host_copies:
            self._tally.apart["host_copy"] = statistics.median(self._host_copies)
        summary = session.control.gather(self._tally.summary(session.rank, session.control.size), merge)
        measurement = task.outcome(self._name, *verdict(summary, task.verify))
        if session.rank == 0 and self._buffers:
            measurement.time_seconds, measurement.timing = timing_of(
                summary, session.control.size, session.host_of
            )
            measurement.host_copy_seconds = summary["apart"].pop("host_copy", None)
            measurement.setup_seconds = summary["apart"]
            measurement.nodes = len({session.topology.node_of[rank] for rank in self._members})
            measurement.device = session.driver.device_name(self._buffers.device)
            measurement.algorithm = self._algorithm or session.driver.algorithm(
                self._open(), task.traffic.operation
            )
            session.medians[self._name, task.placement.name, task.traffic] = measurement.time_seconds
        return measurement


def allocate_buffers(session: Session, task: CallTask, members: list[int]) -> Buffers:
    copies, device = calls_in_a_round(task) if task.verify else 1, session.device(task, task.placement)
    buffers = Buffers(
        task.traffic, members.index(session.rank), len(members), session.seed(members), copies, device
    )
    buffers.clear()
    return buffers


def measure_calls(session: Session, task: CallTask) -> list[Outcome]:
    members = task.placement.members(session.rank, session.topology)

    def enter(names: Sequence[str]) -> list[CallContender]:
        buffers = session.together(lambda: allocate_buffers(session, task, members) if members else None)
        return [CallContender(session, task, name, members, buffers) for name in names]

    return race(session, task, calls_in_a_round(task), enter)
