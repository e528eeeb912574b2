"""Prices one step of a workload.

Each kind of pipeline stage is played through by itself, with one microbatch and with two. The difference is what
every further one costs. The first microbatch then passes all stages in turn, and the others follow at the slowest
one's pace.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from shoal.predict._guess import BASES
from shoal.predict._model import Estimate, LatencyModel
from shoal.workloads import Action, Compute, Layers, Start, Strided, Transfer, Wait, Workload, derive_step

_STEP, _COMPUTE = ("", "step"), ("", "compute")
# By group and by "calls", "bytes", "alone" or "exposed"; and the two above.
Tally = defaultdict[tuple[str, str], float]


@dataclass(frozen=True)
class GroupPrice:
    """On the stage where it is largest."""

    group: str
    ranks: int
    nodes: int
    calls: int
    size_bytes: int
    alone_seconds: float
    exposed_seconds: float  # for which it holds the step up
    basis: str


@dataclass(frozen=True)
class StepPrice:
    workload: str
    ranks: int
    seconds: float
    low_seconds: float
    high_seconds: float
    compute_seconds: float
    bubble_seconds: float  # for which the busiest stage waits for the others
    groups: list[GroupPrice]


def ranks_on_a_node(group: Strided, ranks: int, node: int) -> int:
    """How many of a group's ranks share a node, for the group that lies worst."""
    span = group.stride * group.size
    if ranks <= node or node % span == 0:
        return group.size
    return math.ceil(group.size / 2) if span < node else max(node // group.stride, 1)


def _play(
    actions: list[Action], seconds_of: Callable[[Transfer], float], rate: float | None, is_shared: bool
) -> Tally:
    """A group's calls run one after another. If the way `is_shared`, as on a CPU, all calls do."""
    tally: Tally = defaultdict(float)
    free_at: dict[str, float] = defaultdict(float)
    ends: dict[Start, float] = {}
    now = 0.0
    for action in actions:
        if isinstance(action, Compute):
            tally[_COMPUTE] += (seconds := action.flops / rate if rate else 0)
            now += seconds
            continue
        if isinstance(action, Wait):
            group, end = action.start.transfer.group, ends.pop(action.start)
        else:
            transfer = action.transfer if isinstance(action, Start) else action
            if (group := transfer.group) == "pp":
                continue
            seconds, way = seconds_of(transfer), "" if is_shared else group
            free_at[way] = end = max(now, free_at[way]) + seconds
            tally[group, "calls"] += 1
            tally[group, "bytes"] += transfer.size_bytes
            tally[group, "alone"] += seconds
            if isinstance(action, Start):
                ends[action] = end
                continue
        tally[group, "exposed"] += max(end - now, 0)
        now = max(now, end)
    tally[_STEP] = now
    return tally


class Pricer:
    def __init__(self, model: LatencyModel, workload: Workload, flops_per_second: float | None) -> None:
        self._model, self._workload, self._plan, self._rate = model, workload, workload.plan, flops_per_second
        self._node, self._groups = model._largest_node, workload.plan.groups()
        self._bases: dict[str, set[str]] = defaultdict(set)
        self._estimate, self._actions = cache(self._ask), cache(self._derive)
        self._boundary = next(
            Layers(workload).transfer("pp", "send_recv", Layers(workload).boundary_elements()), None
        )

    def _ask(self, transfer: Transfer) -> Estimate:
        group = self._groups[transfer.group]
        per_node = ranks_on_a_node(group, self._plan.ranks, self._node)
        layout = self._node if per_node == group.size else per_node
        # All groups of a kind send at once, and share their node's NICs.
        estimate = self._model._estimate_one(
            transfer.operation, transfer.size_bytes, group.size, layout, transfer.dtype, self._node
        )
        self._bases[transfer.group].add(estimate.basis)
        return estimate

    def _derive(self, stage: int, microbatches: int) -> list[Action]:
        return derive_step(
            replace(self._workload, plan=replace(self._plan, microbatches=microbatches)), stage
        )

    def _kind_of(self, stage: int) -> tuple[object, ...]:
        layers = self._workload.layers_of(stage)
        return (
            stage == 0,
            stage == self._plan.pp - 1,
            len(layers),
            sum(map(self._workload.model.has_experts, layers)),
        )

    def _hand_overs(self, stage: int) -> int:
        plan, count = self._plan, self._plan.microbatches
        neighbours, ahead = (stage > 0) + (stage < plan.pp - 1), min(plan.pp - 1 - stage, count)
        return (
            neighbours * count
            if plan.step == "decode"
            else neighbours * (count + ahead) + (stage > 0 and ahead < count)
        )

    def _run(self, end: str) -> tuple[float, list[Tally]]:
        """The step's time and each stage's tally, with every call at that `end` of its estimate."""
        plan, count, is_shared = self._plan, self._plan.microbatches, self._model._is_on_cpu

        def seconds_of(transfer: Transfer) -> float:
            return float(getattr(self._estimate(transfer), end))

        played: dict[tuple[object, ...], list[Tally]] = {}
        tallies, paces, passes, tails = [], [], [], []
        hand_over = seconds_of(self._boundary) if self._boundary else 0
        for stage in range(plan.pp):
            if (kind := self._kind_of(stage)) not in played:
                counts = (1, 2) if count > 1 or plan.pp > 1 else (1,)
                played[kind] = [
                    _play(self._actions(stage, each), seconds_of, self._rate, is_shared) for each in counts
                ]
            one, two = played[kind][0], played[kind][-1]
            tally: Tally = defaultdict(
                float, {key: one[key] + (count - 1) * (two[key] - one[key]) for key in [*two]}
            )
            if self._boundary:
                tally["pp", "calls"] = calls = self._hand_overs(stage)
                tally["pp", "bytes"] = calls * self._boundary.size_bytes
                tally["pp", "alone"] = tally["pp", "exposed"] = calls * hand_over
            tallies.append(tally)
            passes.append(two[_STEP] - one[_STEP])
            tails.append(one[_STEP] - passes[-1])
            paces.append(passes[-1] + ((stage > 0) + (stage < plan.pp - 1)) * hand_over)
        filling = sum(passes) + (plan.pp - 1) * (1 if plan.step == "decode" else 2) * hand_over
        busiest = max(tally[_STEP] + tally["pp", "exposed"] for tally in tallies)
        return max(filling + (count - 1) * max(paces) + max(tails), busiest), tallies

    def least_seconds(self) -> float:
        """A bound that is quick to find: the layers alone, without data parallelism."""
        plan, model, layers = self._plan, self._workload.model, Layers(self._workload)

        @cache
        def of_layer(layer: int) -> float:
            passes = (False, True) if plan.step == "train" else (False,)
            actions = [
                each
                for back in passes
                for each in (*layers.attention(back), *layers.feed_forward(layer, back))
            ]
            return _play(actions, lambda transfer: self._estimate(transfer).seconds, self._rate, False)[_STEP]

        stages = [
            sum(
                of_layer(model.dense_layers * model.has_experts(layer))
                for layer in self._workload.layers_of(stage)
            )
            for stage in range(plan.pp)
        ]
        return sum(stages) + (plan.microbatches - 1) * max(stages)

    def seconds(self) -> float:
        return self._run("seconds")[0]

    def price(self) -> StepPrice:
        (seconds, tallies), groups = self._run("seconds"), []
        for name, group in self._groups.items():
            tally = max(tallies, key=lambda tally: tally[name, "alone"])
            if calls := round(tally[name, "calls"]):
                nodes = math.ceil(group.size / ranks_on_a_node(group, self._plan.ranks, self._node))
                basis, times = (
                    max(self._bases[name], key=BASES.index),
                    (tally[name, "alone"], max(tally[name, "exposed"], 0)),
                )
                groups.append(
                    GroupPrice(name, group.size, nodes, calls, round(tally[name, "bytes"]), *times, basis)
                )
        busiest = max(tally[_STEP] + tally["pp", "exposed"] for tally in tallies)
        compute, low, high = (
            max(tally[_COMPUTE] for tally in tallies),
            self._run("low")[0],
            self._run("high")[0],
        )
        bubble = (seconds - busiest) * (self._plan.pp > 1)
        return StepPrice(str(self._workload), self._plan.ranks, seconds, low, high, compute, bubble, groups)
