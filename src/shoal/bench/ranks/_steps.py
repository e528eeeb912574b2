"""Measures a workload's step or a trace's replay, and how much of each group's communication the compute hid."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from statistics import median
from typing import Any

import torch

from shoal.bench._tasks import Outcome, ProgramTask, ReplayTask, StepTask
from shoal.bench._workload import by_itself, steps_of, traffic_of
from shoal.bench.ranks._buffers import Buffers
from shoal.bench.ranks._driver import Calls
from shoal.bench.ranks._matmul import Matmuls
from shoal.bench.ranks._program import Program, Slot, assign_slots
from shoal.bench.ranks._rounds import race
from shoal.bench.ranks._session import Session
from shoal.bench.ranks._stopwatch import time_each
from shoal.bench.ranks._tally import Tally, merge, timing_of, verdict
from shoal.bench.ranks._torch_driver import TorchDriver, barrier_of
from shoal.results import GroupCost
from shoal.workloads import Action, Compute, Start, Transfer, Wait, transfers_in

Seconds = dict[str, float]  # by group


def shares_of_a_step(actions: list[Action], times: Sequence[float]) -> tuple[Seconds, Seconds, float]:
    """How long each group held the step up, how much compute ran while it had a call under way, and all compute."""
    exposed: Seconds = defaultdict(float)
    covered: Seconds = defaultdict(float)
    running: Counter[str] = Counter()
    compute = 0.0
    for action, seconds in zip(actions, times, strict=True):
        if isinstance(action, Compute):
            compute += seconds
            for group in +running:
                covered[group] += seconds
            continue
        start = action.start if isinstance(action, Wait) else action
        group = (start.transfer if isinstance(start, Start) else start).group
        exposed[group] += seconds
        running[group] += isinstance(action, Start) - isinstance(action, Wait)
    return exposed, covered, compute


def hidden_seconds(serial: Seconds, exposed: Seconds, covered: Seconds, slowdown: float) -> Seconds:
    """Time that was only moved into the compute, by slowing it down, does not count as hidden."""
    overlapped = {
        group: min(max(serial[group] - exposed[group], 0), covered.get(group, 0)) for group in serial
    }
    total = sum(overlapped.values())
    kept = min(max(1 - slowdown / total, 0), 1) if total else 0
    return {group: seconds * kept for group, seconds in overlapped.items()}


def _costlier(one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    def weight(cost: dict[str, Any]) -> tuple[float, float]:
        return cost["alone_seconds"] or 0, cost["exposed_seconds"]

    return one | {group: max(cost, one.get(group, cost), key=weight) for group, cost in other.items()}


class _Backend:
    def __init__(
        self,
        session: Session,
        task: ProgramTask,
        name: str,
        groups: dict[str, list[int]],
        actions: list[Action],
        slots: list[Slot | None],
        matmuls: Matmuls | None,
        device: torch.device,
    ) -> None:
        self._session, self._task, self._name, self._device = session, task, name, device
        self._actions, self._slots, self._matmuls = actions, slots, matmuls
        self._groups, self._tally = groups, Tally()
        self._times: list[list[float]] = []
        self._serial_times: list[list[float]] = []

    def _bind(self) -> None:
        session, driver = self._session, self._session.driver
        assert isinstance(driver, TorchDriver)
        groups = {
            name: driver.open(self._name, (session.serial, name), members, self._device)
            for name, members in self._groups.items()
        }
        everyone = driver.open(
            self._name, self._task.placement, list(range(session.control.size)), self._device
        )
        self._program = Program(self._actions, self._slots, groups, self._matmuls)
        self._calls = driver.watch(Calls(self._program.calls, barrier_of(everyone, self._device)))

        self._serial = driver.watch(Calls(self._program.serial_calls, self._calls.barrier))

    def _check(self) -> None:
        if self._task.verify:
            self._tally.note_error(self._program.run_checked(self._task.backends.index(self._name) << 32))

    def prepare(self) -> None:
        self._session.together(self._bind)
        self._session.together(self._check)

    def _time(self, calls: Calls) -> list[float]:
        return self._session.together(lambda: time_each(calls.each, self._device, calls.barrier))

    def run_round(self, iterations: int, timed: bool) -> None:
        times = self._time(self._calls)
        serial_times = self._time(self._serial) if self._matmuls else times
        if timed:
            self._times.append(times)
            self._serial_times.append(serial_times)
            self._tally.rounds.append([sum(times)])

    def _medians(self, steps: list[list[float]]) -> tuple[Seconds, Seconds, float]:
        exposures, covers, computes = zip(
            *(shares_of_a_step(self._actions, times) for times in steps), strict=True
        )
        exposed, covered = (
            {group: median(step[group] for step in side) for group in exposures[0]}
            for side in (exposures, covers)
        )
        return exposed, covered, median(computes)

    def _alone(self) -> Seconds:
        """From the calls' own measurements. A group is left out if one of its calls has none."""
        session = self._session
        if not isinstance(self._task, StepTask):
            return {}
        kinds = list(
            dict.fromkeys(
                transfer for step in steps_of(self._task.workload) for transfer in transfers_in(step)
            )
        )
        medians = session.control.broadcast(
            [session.medians.get((self._name, kind.group, by_itself(kind))) for kind in kinds]
        )
        by_kind = dict(zip(kinds, medians, strict=True))
        by_group: dict[str, list[Any]] = {}
        for transfer in transfers_in(self._actions):
            by_group.setdefault(transfer.group, []).append(by_kind[transfer])
        return {group: sum(times) for group, times in by_group.items() if None not in times}

    def _costs(self) -> dict[str, Any]:
        transfers = transfers_in(self._actions)
        exposed, covered, in_step = self._medians(self._times)
        serial, _, unhindered = self._medians(self._serial_times)
        self._tally.apart = {"in_step": in_step, "alone": unhindered}
        alone = self._alone()
        hidden = hidden_seconds(serial, exposed, covered, in_step - unhindered)
        return {
            group: GroupCost(
                group=group,
                ranks=len(self._groups[group]),
                calls=sum(transfer.group == group for transfer in transfers),
                size_bytes=sum(transfer.size_bytes for transfer in transfers if transfer.group == group),
                alone_seconds=alone.get(group),
                exposed_seconds=exposed[group],
                serial_seconds=serial[group] if self._matmuls else None,
                hidden_share=hidden[group] / serial[group] if self._matmuls and serial[group] else None,
            ).model_dump()
            for group in exposed
        }

    def finish(self) -> Outcome:
        session, task = self._session, self._task
        session.together(self._check)
        costs = session.control.gather(self._costs(), _costlier)
        summary = session.control.gather(self._tally.summary(session.rank, session.control.size), merge)
        step = task.outcome(self._name, *verdict(summary, task.verify))
        step.time_seconds, step.timing = timing_of(summary, session.control.size, session.host_of)
        step.device = session.driver.device_name(self._device)
        step.groups = [GroupCost(**costs[group]) for group in self._groups if group in costs]
        if task.compute:
            step.compute_in_step_seconds = summary["apart"]["in_step"]
            step.compute_alone_seconds = summary["apart"]["alone"] if self._matmuls else None
        return step


def _own_program(task: ProgramTask, rank: int) -> tuple[list[Action], dict[str, list[int]]]:
    """The actions, and the members of each group; none for a group that the rank is not in."""
    if isinstance(task, ReplayTask):
        return task.programs[rank], {
            name: members * (rank in members) for name, members in task.groups.items()
        }
    assert isinstance(task, StepTask)
    plan = task.workload.plan
    actions = steps_of(task.workload)[rank * plan.pp // plan.ranks]
    groups = {name: pattern.members(rank) for name, pattern in plan.groups().items()}
    return [action for action in actions if task.compute or not isinstance(action, Compute)], groups


def measure_step(session: Session, task: ProgramTask) -> list[Outcome]:
    actions, groups = _own_program(task, session.rank)

    def buffers_for(device: torch.device, transfer: Transfer) -> Buffers:
        members = groups[transfer.group]
        buffers = Buffers(
            traffic_of(transfer), members.index(session.rank), len(members), session.seed(members), 1, device
        )
        buffers.clear()
        return buffers

    def allocate() -> tuple[list[Slot | None], Matmuls | None, torch.device]:
        device = session.device(task, task.placement)
        matmuls = None
        if task.compute and isinstance(task, StepTask):
            plan = task.workload.plan
            matmuls = Matmuls(plan.tokens, task.workload.model.hidden, plan.dtype, device)
        return assign_slots(actions, task.device, partial(buffers_for, device)), matmuls, device

    def enter(names: Sequence[str]) -> list[_Backend]:
        shared = session.together(allocate)
        return [_Backend(session, task, name, groups, actions, *shared) for name in names]

    return race(session, task, 1, enter)
