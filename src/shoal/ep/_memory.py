"""Allocates the results of dispatch and combine. Large ones on the host come from the core's pool."""

import math

import torch
from torch import Tensor

from shoal import _core
from shoal.torch import DTYPES
from shoal.units import KIB

_MIN_POOLED_BYTES = 256 * KIB


class Pool:
    def __init__(self) -> None:
        self._blocks = _core.ResultPool()

    def empty(self, shape: tuple[int, ...], like: Tensor, *, is_sparse: bool = False) -> Tensor:
        """`is_sparse` says that most of the tensor will never be written, so huge pages would waste memory."""
        dtype = like.dtype
        if math.prod(shape) * dtype.itemsize < _MIN_POOLED_BYTES or not like.is_cpu:
            return like.new_empty(shape)
        return torch.from_dlpack(self._blocks.empty(shape, DTYPES[dtype], is_sparse))
