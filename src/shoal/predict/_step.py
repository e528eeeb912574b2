"""Estimates the time of one step of a workload.

Each kind of pipeline stage is simulated alone, once with one microbatch and once with two. The difference is the
cost of each further microbatch. The first microbatch then passes through all stages in turn, and the others follow
at the rate of the slowest stage.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from shoal.predict._model import Estimate, LatencyModel
from shoal.predict._prediction import BASES
from shoal.workloads import Action, Compute, Layers, Start, Strided, Transfer, Wait, Workload, derive_step

# A stage's totals. A key is _ELAPSED, _COMPUTE, or a group's name with "calls", "bytes", "alone" or "exposed".
Totals = defaultdict[tuple[str, str], float]
_ELAPSED, _COMPUTE = ("", "elapsed"), ("", "compute")


@dataclass(frozen=True)
class GroupEstimate:
    """One group's communication, in the pipeline stage where it takes longest."""

    group: str
    ranks: int
    nodes: int
    calls: int
    size_bytes: int
    alone_seconds: float  # if nothing overlapped it
    exposed_seconds: float  # the part that is not hidden behind other work
    basis: str


@dataclass(frozen=True)
class StepEstimate:
    workload: str
    ranks: int
    seconds: float
    low_seconds: float
    high_seconds: float
    compute_seconds: float
    bubble_seconds: float  # the time that the busiest stage waits for the others
    groups: list[GroupEstimate]


def ranks_on_a_node(group: Strided, ranks: int, node_size: int) -> int:
    """How many of a group's ranks share a node, for the worst-placed group of this shape in a job of `ranks`."""
    span = group.stride * group.size
    if ranks <= node_size or node_size % span == 0:
        return group.size
    return math.ceil(group.size / 2) if span < node_size else max(node_size // group.stride, 1)


def _simulate(
    actions: list[Action], seconds_of: Callable[[Transfer], float], rate: float | None, is_serial: bool
) -> Totals:
    """`rate` is in FLOP/s. A group runs one call at a time. If `is_serial`, as on a CPU, so does the whole rank."""
    totals: Totals = defaultdict(float)
    queue_ends: dict[str, float] = defaultdict(float)
    call_ends: dict[Start, float] = {}
    now = 0.0
    for action in actions:
        if isinstance(action, Compute):
            totals[_COMPUTE] += (seconds := action.flops / rate if rate else 0)
            now += seconds
            continue
        if isinstance(action, Wait):
            group, end = action.start.transfer.group, call_ends.pop(action.start)
        else:
            transfer = action.transfer if isinstance(action, Start) else action
            if (group := transfer.group) == "pp":  # The caller adds the transfers between stages.
                continue
            seconds, queue = seconds_of(transfer), "" if is_serial else group
            queue_ends[queue] = end = max(now, queue_ends[queue]) + seconds
            totals[group, "calls"] += 1
            totals[group, "bytes"] += transfer.size_bytes
            totals[group, "alone"] += seconds
            if isinstance(action, Start):
                call_ends[action] = end
                continue
        totals[group, "exposed"] += max(end - now, 0)
        now = max(now, end)
    totals[_ELAPSED] = now
    return totals


def _busiest(stages: list[Totals]) -> float:
    return max(totals[_ELAPSED] + totals["pp", "exposed"] for totals in stages)


class StepEstimator:
    def __init__(self, model: LatencyModel, workload: Workload, flops_per_second: float | None) -> None:
        self._model, self._workload, self._plan, self._rate = model, workload, workload.plan, flops_per_second
        self._node_size, self._groups = model._largest_node, workload.plan.groups()
        self._layers = Layers(workload)
        self._bases: dict[str, set[str]] = defaultdict(set)
        self._cached_call, self._cached_actions = cache(self._estimate_call), cache(self._actions)

    def _estimate_call(self, call: Transfer) -> Estimate:
        group, node_size = self._groups[call.group], self._node_size
        local = ranks_on_a_node(group, self._plan.ranks, node_size)
        per_node = node_size if local == group.size else local
        # All groups of this name send at once, so every rank of a node shares its NICs.
        found = self._model._cached_estimate(
            call.operation, call.size_bytes, group.size, per_node, call.dtype, node_size
        )
        self._bases[call.group].add(found.basis)
        return found

    def _actions(self, stage: int, microbatches: int) -> list[Action]:
        plan = replace(self._plan, microbatches=microbatches)
        return derive_step(Workload(self._workload.model, plan), stage)

    def _kind_of(self, stage: int) -> tuple[object, ...]:
        """Stages of one kind take the same time, so only one of them is simulated."""
        layers, has_experts = self._workload.layers_of(stage), self._workload.model.has_experts
        return stage == 0, stage == self._plan.pp - 1, len(layers), sum(map(has_experts, layers))

    def _run(self, field: str) -> tuple[float, list[Totals]]:
        """Returns the step's time and each stage's totals, if each call takes this `field` of its Estimate."""
        plan, count = self._plan, self._plan.microbatches
        is_on_cpu = self._model._system.backend in ("shoal", "gloo")

        def seconds_of(transfer: Transfer) -> float:
            return float(getattr(self._cached_call(transfer), field))

        by_kind: dict[tuple[object, ...], list[Totals]] = {}
        stages, per_microbatch, once_per_step, periods = [], [], [], []
        pp_call = next(self._layers.pipeline_transfer(), None)
        pp_seconds = seconds_of(pp_call) if pp_call else 0
        for stage in range(plan.pp):
            if (kind := self._kind_of(stage)) not in by_kind:
                simulated = (1, 2) if count > 1 or pp_call else (1,)
                runs = (self._cached_actions(stage, microbatches) for microbatches in simulated)
                by_kind[kind] = [_simulate(actions, seconds_of, self._rate, is_on_cpu) for actions in runs]
            one, two = by_kind[kind][0], by_kind[kind][-1]  # the totals of one microbatch, and of two
            totals: Totals = defaultdict(float)
            totals |= {key: one[key] + (count - 1) * (two[key] - one[key]) for key in two}
            neighbours, warm_up = (stage > 0) + (stage < plan.pp - 1), min(plan.pp - 1 - stage, count)
            if pp_call:
                calls = neighbours * count
                if plan.step == "train":  # During the warm-up of 1F1B, sends and receives are not batched.
                    calls += neighbours * warm_up + (stage > 0 and warm_up < count)
                totals["pp", "calls"], totals["pp", "bytes"] = calls, calls * pp_call.size_bytes
                totals["pp", "alone"] = totals["pp", "exposed"] = calls * pp_seconds
            stages.append(totals)
            per_microbatch.append(two[_ELAPSED] - one[_ELAPSED])
            once_per_step.append(one[_ELAPSED] - per_microbatch[-1])
            periods.append(per_microbatch[-1] + neighbours * pp_seconds)
        # The first microbatch passes all stages. Each later one adds the period of the slowest stage.
        first = sum(per_microbatch) + (plan.pp - 1) * (1 if plan.step == "decode" else 2) * pp_seconds
        return max(first + (count - 1) * max(periods) + max(once_per_step), _busiest(stages)), stages

    def lower_bound(self) -> float:
        """A bound on `seconds` that is cheap to compute. It counts only the layers, without data parallelism."""
        plan, model, layers = self._plan, self._workload.model, self._layers

        @cache
        def layer_seconds(has_experts: bool) -> float:
            actions: list[Action] = []
            for backward in (False, True) if plan.step == "train" else (False,):
                actions += layers.attention(backward)
                actions += layers.feed_forward(model.dense_layers if has_experts else 0, backward)
            totals = _simulate(
                actions, lambda call: self._cached_call(call).seconds, self._rate, is_serial=False
            )
            return totals[_ELAPSED]

        by_stage = map(self._workload.layers_of, range(plan.pp))
        stages = [sum(layer_seconds(model.has_experts(layer)) for layer in stage) for stage in by_stage]
        return sum(stages) + (plan.microbatches - 1) * max(stages)

    def seconds(self) -> float:
        return self._run("seconds")[0]

    def estimate(self) -> StepEstimate:
        (seconds, stages), groups = self._run("seconds"), []
        for name, group in self._groups.items():
            totals = max(stages, key=lambda totals: totals[name, "alone"])
            if calls := round(totals[name, "calls"]):
                nodes = math.ceil(group.size / ranks_on_a_node(group, self._plan.ranks, self._node_size))
                size, basis = round(totals[name, "bytes"]), max(self._bases[name], key=BASES.index)
                alone, exposed = totals[name, "alone"], max(totals[name, "exposed"], 0)
                groups.append(GroupEstimate(name, group.size, nodes, calls, size, alone, exposed, basis))
        low, high = self._run("low")[0], self._run("high")[0]
        compute = max(totals[_COMPUTE] for totals in stages)
        bubble = (seconds - _busiest(stages)) * (self._plan.pp > 1)
        return StepEstimate(
            str(self._workload), self._plan.ranks, seconds, low, high, compute, bubble, groups
        )
