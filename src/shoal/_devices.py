"""Helpers for the packages that copy device tensors."""

import torch


def has_streams(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type and torch.accelerator.is_available()


def finish_queued_work(device: torch.device) -> None:
    """Waits for the work on the device's current stream."""
    if has_streams(device):
        torch.accelerator.current_stream(device).synchronize()
