"""Sets up a group's direct path, on which GPU tensors stay on the GPU, or falls back to staging on all ranks."""

import os
import sys
import threading
import warnings
from collections.abc import Sequence
from functools import partial

import torch

from shoal import _core
from shoal import device as gpu
from shoal.errors import UsageError
from shoal.settings import Settings
from shoal.torch._staging import DTYPES, Raw
from shoal.units import MIB

_SELF_CHECK_SECONDS = 10.0


def _allocate(device: torch.device, nbytes: int, other_stream: int | None) -> Raw:
    scratch = torch.empty(nbytes, dtype=torch.uint8, device=device)
    if other_stream is not None:
        gpu.keep_until_done(scratch, other_stream)
    return scratch.data_ptr(), nbytes, DTYPES[torch.uint8], scratch


def _has_few_queues() -> bool:
    """Streams then share a hardware queue, where a send that waits would block the receive behind it."""
    return os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip() in list("1234567")


class DirectPath:
    """`local_ranks` are the group's ranks on this host, and `global_ranks` all its ranks' numbers in the job."""

    def __init__(
        self, group: _core.Group, local_ranks: Sequence[int], global_ranks: Sequence[int], settings: Settings
    ) -> None:
        self._group, self._local_ranks, self._global_rank = group, local_ranks, global_ranks[group.rank]
        self._settings = settings
        self._lock = threading.Lock()
        self._arenas = gpu.Arenas(group, local_ranks, global_ranks)
        self.has_channels = False
        self.device: torch.device | None = None  # It is set by the first use.
        self.native: _core.DirectGroup | None = None  # It stays None after a fallback.

    @property
    def description(self) -> str:
        return self._arenas.description

    def for_collective(self, device: torch.device) -> _core.DirectGroup | None:
        """Returns None if the tensors must be staged. The first call is itself a collective."""
        if self.device is None:
            self.set_up(device, has_channels=False)
        if self.native and device != self.device:
            raise UsageError(
                f"a tensor is on {device}, but this group uses {self.device}; with SHOAL_DEVICE_PATH=direct, "
                "a group serves one GPU on each rank"
            )
        return self.native

    def for_message(self, device: torch.device, peer: int | None) -> _core.DirectGroup | None:
        """Only two ranks take part in a message, so it can use only channels that were set up with the group."""
        if not (self.native and self.has_channels) or peer == self._group.rank:
            return None
        if peer is None:
            raise UsageError("with SHOAL_DEVICE_PATH=direct, a recv into a GPU tensor must name its source")
        return self.for_collective(device) if peer in self._local_ranks else None

    def set_up(self, device: torch.device, *, has_channels: bool) -> None:
        with self._lock:
            if self.device is not None:
                return
            if not self._arenas.try_places(partial(self._connect, device, has_channels), self._disconnect):
                warnings.warn(
                    f"Shoal's direct path is off, so GPU tensors are {self.description}", stacklevel=1
                )
            self.device = device
            if self._settings.debug:
                print(f"shoal: rank {self._global_rank}, {device}: {self.description}", file=sys.stderr)

    def _connect(self, device: torch.device, has_channels: bool) -> None:
        arenas, settings = self._arenas, self._settings
        has_channels = has_channels and not any(arenas.on_all_ranks(lambda: "few" * _has_few_queues()))

        def create() -> None:
            own = gpu.native_device(device)
            load = partial(gpu.load_exchange, own, len(self._local_ranks))
            sizes = settings.device_sms, settings.device_buffer_mib * MIB, has_channels
            self.native = _core.DirectGroup(self._group, own, *sizes, load, partial(_allocate, device))
            self.native.load_kernels()

        arenas.on_all_ranks(create)
        assert self.native
        if size := self.native.arena_size:
            arenas.share(gpu.native_device(device), size, self.native.connect)
            arenas.on_all_ranks(partial(self.native.check_itself, _SELF_CHECK_SECONDS))
        self.native.start()
        self.has_channels = has_channels and size > 0

    def _disconnect(self) -> None:
        if self.native:
            self.native.close()
            self.native = None

    def close(self) -> None:
        if native := self.native:
            self._disconnect()
            self._arenas.close(native.is_gone)
