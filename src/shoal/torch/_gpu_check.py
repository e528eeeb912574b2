"""The short check of a GPU that `shoal doctor` runs."""

import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

from shoal.errors import ShoalError
from shoal.settings import Settings
from shoal.torch._backend import ShoalBackend
from shoal.torch._direct import DirectPath


def check_gpu(device: torch.device) -> str:
    """Tries both paths in a group of one rank, and says which is in use. It raises if that one does not work."""
    settings, backend = (
        Settings.from_environment(),
        ShoalBackend(dist.HashStore(), 0, 1, timedelta(seconds=30)),
    )
    direct, backend._direct = DirectPath(backend._native, [0], [0], settings), None
    try:
        sent = torch.arange(1000.0, device=device)
        backend.all_gather_single(received := torch.zeros_like(sent), sent).wait()
        if not received.equal(sent):
            raise ShoalError(f"a copy from {device} to the host and back gave a wrong result")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            direct.set_up(device, has_channels=False)
        is_working = direct.native is not None
    finally:
        direct.close()
        backend.shutdown()
    if settings.device_path == "direct" and not is_working:
        raise ShoalError(f"SHOAL_DEVICE_PATH=direct is set, but tensors would be {direct.description}")
    if settings.device_path == "direct":
        return f"tensors go {direct.description}; a self-test passed"
    other = "also passed" if is_working else f"would be {direct.description}"
    return f"tensors are staged through the host; a self-test passed, and SHOAL_DEVICE_PATH=direct {other}"
