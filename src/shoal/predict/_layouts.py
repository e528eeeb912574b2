"""Orders the parallel layouts of a model by their estimated time for one step of the same global batch."""

import math
from bisect import insort
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from shoal._names import normalize_name
from shoal.errors import UsageError
from shoal.predict._memory import USABLE_FRACTION, bytes_needed
from shoal.predict._model import LatencyModel
from shoal.predict._step import StepEstimate, StepEstimator
from shoal.units import format_size
from shoal.workloads import Model, Plan, Workload, plan_values

MAX_DEVICES = 100_000


@dataclass(frozen=True)
class Layout:
    settings: str  # as `shoal bench --model` takes them
    memory_bytes: int
    tokens_per_second: float
    step: StepEstimate


@dataclass(frozen=True)
class Ranking:
    model: str
    devices: int
    global_batch: int
    valid: int  # the number of layouts
    fitting: int  # the number of those that fit in memory
    best: list[Layout]


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def _candidates(
    model: Model, given: Mapping[str, Any], devices: int, global_batch: int
) -> Iterator[Workload]:
    base = Plan(**given)
    is_training = base.step == "train"
    choices = {
        "tp": _divisors(math.gcd(devices, model.heads)),
        "pp": [each for each in _divisors(devices) if each <= model.layers],
        "ep": _divisors(math.gcd(devices, model.experts or 1)),
        "sharding": ["ddp", "zero1", "fsdp"] if is_training else ["ddp"],
    }
    allowed: list[Any] = [[given[key]] if key in given else values for key, values in choices.items()]
    for tp, pp, ep, sharding in product(*allowed):
        dp, remainder = divmod(devices, tp * pp * base.cp)
        if remainder or given.get("dp", dp) != dp or global_batch % (dp * base.batch):
            continue
        if dp * base.cp == 1 and sharding != "ddp" and "sharding" not in given:
            continue
        sp = bool(given.get("sp", is_training and tp > 1 and base.seq // base.cp % tp == 0))
        plan = replace(base, dp=dp, tp=tp, pp=pp, ep=ep, sharding=sharding, sp=sp)
        with suppress(UsageError):
            Workload(model, plan).check()
            yield Workload(model, replace(plan, microbatches=global_batch // (dp * base.batch)))


def _fastest(
    latencies: LatencyModel, workloads: list[Workload], rate: float, needs: Mapping[Workload, int], top: int
) -> list[Workload]:
    """Returns the `top` fastest workloads. Only those whose lower bound could place them there are simulated."""
    bounds = {workload: StepEstimator(latencies, workload, rate).lower_bound() for workload in workloads}
    ranked: list[tuple[float, int, int, Workload]] = []  # by time, then by memory, then by order of arrival
    for workload in sorted(workloads, key=bounds.__getitem__):
        if len(ranked) >= top and bounds[workload] > ranked[top - 1][0]:
            break
        seconds = StepEstimator(latencies, workload, rate).seconds()
        insort(ranked, (seconds, needs[workload], len(ranked), workload))
    return [workload for *_, workload in ranked[:top]]


def rank_layouts(
    latencies: LatencyModel,
    model: Model,
    settings: Mapping[str, str],
    devices: int,
    global_batch: int | None,
    flops_per_second: float,
    memory_bytes: int,
    top: int,
) -> Ranking:
    """Searches dp, tp, pp, ep and sharding, except for those that `settings` fixes."""
    if devices > MAX_DEVICES:
        raise UsageError(f"plans are ranked for up to {MAX_DEVICES} devices, not {devices}")
    if "microbatches" in map(normalize_name, settings):
        raise UsageError("the microbatches follow from --global-batch, so that all layouts do the same work")
    given = plan_values(settings)
    model = replace(model, layers=given.pop("layers", model.layers))
    global_batch = global_batch or max(devices // given.get("cp", 1), 1) * given.get("batch", 1)
    needs = {each: bytes_needed(each) for each in _candidates(model, given, devices, global_batch)}
    if not needs:
        raise UsageError(
            f"no layout of {model.name} is valid on {devices} devices with these settings: "
            f"dp x tp x pp x cp must be {devices}, tp must divide the {model.heads} heads, "
            f"and dp x batch the global batch of {global_batch}"
        )
    fitting = [workload for workload, need in needs.items() if need <= USABLE_FRACTION * memory_bytes]
    if not fitting:
        smallest = min(needs, key=needs.__getitem__)
        raise UsageError(
            f"none of the {len(needs)} layouts fits in {USABLE_FRACTION:.0%} of {format_size(memory_bytes)}; "
            f"the smallest, {smallest.plan}, needs {format_size(needs[smallest])}. "
            "Take more devices, or a smaller seq or batch"
        )
    best = []
    for workload in _fastest(latencies, fitting, flops_per_second, needs, top):
        step, plan = StepEstimator(latencies, workload, flops_per_second).estimate(), workload.plan
        tokens = global_batch * (1 if plan.step == "decode" else plan.seq)
        # dp and microbatches are always written out, because their defaults depend on the other settings.
        words = [word for word in str(plan).split() if not word.startswith(("dp=", "microbatches="))]
        settings_text = " ".join([f"dp={plan.dp}", *words, f"microbatches={plan.microbatches}"])
        best.append(Layout(settings_text, needs[workload], tokens / step.seconds, step))
    return Ranking(model.name, devices, global_batch, len(needs), len(fitting), best)
