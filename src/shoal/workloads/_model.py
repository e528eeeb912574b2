"""A transformer's shape, and the weights that follow from it. Biases and position tables are left out."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Weight:
    rows: int
    columns: int
    # The dimension that tensor parallelism splits, and the limit on the number of shards (0 for no limit).
    tp_split: Literal["rows", "columns"] | None = None
    max_shards: int = 0
    experts: int = 0  # the number of routed experts that each have such a weight

    @property
    def elements(self) -> int:
        return self.rows * self.columns * max(self.experts, 1)


@dataclass(frozen=True)
class Model:
    name: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int  # the inner width of the MLP
    vocab: int
    gated: bool = True  # The MLP has three matrices instead of two.
    tied: bool = False  # The head shares the embedding's weight.
    # In a mixture of experts, all layers but the first `dense_layers` have experts.
    experts: int = 0
    top_k: int = 0
    expert_ffn: int = 0
    shared_ffn: int = 0
    dense_layers: int = 0
    # These describe multi-head latent attention. `rope_dim` is the part of `head_dim` that all heads share.
    kv_rank: int = 0
    q_rank: int = 0
    rope_dim: int = 0
    value_dim: int = 0  # 0 means `head_dim`.

    def has_experts(self, layer: int) -> bool:
        return self.experts > 0 and layer >= self.dense_layers

    def norm(self) -> Weight:
        return Weight(self.hidden, 1)

    def embedding(self) -> Weight:
        return Weight(self.vocab, self.hidden, "rows")

    def attention(self) -> list[Weight]:
        """Lists the weights in the order of the forward pass, as `feed_forward` does."""
        hidden, heads = self.hidden, self.heads
        query = [Weight(heads * self.head_dim, self.q_rank or hidden, "rows")]
        if self.q_rank:
            query = [Weight(self.q_rank, hidden), Weight(self.q_rank, 1), *query]
        if self.kv_rank:
            expanded = Weight(heads * (self.head_dim - self.rope_dim + self.value_dim), self.kv_rank, "rows")
            key_and_value = [Weight(self.kv_rank + self.rope_dim, hidden), Weight(self.kv_rank, 1), expanded]
        else:
            key_and_value = [Weight(self.kv_heads * self.head_dim, hidden, "rows", self.kv_heads)] * 2
        output = Weight(hidden, heads * (self.value_dim or self.head_dim), "columns")
        return [self.norm(), *query, *key_and_value, output]

    def _mlp(self, width: int, experts: int = 0) -> list[Weight]:
        inward = [Weight(width, self.hidden, "rows", experts=experts)] * (2 if self.gated else 1)
        return [*inward, Weight(self.hidden, width, "columns", experts=experts)] if width else []

    def feed_forward(self, layer: int) -> list[Weight]:
        if not self.has_experts(layer):
            return [self.norm(), *self._mlp(self.ffn)]
        router = Weight(self.experts, self.hidden)
        return [self.norm(), router, *self._mlp(self.shared_ffn), *self._mlp(self.expert_ffn, self.experts)]

    @property
    def parameters(self) -> int:
        weights = [self.embedding()] * (1 if self.tied else 2) + [self.norm()]
        for layer in range(self.layers):
            weights += self.attention() + self.feed_forward(layer)
        return sum(weight.elements for weight in weights)


PRESETS = {
    model.name: model
    for model in (
        Model("tiny", 4, 256, 8, 4, 32, 768, 4096),
        Model("tiny-moe", 4, 256, 8, 4, 32, 768, 4096, experts=8, top_k=2, expert_ffn=256),
        Model("llama3-8b", 32, 4096, 32, 8, 128, 14336, 128256),
        Model("llama3-70b", 80, 8192, 64, 8, 128, 28672, 128256),
        Model("llama3-405b", 126, 16384, 128, 8, 128, 53248, 128256),
        Model("mixtral-8x7b", 32, 4096, 32, 8, 128, 14336, 32000, experts=8, top_k=2, expert_ffn=14336),
        Model("mixtral-8x22b", 56, 6144, 48, 8, 128, 16384, 32000, experts=8, top_k=2, expert_ffn=16384),
        Model(
            *("deepseek-v3", 61, 7168, 128, 128, 192, 18432, 129280),
            experts=256,
            top_k=8,
            expert_ffn=2048,
            shared_ffn=2048,
            dense_layers=3,
            kv_rank=512,
            q_rank=1536,
            rope_dim=64,
            value_dim=128,
        ),
    )
}
