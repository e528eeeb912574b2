"""The results of a Dispatcher's calls.

In shapes, T is the number of this rank's tokens, N of the rows that it receives, and L of its experts. H is the
hidden size and K the top-k.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from shoal.ep._routing import Routing
from shoal.torch import never_compiled

Result = TypeVar("Result")


@dataclass(frozen=True)
class Dispatched:
    x: Tensor  # [N, H]
    scales: Tensor | None  # [N, H / 128], with FP8
    experts: Tensor  # int64 local experts: [N, K] with -1 for those of other ranks, or [N] if grouped
    weights: Tensor | None  # float32, shaped like `experts`, and 0 where that is -1
    counts: list[int]  # L numbers: the tokens that each expert gets
    offsets: Tensor | None  # if grouped, int32 [L]: where each expert's rows end, with their padding
    routing: Routing


@dataclass(frozen=True)
class Batched:
    x: Tensor  # [L, ranks * max_tokens, H]
    scales: Tensor | None  # [L, ranks * max_tokens, H / 128], with FP8
    counts: Tensor  # int32 [L]: how many of each expert's rows are valid
    routing: Routing


@dataclass(frozen=True)
class Combined:
    x: Tensor  # [T, H]


class Pending(Generic[Result]):
    """A call that runs in the background. `wait()` returns its result."""

    def __init__(self, result: Result, finish: Callable[[], object]) -> None:
        self._result = result  # Its tensors exist at once, and `finish` fills them.
        self._finish: Callable[[], object] | None = finish
        self._error: Exception | None = None
        self._is_for_inference = torch.is_inference_mode_enabled()

    @never_compiled
    def wait(self) -> Result:
        if self._is_for_inference and not torch.is_inference_mode_enabled():
            with torch.inference_mode():  # Inference tensors can be written only in inference mode.
                return self.wait()
        if self._finish is not None:
            try:
                self._finish()
            except Exception as error:
                self._error = error
            self._finish = None
        if self._error is not None:
            raise self._error
        return self._result
