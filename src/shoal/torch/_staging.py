"""Turns tensors into the raw memory that the core takes, through a contiguous host copy where needed."""

from typing import Any

import torch
from torch import Tensor

from shoal import _core
from shoal.device import copy_stream, finish_queued_work, has_streams, using_stream
from shoal.errors import UsageError

# Address, elements, the dtype's index, the tensor to keep alive, and on the direct path the call's place.
Raw = tuple[Any, ...]

DTYPES = {getattr(torch, name): index for index, name in enumerate(_core.DTYPES) if hasattr(torch, name)}
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_STRIDED = torch.strided
TENSOR_READER = _core.TensorReader(PLAIN_TYPES)
_read_quickly = TENSOR_READER.read


def as_raw(tensor: Tensor) -> Raw | None:
    """Returns None unless the tensor's values lie contiguously in host memory."""
    if raw := _read_quickly(tensor):
        return raw
    if type(tensor) not in PLAIN_TYPES or tensor.is_neg():
        return None
    if tensor.is_cpu and tensor.layout is _STRIDED and tensor.is_contiguous() and not tensor.is_conj():
        address, count = tensor.data_ptr(), tensor.numel()
        if (address or not count) and tensor.dtype in DTYPES:
            return address, count, DTYPES[tensor.dtype], tensor
    return None


class Staging:
    """Holds the host copies of one call's tensors, and copies the results back.

    `read`, `write` and `update` return the memory of a tensor that the core will read, overwrite, or do both to.

    A device tensor is read once its current stream has finished all earlier work. Results go back on a separate
    stream, which is synchronized before the call counts as complete, so that every stream sees them.
    """

    __slots__ = ("results",)

    def __init__(self) -> None:
        self.results: list[tuple[Tensor, Tensor]] = []  # each output tensor with its host copy

    def read(self, tensor: Tensor) -> Raw:
        return as_raw(tensor) or self._stage(tensor, is_input=True, is_output=False)

    def write(self, tensor: Tensor) -> Raw:
        return as_raw(tensor) or self._stage(tensor, is_input=False, is_output=True)

    def update(self, tensor: Tensor) -> Raw:
        return as_raw(tensor) or self._stage(tensor, is_input=True, is_output=True)

    def pack(self, tensors: list[Tensor]) -> Raw:
        """Like update(), for tensors of one dtype as a single buffer."""
        sizes = [tensor.numel() for tensor in tensors]
        with torch.inference_mode():
            host = self._allocate(tensors[0], sum(sizes))
            for tensor, part in zip(tensors, host.split(sizes), strict=True):
                self._check(tensor, is_output=True)
                self.results.append((tensor, part.view(tensor.shape).copy_(tensor)))
        return self.read(host)

    def _stage(self, tensor: Tensor, *, is_input: bool, is_output: bool) -> Raw:
        self._check(tensor, is_output=is_output)
        with torch.inference_mode():
            host = self._allocate(tensor, tensor.numel()).view(tensor.shape)
            if is_input:
                host.copy_(tensor)  # This waits for earlier work on the current stream.
            else:
                finish_queued_work(tensor.device)  # Earlier work may still read the tensor.
        if is_output:
            self.results.append((tensor, host))
        return host.data_ptr(), host.numel(), DTYPES[host.dtype], host

    @staticmethod
    def _check(tensor: Tensor, *, is_output: bool) -> None:
        if tensor.layout is not _STRIDED:
            raise UsageError(
                f"a tensor of layout {tensor.layout} cannot be sent; only all_reduce takes sparse COO"
            )
        if tensor.dtype not in DTYPES:
            raise UsageError(f"a tensor of dtype {tensor.dtype} cannot be sent; view it as torch.uint8")
        if (
            is_output
            and tensor.numel()
            and any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        ):
            raise UsageError("a result cannot be written to an expanded tensor; call contiguous() first")
        plain = type(tensor) in PLAIN_TYPES
        if tensor.is_meta or (plain and tensor.is_cpu and tensor.numel() and not tensor.data_ptr()):
            raise UsageError("a tensor without memory (on the meta device, or freed) cannot be sent")

    def _allocate(self, like: Tensor, count: int) -> Tensor:
        host = torch.empty(count, dtype=like.dtype, device="cpu", pin_memory=has_streams(like.device))
        if type(host) is not Tensor:
            raise UsageError(
                f"a real tensor cannot be copied for sending while new ones are {type(host).__name__}s"
            )
        return host

    def copy_back(self) -> None:
        streams: dict[torch.device, Any] = {}
        with torch.inference_mode():
            for original, host in self.results:
                # A collective leaves autograd's version counter alone, whatever the tensor's strides.
                tensor = original.data if type(original) in PLAIN_TYPES else original
                if not has_streams(tensor.device):
                    tensor.copy_(host)
                    continue
                with using_stream(streams.setdefault(tensor.device, copy_stream(tensor.device))):
                    tensor.copy_(host, non_blocking=True)
        for stream in streams.values():
            stream.synchronize()
        self.results = []
