"""Makes a run small enough for one machine's CPU, and notes each change."""

from dataclasses import fields, replace
from importlib.util import find_spec

from shoal.units import MIB
from shoal.workloads import Model, Plan, Workload

MAX_BYTES = 4 * MIB
MAX_ITERATIONS = 20
_MAX_WORKLOAD_RANKS = 8
_WIDEST = {
    "hidden": 256,
    "ffn": 768,
    "vocab": 4096,
    "expert_ffn": 256,
    "shared_ffn": 256,
    "kv_rank": 64,
    "q_rank": 64,
}
_WIDEST |= {
    "heads": 8,
    "head_dim": 32,
    "value_dim": 32,
    "rope_dim": 8,
    "experts": 8,
    "top_k": 2,
    "dense_layers": 1,
}


def shrink_target(
    framework: str, backends: tuple[str, ...], device: str, notes: list[str]
) -> tuple[str, tuple[str, ...], str]:
    new_framework = framework if framework != "jax" or find_spec("jax") else "pytorch"
    new_backends = tuple(dict.fromkeys(name if name in ("gloo", "shoal") else "shoal" for name in backends))
    if new_framework == "jax":
        new_backends = ("gloo",)
    changes = {
        "framework": (framework, new_framework),
        "backend": (",".join(backends), ",".join(new_backends)),
        "device": (device, "cpu"),
    }
    notes += [f"shrunk: {what} {old} -> {new}" for what, (old, new) in changes.items() if old != new]
    return new_framework, new_backends, "cpu"


def _fewer_ranks(plan: Plan, ranks: int | None) -> Plan:
    """Every kind of parallelism stays, two wide, while the ranks last. A given number is filled up by dp."""
    plan = replace(plan, dp=min(plan.dp, 2), tp=min(plan.tp, 2), pp=min(plan.pp, 2), cp=min(plan.cp, 2))
    for key in ("dp", "cp", "pp", "tp"):
        if (ranks or _MAX_WORKLOAD_RANKS) % plan.ranks:
            plan = replace(plan, **{key: 1})  # type: ignore[arg-type]
    plan = replace(plan, dp=plan.dp * (ranks or plan.ranks) // plan.ranks, sp=plan.sp and plan.tp > 1)
    return replace(plan, ep=min(plan.ep, 2) if plan.ranks // plan.pp % 2 == 0 else 1)


def _smaller_model(model: Model, plan: Plan) -> Model:
    sizes = {key: min(getattr(model, key), most) for key, most in _WIDEST.items()}
    sizes |= {
        "heads": 8,
        "kv_heads": 8 if model.kv_heads == model.heads else 2,
        "layers": min(model.layers, 2 * plan.pp),
    }
    sizes["experts"] += sizes["experts"] % plan.ep
    return replace(model, **sizes)  # type: ignore[arg-type]


def shrink_workload(workload: Workload, ranks: int | None, notes: list[str]) -> Workload:
    plan = _fewer_ranks(workload.plan, ranks)
    seq = plan.seq if plan.seq < 256 and plan.seq % 4 == 0 else 256
    plan = replace(
        plan,
        seq=seq,
        batch=min(plan.batch, 2),
        microbatches=min(plan.microbatches, 2 * plan.pp),
        bucket=min(plan.bucket, MIB),
    )
    model = _smaller_model(workload.model, plan)
    for old, new in ((workload.plan, plan), (workload.model, model)):
        values = ((field.name, getattr(old, field.name), getattr(new, field.name)) for field in fields(old))
        if changes := [f"{key} {before} -> {after}" for key, before, after in values if before != after]:
            notes.append(f"shrunk: {', '.join(changes)}")
    small = Workload(replace(model, name=f"{model.name} (shrunk)"), plan)
    small.check()
    return small
