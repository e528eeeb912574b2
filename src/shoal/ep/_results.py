"""What the calls return. T is this rank's tokens, N its rows, L its experts, H the hidden size and K the top-k."""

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
    counts: list[int]  # L numbers: the tokens that want each expert
    offsets: Tensor | None  # if grouped, int32 [L]: where each expert's rows end, with their padding
    routing: Routing


@dataclass(frozen=True)
class Batched:
    x: Tensor  # [L, ranks * max_tokens, H]
    scales: Tensor | None  # [L, ranks * max_tokens, H / 128], with FP8
    counts: Tensor  # int32 [L]: how many of each expert's rows mean something
    routing: Routing


@dataclass(frozen=True)
class Combined:
    x: Tensor  # [T, H]


class Pending(Generic[Result]):
    """A call that goes on in the background."""

    def __init__(self, result: Result, finish: Callable[[], None]) -> None:
        self._result = result  # its tensors are there at once, and filled by `finish`
        self._finish: Callable[[], None] | None = finish
        self._error: Exception | None = None
        self._is_for_inference = torch.is_inference_mode_enabled()

    @never_compiled
    def wait(self) -> Result:
        if self._is_for_inference and not torch.is_inference_mode_enabled():
            with torch.inference_mode():  # Tensors that were made in it can be filled only in it.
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
