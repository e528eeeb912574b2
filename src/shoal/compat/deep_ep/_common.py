"""The argument types and the base class that Buffer and ElasticBuffer share."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.compat.deep_ep._events import current_stream
from shoal.ep import Runtime
from shoal.errors import UsageError

Tokens = Tensor | tuple[Tensor, Tensor]
Bias = Tensor | tuple[Tensor, Tensor] | None


def refuse_unsupported(**is_asked_for: object) -> None:
    for name, is_asked in is_asked_for.items():
        if is_asked:
            raise UsageError(f"Shoal does not support DeepEP's {name}")


def tokens_and_scales(x: Any) -> tuple[Any, Any]:
    return (x[0], x[1]) if isinstance(x, tuple | list) and len(x) == 2 else (x, None)


def int32_tensor(numbers: Any, like: Tensor) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int32, device=like.device)


class BufferBase:
    def __init__(self, group: dist.ProcessGroup | None, explicitly_destroy: bool) -> None:
        self.runtime: Runtime | None = Runtime(group)
        self.group, self.explicitly_destroy = self.runtime.group.process_group, explicitly_destroy

    @property
    def _runtime(self) -> Runtime:
        if self.runtime is None:
            raise UsageError("this buffer has been destroyed")
        return self.runtime

    def _combine(
        self, x: Tensor, routing: Any, topk_weights: Any, bias: Bias, *, keep_remote: bool
    ) -> tuple[Tensor, Tensor | None]:
        mode = self._runtime.throughput
        biases = [each for each in (bias if isinstance(bias, tuple | list) else [bias]) if each is not None]
        routing, _ = mode.check_combine(x, routing, biases=biases, topk_weights=topk_weights)
        combined = mode.combine(routing, x, biases=biases)
        return combined, None if topk_weights is None else mode.combine_weights(
            routing, topk_weights, keep_remote
        )

    def get_comm_stream(self) -> Any:
        return current_stream()

    def destroy(self) -> None:
        self.runtime = None
