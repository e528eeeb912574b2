"""Loads the kernels into a GPU. Triton is optional, so it is imported only here and only when needed."""

import functools
from typing import Any

from shoal import _core
from shoal.errors import ShoalError


def _load(device: _core.Device, describe: str, *arguments: Any) -> _core.Kernel:
    try:
        from shoal.device import _compile
    except ImportError as error:
        raise ShoalError(
            f"Triton cannot be imported ({error}); install it with `pip install triton`"
        ) from None
    try:
        binary = _compile.for_device(getattr(_compile, describe)(*arguments), device.ordinal)
    except Exception as error:
        reason = str(error).strip().rpartition("\n")[2] or type(error).__name__
        raise ShoalError(f"Triton could not compile Shoal's kernel: {reason}") from error
    return _core.Kernel(device, *binary)


@functools.cache
def load_exchange(
    device: _core.Device, members: int, dtype: str | None, reduction: str | None
) -> _core.Kernel:
    """Without a dtype and a reduction, the kernel only copies."""
    return _load(device, "exchange_variant", members, dtype, reduction)


@functools.cache
def load_copy_blocks(device: _core.Device) -> _core.Kernel:
    return _load(device, "copy_blocks_variant")


@functools.cache
def load_expert_kernel(device: _core.Device, name: str, *constants: object) -> _core.Kernel:
    return _load(device, "expert_variant", name, *constants)
