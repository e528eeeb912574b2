"""Runs matmuls that stand in for the compute of a model."""

from functools import partial
from typing import Any

import torch

from shoal.bench._step_task import MATMUL_COLUMNS
from shoal.bench.ranks._timer import Call, time_each


def _fast_dtype(dtype: str, device: torch.device) -> Any:
    """Replaces a dtype that the device lacks. Most CPUs only emulate 16-bit floats, a hundred times slower."""
    native = ("float32", "float64") if device.type == "cpu" else ("bfloat16", "float16", "float32", "float64")
    return getattr(torch, dtype if dtype in native else native[0])


def time_one_matmul(dtype: str, device: torch.device) -> float:
    """Times the matmul that a DLComm config asks for with add_mxm_compute."""
    square = torch.rand(1024, 1024, dtype=_fast_dtype(dtype, device), device=device)
    return time_each([partial(torch.mm, square, square, out=torch.empty_like(square))], device)[0]


class Matmuls:
    """Spends a given number of FLOPs by multiplying a microbatch's activations with columns of weights."""

    def __init__(self, tokens: int, hidden: int, dtype: str, device: torch.device) -> None:
        fast = _fast_dtype(dtype, device)
        self._activations = torch.rand(tokens, hidden, dtype=fast, device=device)
        self._weights = torch.rand(MATMUL_COLUMNS, hidden, dtype=fast, device=device)
        self._output = torch.empty(MATMUL_COLUMNS, tokens, dtype=fast, device=device)

    def _product(self, columns: int) -> Call:
        return partial(torch.mm, self._weights[:columns], self._activations.T, out=self._output[:columns])

    def call_for(self, flops: int) -> Call:
        whole, rest = divmod(round(flops / (2 * self._activations.numel())), MATMUL_COLUMNS)
        products = [self._product(MATMUL_COLUMNS)] * whole + [self._product(rest)] * (rest > 0)

        def compute() -> None:
            for product in products:
                product()

        return compute
