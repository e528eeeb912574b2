"""Estimates a rank's memory for a workload, assuming mixed-precision Adam, fused attention and no recomputation."""

from collections.abc import Sequence

from shoal.ops import ELEMENT_BYTES
from shoal.workloads import Layers, Weight, Workload

# A workload can use this much of a device's memory. The runtime, library buffers and fragmentation take the rest.
USABLE_FRACTION = 0.9


class _MemoryModel:
    def __init__(self, workload: Workload) -> None:
        self._workload, self._model, self._plan = workload, workload.model, workload.plan
        self._local_shard = Layers(workload).local_shard
        self._width = ELEMENT_BYTES[workload.plan.dtype]  # in bytes
        self._group_sizes = {name: group.size for name, group in workload.plan.groups().items()}
        self._gradient_width = ELEMENT_BYTES[workload.plan.grad_dtype or workload.plan.dtype]

    def _state_bytes(self, weights: Sequence[Weight]) -> float:
        """The bytes of the weights, their gradients, and Adam's two float32 moments and master copy."""
        plan, total = self._plan, 0.0
        parts = self._width, self._gradient_width, 8 + 4 * (self._width < 4)
        # Each ZeRO stage shards one more of the parts, starting from the last.
        unsharded = ("fsdp", "zero2", "zero1", "ddp").index(plan.sharding)
        whole, sharded = sum(parts[:unsharded]), sum(parts[unsharded:])
        for weight in weights:
            shards = self._group_sizes.get(plan.gradient_group(weight), 1)
            per_element = self._width if plan.step == "decode" else whole + sharded / shards
            total += self._local_shard(weight).elements * per_element
        return total

    def _activation_bytes(self, layer: int) -> float:
        """What a layer keeps per microbatch: the KV cache in decoding, and the saved activations in training."""
        model, plan = self._model, self._plan
        value_dim = model.value_dim or model.head_dim
        keys_and_values = max(model.kv_heads // plan.tp, 1) * (model.head_dim + value_dim)
        if plan.step == "decode":
            return plan.batch * plan.seq * (model.kv_rank + model.rope_dim or keys_and_values) * self._width
        inner = model.top_k * model.expert_ffn + model.shared_ffn if model.has_experts(layer) else model.ffn
        # These are elements per token. tp divides `split`, and only sequence parallelism divides `whole`.
        split = model.heads * (model.head_dim + value_dim) + (2 + model.gated) * inner
        whole = (4 + 2 * model.top_k * model.has_experts(layer)) * model.hidden / (plan.tp if plan.sp else 1)
        return plan.tokens * (whole + split / plan.tp + keys_and_values) * self._width

    def of_stage(self, stage: int) -> float:
        model, plan, layers = self._model, self._plan, self._workload.layers_of(stage)
        is_last, is_training = stage == plan.pp - 1, plan.step == "train"
        embeddings = [model.embedding()] * ((stage == 0) + (is_last and not (model.tied and plan.pp == 1)))
        in_flight = min(plan.pp - stage, plan.microbatches) if is_training else plan.microbatches
        total = self._state_bytes(embeddings)
        largest = sum(self._local_shard(weight).elements for weight in embeddings)
        for kind in {model.has_experts(layer) for layer in layers}:
            same_kind = [layer for layer in layers if model.has_experts(layer) == kind]
            weights = model.attention() + model.feed_forward(same_kind[0])
            per_layer = self._state_bytes(weights) + in_flight * self._activation_bytes(same_kind[0])
            total += len(same_kind) * per_layer
            largest = max(largest, sum(self._local_shard(weight).elements for weight in weights))
        if is_training and plan.sharding in ("fsdp", "zero2"):
            # The largest unit's gradient is unsharded for a while, and FSDP also holds two gathered units.
            total += largest * (self._gradient_width + 2 * self._width * (plan.sharding == "fsdp"))
        return total + is_last * plan.tokens * model.vocab / plan.tp * (self._width + 4)  # with the logits


def bytes_needed(workload: Workload) -> int:
    """The memory of a rank in the pipeline stage that needs the most."""
    return round(max(map(_MemoryModel(workload).of_stage, range(workload.plan.pp))))
