"""What all parts that copy device tensors must know of a device."""

import torch


def has_streams(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type and torch.accelerator.is_available()


def finish_queued_work(device: torch.device) -> None:
    """Of the current stream."""
    if has_streams(device):
        torch.accelerator.current_stream(device).synchronize()
