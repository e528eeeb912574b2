"""Measures a `StepTask`, and how much of each group's communication is hidden behind compute."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median
from typing import Any

from shoal.bench._step_task import StepTask, spec_of, standalone_spec
from shoal.bench.ranks._buffers import Buffers
from shoal.bench.ranks._driver import BoundCalls
from shoal.bench.ranks._matmul import Matmuls
from shoal.bench.ranks._measurer import Measurer
from shoal.bench.ranks._program import Program, Slot, assign_slots
from shoal.bench.ranks._timer import time_each
from shoal.bench.ranks._torch_driver import barrier_of
from shoal.results import GroupCost
from shoal.workloads import Action, Compute, Start, Transfer, Wait, transfers_in

Seconds = dict[str, float]  # by group


def break_down_step(actions: list[Action], times: Sequence[float]) -> tuple[Seconds, Seconds, float]:
    """Returns how long each group blocked the step, how much compute overlapped its calls, and all compute time."""
    exposed: Seconds = defaultdict(float)
    overlapping: Seconds = defaultdict(float)
    running: Counter[str] = Counter()
    compute = 0.0
    for action, seconds in zip(actions, times, strict=True):
        if isinstance(action, Compute):
            compute += seconds
            for group in +running:  # the groups with a count above 0
                overlapping[group] += seconds
            continue
        start = action.start if isinstance(action, Wait) else action
        group = (start.transfer if isinstance(start, Start) else start).group
        exposed[group] += seconds
        running[group] += isinstance(action, Start) - isinstance(action, Wait)
    return exposed, overlapping, compute


def hidden_seconds(serial: Seconds, exposed: Seconds, overlapping: Seconds, slowdown: float) -> Seconds:
    """The time that overlap saved for each group, less the group's share of the compute's `slowdown`."""
    saved = {
        group: min(max(serial[group] - exposed[group], 0), overlapping.get(group, 0)) for group in serial
    }
    total = sum(saved.values())
    kept = min(max(1 - slowdown / total, 0), 1) if total else 0
    return {group: seconds * kept for group, seconds in saved.items()}


def _higher_costs(one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    def weight(cost: dict[str, Any]) -> tuple[float, float]:
        return cost["alone_seconds"] or 0, cost["exposed_seconds"]

    return one | {group: max(cost, one.get(group, cost), key=weight) for group, cost in other.items()}


class StepMeasurer(Measurer):
    """With matmuls, each round also runs the step serially, without overlap, as the baseline for what is hidden."""

    task: StepTask
    shared: tuple[list[Slot | None], Matmuls | None]

    def allocate(self) -> tuple[list[Slot | None], Matmuls | None]:
        task, groups = self.task, self.task.groups_of(self.context.rank)

        def new_buffers(transfer: Transfer) -> Buffers:
            return self.context.new_buffers(spec_of(transfer), groups[transfer.group], 1, self.device)

        matmuls = Matmuls(*task.matmuls, self.device) if task.matmuls else None
        return assign_slots(task.actions_of(self.context.rank), task.device, new_buffers), matmuls

    def _bind(self) -> None:
        driver, (slots, matmuls) = self.context.driver, self.shared
        groups = {
            name: driver.group(self.backend, (self.context.task_index, name), members, self.device)
            for name, members in self._groups.items()
        }
        barrier = barrier_of(self.group(), self.device)
        self._program = Program(self._actions, slots, groups, matmuls)
        self._overlapped = driver.track(BoundCalls(self._program.calls, barrier))
        self._serial = driver.track(BoundCalls(self._program.serial_calls, barrier))

    def _verify(self) -> None:
        if self.task.verify:
            self.samples.note_error(self._program.run_verified(self.iteration))

    def prepare(self) -> None:
        rank = self.context.rank
        self._actions, self._groups = self.task.actions_of(rank), self.task.groups_of(rank)
        self._times: list[list[float]] = []  # by round and action
        self._serial_times: list[list[float]] = []
        self.on_all_ranks(self._bind)
        self.on_all_ranks(self._verify)

    def _time(self, bound: BoundCalls) -> list[float]:
        return self.on_all_ranks(lambda: time_each(bound.calls, self.device, bound.barrier))

    def run_round(self, iterations: int, timed: bool) -> None:
        times = self._time(self._overlapped)
        serial_times = self._time(self._serial) if self.task.matmuls else times
        if timed:
            self._times.append(times)
            self._serial_times.append(serial_times)
            self.samples.rounds.append([sum(times)])

    def _median_breakdown(self, rounds: list[list[float]]) -> tuple[Seconds, Seconds, float]:
        breakdowns = [break_down_step(self._actions, times) for times in rounds]
        exposed, overlapping, compute = zip(*breakdowns, strict=True)

        def medians(by_round: Sequence[Seconds]) -> Seconds:
            return {group: median(seconds[group] for seconds in by_round) for group in exposed[0]}

        return medians(exposed), medians(overlapping), median(compute)

    def _standalone_seconds(self) -> dict[Transfer, float | None]:
        """The median of each call when an earlier task measured it by itself, or None if that task failed."""
        calls, known = self.task.standalone, self.context.median_seconds
        medians = [known.get((self.backend, call.group, standalone_spec(call))) for call in calls]
        return dict(zip(calls, self.context.control.broadcast(medians), strict=True))

    def _group_costs(self) -> dict[str, Any]:
        exposed, overlapping, compute = self._median_breakdown(self._times)
        serial, _, serial_compute = self._median_breakdown(self._serial_times)
        self.samples.other_seconds = {"in_step": compute, "alone": serial_compute}
        hidden = hidden_seconds(serial, exposed, overlapping, compute - serial_compute)
        standalone, transfers, costs = self._standalone_seconds(), transfers_in(self._actions), {}
        for group in exposed:
            calls = [call for call in transfers if call.group == group]
            alone: list[Any] = list(map(standalone.get, calls))
            costs[group] = GroupCost(
                group=group,
                ranks=len(self._groups[group]),
                calls=len(calls),
                size_bytes=sum(call.size_bytes for call in calls),
                alone_seconds=None if None in alone else sum(alone),
                exposed_seconds=exposed[group],
                serial_seconds=serial[group] if self.task.matmuls else None,
                hidden_share=hidden[group] / serial[group] if self.task.matmuls and serial[group] else None,
            ).model_dump()
        return costs

    def finish(self) -> Any:
        self.on_all_ranks(self._verify)
        costs = self.context.control.reduce(self._group_costs(), _higher_costs)
        step, summary = self.collect()
        step.groups = [GroupCost(**costs[group]) for group in self._groups if group in costs]
        if self.task.compute:
            step.compute_in_step_seconds = summary["apart"]["in_step"]
            step.compute_alone_seconds = summary["apart"]["alone"] if self.task.matmuls else None
        return step
