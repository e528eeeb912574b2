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


def keep_until_done(tensor: torch.Tensor, stream: int) -> None:
    """Keeps torch's allocator from reusing the tensor's memory before the work that is now in `stream` has run."""
    tensor.record_stream(torch.cuda.ExternalStream(stream, tensor.device))


def finish_queued_work(device: torch.device) -> None:
    """Waits for the work on the device's current stream."""
    if has_streams(device):
        torch.accelerator.current_stream(device).synchronize()


@functools.cache
def copy_stream(device: torch.device) -> Any:
    """A stream for staging. torch would hand out one of its shared streams, where a copy may wait behind NCCL."""
    if is_gpu(device):
        with suppress(ShoalError):
            return torch.cuda.ExternalStream(native_device(device).create_lasting_stream(), device)
    return torch.Stream(device)


@contextmanager
def using_stream(stream: Any) -> Iterator[None]:
    """Leaving a stream selects the thread's earlier device. On a new thread, that makes a context on GPU 0."""
    with torch.accelerator.device_index(stream.device.index), stream:
        yield
