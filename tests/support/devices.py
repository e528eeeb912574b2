import pytest
import torch
from torch.utils._pytree import tree_map_only

# Counting devices does not start CUDA, which would not survive the fork.
GPUS = torch.cuda.device_count()
needs_gpu = pytest.mark.skipif(GPUS == 0, reason="needs a GPU")


class Remote(torch.Tensor):
    """A tensor on a made-up device: it has no address, and only torch's operations reach its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        tensor = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device="lazy")
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        result = function(*tree_map_only(cls, lambda tensor: tensor.held, args), **kwargs or {})
        return args[0] if function is torch.ops.aten.copy_.default else result
