"""A parallel plan, which spreads a model over ranks. In rank numbers tp varies fastest, then cp, dp and pp."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from shoal._names import Names, parse_bool, quoted
from shoal.errors import UsageError
from shoal.ops import DTYPES
from shoal.units import MIB, format_size, parse_size
from shoal.workloads._model import Model, Weight

MAX_LAYERS, MAX_LAYER_PASSES = 10_000, 50_000
_CHOICES = {
    "sharding": Names(("ddp", "zero1", "zero2", "fsdp"), zero3="fsdp", fsdp2="fsdp", none="ddp"),
    "context": Names(("ring", "ulysses")),
    "step": Names(("train", "decode")),
    "dtype": DTYPES,
    "grad_dtype": DTYPES,
}


@dataclass(frozen=True)
class Strided:
    """Groups of `size` ranks that lie `stride` apart."""

    stride: int
    size: int

    def members(self, rank: int) -> list[int]:
        first = rank - rank // self.stride % self.size * self.stride
        return list(range(first, first + self.size * self.stride, self.stride))


@dataclass(frozen=True)
class Plan:
    dp: int = 1  # the degrees of data, tensor, pipeline, context and expert parallelism
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    sp: bool = False  # sequence parallelism
    sharding: str = "ddp"
    context: str = "ring"
    step: str = "train"
    batch: int = 1  # sequences in a microbatch
    microbatches: int = 1
    seq: int = 2048
    dtype: str = "bfloat16"
    grad_dtype: str = ""  # If this is empty, gradients have `dtype`.
    bucket: int = 25 * MIB  # the bytes of a DDP bucket

    @property
    def ranks(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    @property
    def tokens(self) -> int:
        """The tokens of one microbatch on one rank."""
        return self.batch * (1 if self.step == "decode" else self.seq // self.cp)

    def groups(self) -> dict[str, Strided]:
        """The groups of more than one rank, by name.

        "dp" also spans cp, since both sum gradients. The ranks of an "expert_dp" group hold the same experts.
        """
        stage_ranks = self.ranks // self.pp
        groups = {
            "tp": Strided(1, self.tp),
            "cp": Strided(self.tp, self.cp),
            "ep": Strided(1, self.ep),
            "dp": Strided(self.tp, self.cp * self.dp),
            "expert_dp": Strided(self.ep, stage_ranks // self.ep if self.ep > 1 else 1),
            "pp": Strided(stage_ranks, self.pp),
        }
        return {name: group for name, group in groups.items() if group.size > 1}

    def gradient_group(self, weight: Weight) -> str:
        return "expert_dp" if weight.experts and self.ep > 1 else "dp"

    def __str__(self) -> str:
        words = []
        for field in fields(self):
            if (value := getattr(self, field.name)) != field.default:
                text = format_size(value).replace(" ", "") if field.name == "bucket" else value
                words.append(f"{field.name}={'on' if value is True else text}")
        return " ".join(words)


@dataclass(frozen=True)
class Workload:
    model: Model
    plan: Plan

    def __str__(self) -> str:
        return f"{self.model.name} layers={self.model.layers} {self.plan}".strip()

    def layers_of(self, stage: int) -> range:
        layers, stages = self.model.layers, self.plan.pp
        return range(stage * layers // stages, (stage + 1) * layers // stages)

    def check(self) -> None:
        model, plan = self.model, self.plan
        heads, kv_heads = model.heads // plan.tp, max(model.kv_heads, plan.tp)
        positions, stage_ranks = plan.seq // plan.cp, plan.ranks // plan.pp
        multiples = [
            (f"the {model.heads} heads", model.heads, "tp", plan.tp),
            (f"the {kv_heads} key heads", kv_heads, "tp", min(model.kv_heads, plan.tp)),
            (f"seq={plan.seq}", plan.seq, "cp", plan.cp),
            (f"a rank's {positions} positions", positions, "tp", plan.tp if plan.sp else 1),
            (f"a rank's {heads} heads", heads, "cp", plan.cp if plan.context == "ulysses" else 1),
            (f"the {model.experts} experts", model.experts, "ep", plan.ep),
            (f"a stage's {stage_ranks} ranks (tp x cp x dp)", stage_ranks, "ep", plan.ep),
        ]
        for what, whole, key, parts in multiples:
            if whole % parts:
                raise UsageError(f"{key}={getattr(plan, key)} does not divide {what} of {model.name}")
        if plan.pp > model.layers:
            raise UsageError(f"pp={plan.pp} is more than the {model.layers} layers")
        if plan.ep > 1 and not model.experts:
            raise UsageError(f"ep={plan.ep} needs a model with experts, and {model.name} has none")
        if plan.sp and plan.tp == 1:
            raise UsageError("sp=on needs tp above 1")
        if plan.ep > 1 and plan.tp > 1 and not plan.sp and plan.step == "train":
            raise UsageError("ep with tp needs sp=on, so that no token is routed twice")
        if plan.step == "decode" and (plan.sp or plan.cp > 1):
            raise UsageError("step=decode has one token per sequence, so it works with neither sp nor cp")
        if model.layers * plan.microbatches > MAX_LAYER_PASSES:
            raise UsageError(f"layers x microbatches is over the limit of {MAX_LAYER_PASSES}")


_KEYS = Names([*(field.name for field in fields(Plan)), "layers"], seq_len="seq")


def is_whole_number(text: str, minimum: int, maximum: int) -> bool:
    return text.isascii() and text.isdecimal() and len(text) < 10 and minimum <= int(text) <= maximum


def _value(key: str, text: str) -> Any:
    if key in _CHOICES:
        return _CHOICES[key].get(text, key)
    if key == "sp":
        return parse_bool(text, key)
    if key == "bucket":
        return parse_size(text, key)
    maximum = MAX_LAYERS if key == "layers" else 1 << 24
    if not is_whole_number(text, 1, maximum):
        raise UsageError(f"{key}: {quoted(text)} is not a whole number from 1 to {maximum}")
    return int(text)


def plan_values(settings: Mapping[str, str]) -> dict[str, Any]:
    return {
        (key := _KEYS.get(name, "the plan")): _value(key, text.strip()) for name, text in settings.items()
    }


def make_workload(model: Model, settings: Mapping[str, str], ranks: int | None) -> Workload:
    """If `settings` has no dp, dp takes the job's remaining ranks. The default is one microbatch per stage."""
    values = plan_values(settings)
    model = replace(model, layers=values.pop("layers", model.layers))
    plan = Plan(**values)
    if "dp" not in values:
        # Without a number of ranks, dp is just large enough for ep, and for a job of at least two ranks.
        fewest = max(-(-plan.ep // (plan.tp * plan.cp)), 2 if plan.ranks == 1 else 1)
        plan = replace(plan, dp=max(ranks // plan.ranks, 1) if ranks else fewest)
    if "microbatches" not in values:
        plan = replace(plan, microbatches=plan.pp)
    if ranks and ranks != plan.ranks:
        raise UsageError(f"dp x tp x pp x cp is {plan.ranks}, but there are {ranks} ranks")
    workload = Workload(model, plan)
    workload.check()
    return workload
