"""Connects torch's devices and streams with the core's."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from shoal import _core
from shoal.errors import ShoalError


def has_streams(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type and torch.accelerator.is_available()


def is_gpu(device: torch.device) -> bool:
    """Whether the core has a driver for the device. torch calls AMD's GPUs "cuda" too."""
    return device.type == "cuda"


def vendor() -> str:
    return "hip" if torch.version.hip else "cuda"


def native_device(device: torch.device) -> _core.Device:
    return _core.Device.get(vendor(), device.index)


def current_stream(device: torch.device) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


def torch_stream(device: torch.device, stream: int) -> Any:
    return torch.cuda.ExternalStream(stream, device)


def keep_until_done(tensor: torch.Tensor, stream: int) -> None:
    """Keeps torch's allocator from reusing the tensor's memory before `stream` has run its work on the tensor."""
    tensor.record_stream(torch_stream(tensor.device, stream))


def finish_queued_work(device: torch.device) -> None:
    """Waits for the work on the device's current stream."""
    if has_streams(device):
        torch.accelerator.current_stream(device).synchronize()


def finish_all_work(device: torch.device) -> None:
    torch.cuda.synchronize(device)


def is_capturing() -> bool:
    """Whether the current stream is being captured in a graph."""
    return torch.cuda.is_current_stream_capturing()


@functools.cache
def copy_stream(device: torch.device) -> Any:
    """A stream for staging. torch would hand out one of its shared streams, where a copy may wait behind NCCL."""
    if is_gpu(device):
        with suppress(ShoalError):
            return torch_stream(device, native_device(device).create_lasting_stream())
    return torch.Stream(device)


@contextmanager
def using_stream(stream: Any) -> Iterator[None]:
    """`with stream` would keep its state in an object that threads share, and make a context on GPU 0."""
    with torch.accelerator.device_index(index := stream.device.index):
        before = torch.accelerator.current_stream(index)
        torch.accelerator.set_stream(stream)
        try:
            yield
        finally:
            torch.accelerator.set_stream(before)
