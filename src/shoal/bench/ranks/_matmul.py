"""Matrix products that stand in for a model's compute."""

from functools import partial

import torch

from shoal.bench._workload import MATMUL_COLUMNS
from shoal.bench.ranks._stopwatch import Call, time_each


def _usable(dtype: str, device: torch.device) -> torch.dtype:
    """Most CPUs only emulate 16-bit floats, a hundred times slower."""
    native = ("float32", "float64") if device.type == "cpu" else ("float16", "bfloat16", "float32", "float64")
    usable: torch.dtype = getattr(
        torch, dtype if dtype in native else "float32" if device.type == "cpu" else "bfloat16"
    )
    return usable


def time_one_matmul(dtype: str, device: torch.device) -> float:
    """DLComm's add_mxm_compute."""
    square = torch.rand(1024, 1024, dtype=_usable(dtype, device), device=device)
    return time_each([partial(torch.mm, square, square, out=torch.empty_like(square))], device)[0]


class Matmuls:
    """Multiplies a microbatch's activations by as many columns of weights as it takes."""

    def __init__(self, tokens: int, hidden: int, dtype: str, device: torch.device) -> None:
        kind = _usable(dtype, device)
        self._activations = torch.rand(tokens, hidden, dtype=kind, device=device)
        self._weights = torch.rand(MATMUL_COLUMNS, hidden, dtype=kind, device=device)
        self._output = torch.empty(MATMUL_COLUMNS, tokens, dtype=kind, device=device)

    def _product(self, columns: int) -> Call:
        return partial(torch.mm, self._weights[:columns], self._activations.T, out=self._output[:columns])

    def call_for(self, flops: int) -> Call:
        whole, rest = divmod(round(flops / (2 * self._activations.numel())), MATMUL_COLUMNS)
        products = [self._product(MATMUL_COLUMNS)] * whole + [self._product(rest)] * (rest > 0)

        def compute() -> None:
            for product in products:
                product()

        return compute
