"""The memory that a rank needs for a workload: with Adam in mixed precision, fused attention and no
recomputation.
"""

from collections.abc import Sequence

from shoal.ops import ELEMENT_BYTES
from shoal.workloads import Layers, Weight, Workload

# The rest goes to the runtime, the libraries' buffers and fragmentation.
USABLE_SHARE = 0.9


class _Needs:
    def __init__(self, workload: Workload) -> None:
        self._workload, self._model, self._plan = workload, workload.model, workload.plan
        self._own_part, self._width = Layers(workload).own_part, ELEMENT_BYTES[workload.plan.dtype]
        self._copies = {name: group.size for name, group in workload.plan.groups().items()}
        self._gradient_width = ELEMENT_BYTES[workload.plan.grad_dtype or workload.plan.dtype]

    def _state(self, weights: Sequence[Weight]) -> float:
        """The weights, their gradients, the two moments and a master copy, each whole or sharded."""
        plan, total = self._plan, 0.0
        parts = self._width, self._gradient_width, 8 + 4 * (self._width < 4)
        whole = ("fsdp", "zero2", "zero1", "ddp").index(plan.sharding)
        for weight in weights:
            shards = self._copies.get("expert_dp" if weight.experts and plan.ep > 1 else "dp", 1)
            each = self._width if plan.step == "decode" else sum(parts[:whole]) + sum(parts[whole:]) / shards
            total += self._own_part(weight).elements * each
        return total

    def _kept_for_a_microbatch(self, layer: int) -> float:
        """In decoding its keys and values, and in training what the backward pass needs."""
        model, plan = self._model, self._plan
        value_dim = model.value_dim or model.head_dim
        keys_and_values = max(model.kv_heads // plan.tp, 1) * (model.head_dim + value_dim)
        if plan.step == "decode":
            return plan.batch * plan.seq * (model.kv_rank + model.rope_dim or keys_and_values) * self._width
        inner = model.top_k * model.expert_ffn + model.shared_ffn if model.has_experts(layer) else model.ffn
        split = model.heads * (model.head_dim + value_dim) + (2 + model.gated) * inner
        whole = (4 + 2 * model.top_k * model.has_experts(layer)) * model.hidden / (plan.tp if plan.sp else 1)
        return plan.tokens * (whole + split / plan.tp + keys_and_values) * self._width

    def of_stage(self, stage: int) -> float:
        model, plan, layers = self._model, self._plan, self._workload.layers_of(stage)
        is_last, is_training = stage == plan.pp - 1, plan.step == "train"
        ends = [model.embedding()] * ((stage == 0) + (is_last and not (model.tied and plan.pp == 1)))
        in_flight = min(plan.pp - stage, plan.microbatches) if is_training else plan.microbatches
        total, largest = self._state(ends), sum(self._own_part(weight).elements for weight in ends)
        for kind in {model.has_experts(layer) for layer in layers}:
            alike = [layer for layer in layers if model.has_experts(layer) == kind]
            weights = model.attention() + model.feed_forward(alike[0])
            total += len(alike) * (self._state(weights) + in_flight * self._kept_for_a_microbatch(alike[0]))
            largest = max(largest, sum(self._own_part(weight).elements for weight in weights))
        if is_training and plan.sharding in (
            "fsdp",
            "zero2",
        ):  # a whole unit's gradient, and two gathered units
            total += largest * (self._gradient_width + 2 * self._width * (plan.sharding == "fsdp"))
        return total + is_last * plan.tokens * model.vocab / plan.tp * (self._width + 4)


def bytes_needed(workload: Workload) -> int:
    """On the stage that needs most."""
    return round(max(map(_Needs(workload).of_stage, range(workload.plan.pp))))
