"""Finds the address, size and device of a tensor, an array or a raw range."""

import ctypes
import mmap
import sys
from contextlib import suppress
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shoal import _core
from shoal._names import quoted
from shoal.errors import UsageError
from shoal.p2p._blocks import whole_number

if TYPE_CHECKING:
    import torch

_DLPACK_HOST_KINDS = (1, 3, 11)  # plain, and pinned by CUDA or ROCm
_MS_ASYNC, _MADV_POPULATE_WRITE = 1, 23
_libc = ctypes.CDLL(None)


class Memory(NamedTuple):
    address: int
    nbytes: int
    owner: object = None  # a reference that keeps the memory alive
    is_constant: bool = False  # known to be read-only
    flat_bytes: "torch.Tensor | None" = None  # device memory as a uint8 tensor, for the staged path
    device: "torch.device | None" = None


def _of_tensor(tensor: "torch.Tensor") -> Memory:
    import torch

    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise UsageError("only a plain, dense tensor can be registered")
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        raise UsageError(
            "a tensor must be contiguous to be registered; register its base, and name parts of that"
        )
    if tensor.is_meta or (tensor.is_cpu and tensor.numel() and not tensor.data_ptr()):
        raise UsageError(
            "this tensor has no memory of its own: it is on the meta device, freed, or a wrapper such as DTensor"
        )
    nbytes = tensor.numel() * tensor.element_size()
    if tensor.is_cpu:
        # The storage is kept too, since assigning to the tensor's `.data` would free it.
        return Memory(tensor.data_ptr(), nbytes, (tensor, tensor.untyped_storage()))
    flat = tensor.data.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    return Memory(flat.data_ptr(), nbytes, tensor, flat_bytes=flat, device=tensor.device)


def _as_array(memory: Any) -> np.ndarray[Any, Any]:
    if isinstance(memory, np.ndarray):
        return memory.view()  # While a view exists, the array cannot be resized.
    try:
        return np.asarray(memoryview(memory))
    except (TypeError, ValueError, BufferError):
        if hasattr(memory, "__dlpack__"):
            return np.from_dlpack(memory)
    raise UsageError(
        f"a {type(memory).__name__} cannot be registered; give a tensor, an array or a buffer, "
        "or use register_range"
    )


def memory_of(memory: Any) -> Memory:
    if (torch := sys.modules.get("torch")) and isinstance(memory, torch.Tensor):
        return _of_tensor(memory)
    if hasattr(memory, "__dlpack_device__") and memory.__dlpack_device__()[0] not in _DLPACK_HOST_KINDS:
        from torch import from_dlpack

        return _of_tensor(from_dlpack(memory))
    array = _as_array(memory)
    if array.dtype.hasobject:
        raise UsageError("an array of Python objects cannot be registered")
    if not array.flags.c_contiguous:
        raise UsageError(
            "an array must be C-contiguous to be registered; register its base, and name parts of that"
        )
    return Memory(
        array.__array_interface__["data"][0], array.nbytes, (memory, array), not array.flags.writeable
    )


def _is_mapped(address: int, nbytes: int) -> bool:
    start = address - address % mmap.PAGESIZE
    size = ctypes.c_size_t(address + nbytes - start)
    return bool(_libc.msync(ctypes.c_void_p(start), size, _MS_ASYNC) == 0)


def is_read_only(memory: Memory) -> bool:
    """Asks the kernel, because tensors and raw ranges have no such flag, and a bad write kills the process."""
    if memory.is_constant or memory.device is not None or not memory.nbytes:
        return memory.is_constant
    start, end = memory.address, memory.address + memory.nbytes
    pages = {address - address % mmap.PAGESIZE for address in (start, end - 1)}
    # madvise is quick, but always fails before Linux 5.14. So a failure is confirmed in /proc/self/maps.
    if not any(
        _libc.madvise(ctypes.c_void_p(page), ctypes.c_size_t(1), _MADV_POPULATE_WRITE) for page in pages
    ):
        return False
    with suppress(OSError), open("/proc/self/maps", "rb") as mappings:
        for span, rights, _ in (line.split(maxsplit=2) for line in mappings):
            first, last = (int(number, 16) for number in span.split(b"-"))
            if first < end and start < last and b"w" not in rights:
                return True
    return False


def device_bytes(address: int, nbytes: int) -> "torch.Tensor":
    """Wraps raw device memory in a tensor. torch finds the device from the address."""
    import torch

    if not torch.cuda.is_available():
        raise UsageError(
            "a raw range on a device needs CUDA or ROCm, and torch finds neither; register a tensor"
        )
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    try:
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))
    except RuntimeError as error:
        raise UsageError(f"{address:#x} is not a device's memory: {quoted(error)}") from None


def memory_at(address: int, nbytes: int, on_device: bool, is_direct: bool = False) -> Memory:
    address, nbytes = whole_number(address, "address"), whole_number(nbytes, "nbytes")
    if on_device and is_direct:
        import torch

        from shoal.device import vendor

        ordinal = _core.Device.owning(vendor(), address, nbytes).ordinal
        return Memory(address, nbytes, device=torch.device("cuda", ordinal))
    if on_device:
        return _of_tensor(device_bytes(address, nbytes))
    if nbytes and not _is_mapped(address, nbytes):
        raise UsageError(f"the {nbytes} bytes at {address:#x} are not host memory of this process")
    return Memory(address, nbytes)
