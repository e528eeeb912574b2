"""The actions of one layer: its compute, and the calls of tensor, context and expert parallelism.

Tensor parallelism follows Megatron: attention and the MLP are each a region with a collective at its boundaries.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from shoal.ops import ELEMENT_BYTES, IN_BLOCKS, REDUCING
from shoal.workloads._actions import Action, Compute, Start, Transfer, Wait
from shoal.workloads._model import Weight
from shoal.workloads._plan import Workload

FORWARD, BACKWARD = False, True  # the values of `backward`


class Layers:
    def __init__(self, workload: Workload) -> None:
        self._model, self._plan = workload.model, workload.plan
        self._groups = self._plan.groups()
        self._activations = self._plan.tokens * self._model.hidden

    def transfer(self, group: str, operation: str, elements: int, dtype: str = "") -> Iterator[Transfer]:
        """Yields the call, or nothing if the group has one rank or there is no data."""
        if group in self._groups and elements:
            dtype = dtype or self._plan.dtype
            padding = -elements % self._groups[group].size if operation in IN_BLOCKS else 0
            size = (elements + padding) * ELEMENT_BYTES[dtype]
            yield Transfer(group, operation, size, dtype, "sum" if operation in REDUCING else "")

    def local_shard(self, weight: Weight) -> Weight:
        """The part of a weight that one rank holds, before data parallelism shards it further."""
        if weight.experts and self._plan.ep > 1:
            return replace(weight, experts=weight.experts // self._plan.ep)
        parts = min(self._plan.tp, weight.max_shards or self._plan.tp)
        if weight.tp_split == "rows":
            return replace(weight, rows=-(-weight.rows // parts))
        return replace(weight, columns=-(-weight.columns // parts)) if weight.tp_split else weight

    def pipeline_transfer(self) -> Iterator[Transfer]:
        """Yields the call that passes a microbatch's activations between stages, without its peers."""
        return self.transfer("pp", "send_recv", self._activations // (self._plan.tp if self._plan.sp else 1))

    def _matmuls(self, weights: Iterable[Weight], backward: bool, tokens: int) -> Compute:
        """A weight of one column is a norm, which is not multiplied."""
        parts = map(self.local_shard, weights)
        elements = sum(part.rows * part.columns for part in parts if part.columns > 1)
        return Compute((4 if backward else 2) * tokens * elements)

    def _enter_tp_region(self, backward: bool) -> Iterator[Transfer]:
        if self._plan.sp:
            yield from self.transfer("tp", "reduce_scatter" if backward else "all_gather", self._activations)
        elif backward:
            yield from self.transfer("tp", "all_reduce", self._activations)

    def _tp_region(self, inside: Iterable[Action]) -> Iterator[Action]:
        """This serves both passes, because leaving a region forward makes the same call as entering it backward."""
        yield from self._enter_tp_region(FORWARD)
        yield from inside
        yield from self._enter_tp_region(BACKWARD)

    def _attend(self, backward: bool) -> Iterator[Action]:
        model, plan = self._model, self._plan
        heads, value_dim = model.heads // plan.tp, model.value_dim or model.head_dim
        kv_heads = max(model.kv_heads // plan.tp, 1)
        # In training a token sees half of the sequence on average.
        seen = plan.seq if plan.step == "decode" else plan.seq // 2
        flops = (4 if backward else 2) * plan.tokens * seen * heads * (model.head_dim + value_dim)
        if plan.cp == 1:
            yield Compute(flops)
        elif plan.context == "ulysses":
            kv_heads = max(kv_heads, plan.cp)
            inputs = [heads * model.head_dim, kv_heads * model.head_dim, kv_heads * value_dim]
            before, after = ([heads * value_dim], inputs[::-1]) if backward else (inputs, [heads * value_dim])
            for width in before:
                yield from self.transfer("cp", "all_to_all", plan.tokens * width)
            yield Compute(flops)
            for width in after:
                yield from self.transfer("cp", "all_to_all", plan.tokens * width)
        else:
            keys_and_values = plan.tokens * kv_heads * (model.head_dim + value_dim)
            yield from self._ring_attention(keys_and_values, flops, backward)

    def _ring_attention(self, elements: int, flops: int, backward: bool) -> Iterator[Action]:
        """The next block of keys and values arrives while one is in use. Going backward, gradients follow."""
        (block,) = self.transfer("cp", "send_recv", elements)
        block = replace(block, send_to=(1,), receive_from=(-1,))
        gradients: list[Start] = []
        for steps_left in reversed(range(self._plan.cp)):
            prefetch = [Start(block)] if steps_left else []
            yield from prefetch
            yield Compute(flops // self._plan.cp)
            yield from map(Wait, gradients + prefetch)
            gradients = [Start(block)] if backward else []
            yield from gradients
        yield from map(Wait, gradients)

    def attention(self, backward: bool) -> Iterator[Action]:
        *inward, output = self._model.attention()
        first, last = (self._matmuls(weights, backward, self._plan.tokens) for weights in (inward, [output]))
        inside = [last, *self._attend(BACKWARD), first] if backward else [first, *self._attend(FORWARD), last]
        return self._tp_region(inside)

    def feed_forward(self, layer: int, backward: bool) -> Iterator[Action]:
        model, plan = self._model, self._plan
        weights = model.feed_forward(layer)
        routed = [weight for weight in weights if weight.experts]
        dense = self._matmuls((weight for weight in weights if not weight.experts), backward, plan.tokens)
        if not routed or plan.ep == 1:
            yield from self._tp_region([dense, self._matmuls(routed, backward, plan.tokens * model.top_k)])
            return
        # With ep, tp does not split an expert. Each tp rank routes its share of the tokens, evenly.
        copies = -(-plan.tokens // plan.tp) * model.top_k
        yield from self._tp_region([dense]) if model.shared_ffn else [dense]
        yield from self.transfer("ep", "all_to_all", copies * model.hidden)
        yield self._matmuls(routed, backward, copies)
        yield from self.transfer("ep", "all_to_all", copies * model.hidden)
        if not plan.sp:
            yield from self.transfer("tp", "all_gather", self._activations)

    def embedding(self, backward: bool) -> Iterator[Action]:
        """The embedding is split like the inside of a region, so its forward pass only leaves the region."""
        return self._enter_tp_region(not backward)

    def head(self, backward: bool) -> Iterator[Action]:
        plan = self._plan
        if not backward:
            yield from self._enter_tp_region(FORWARD)
        yield self._matmuls([self._model.embedding()], backward, plan.tokens)
        if backward:
            yield from self._enter_tp_region(BACKWARD)
        elif plan.step == "decode":
            yield from self.transfer("tp", "all_gather", plan.tokens * self._model.vocab)
        else:
            # The vocabulary-parallel loss reduces each token's largest logit, sum of exponentials and target logit.
            for reduction in ("max", "sum", "sum"):
                for transfer in self.transfer("tp", "all_reduce", plan.tokens, "float32"):
                    yield replace(transfer, reduction=reduction)
