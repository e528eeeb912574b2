"""Sets up a group's direct path, on which GPU tensors stay on the GPU, or falls back to staging on all ranks."""

import functools
import json
import sys
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from shoal import _core
from shoal import device as gpu
from shoal.errors import ShoalError, UsageError
from shoal.settings import Settings
from shoal.torch._staging import DTYPES, Raw
from shoal.units import MIB

_MAX_REASON = 400
_ANSWER_BYTES = 6 * _MAX_REASON + 16  # JSON takes up to 6 bytes for a character.
_SELF_CHECK_SECONDS = 10.0
_CLOSING_SECONDS = 2.0
_CLOSING_TAG = -(1 << 40)  # torch's tags have 32 bits.
# Arenas that a peer may still have open. Freeing such memory is undefined.
_in_use: set[_core.DeviceMemory] = set()


def _raw(array: np.ndarray[Any, Any]) -> Raw:
    return _core.address_of(array), array.nbytes, DTYPES[torch.uint8], array


def _allocate(device: torch.device, nbytes: int) -> Raw:
    scratch = torch.empty(nbytes, dtype=torch.uint8, device=device)
    return scratch.data_ptr(), nbytes, DTYPES[torch.uint8], scratch


class _RefusedError(Exception):
    """A step of the set-up has failed on some rank. All ranks raise this together."""


class DirectPath:
    """`local_ranks` are the group's ranks on this host, and `global_ranks` all its ranks' numbers in the job."""

    def __init__(
        self, group: _core.Group, local_ranks: Sequence[int], global_ranks: Sequence[int], settings: Settings
    ) -> None:
        self._group, self._local_ranks, self._global_ranks = group, local_ranks, global_ranks
        self._settings = settings
        self._lock = threading.Lock()
        self._arena: _core.DeviceMemory | None = None
        self._has_channels = False
        self.device: torch.device | None = None  # It is set by the first use.
        self.native: _core.DirectGroup | None = None  # It stays None after a fallback.
        self.description = "not used yet"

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
        if not (self.native and self._has_channels) or peer == self._group.rank:
            return None
        if peer is None:
            raise UsageError("with SHOAL_DEVICE_PATH=direct, a recv into a GPU tensor must name its source")
        return self.for_collective(device) if peer in self._local_ranks else None

    def set_up(self, device: torch.device, *, has_channels: bool) -> None:
        with self._lock:
            if self.device is not None:
                return
            reasons = []
            for where, allocate in (
                ("GPU", _core.DeviceMemory.arena),
                ("host", _core.DeviceMemory.host_arena),
            ):
                try:
                    self.native = self._connect(device, has_channels, allocate)
                except _RefusedError as error:
                    reasons.append(str(error))
                else:
                    why = f" ({reasons[0]})" if reasons else ""
                    self.description = f"direct, through {where} memory{why}"
                    break
            else:
                self.description = f"staged ({'; '.join(dict.fromkeys(reasons))})"
                warnings.warn(
                    f"Shoal's direct path is off, so GPU tensors are {self.description}", stacklevel=1
                )
            self.device = device
            if self._settings.debug:
                print(
                    f"shoal: rank {self._global_ranks[self._group.rank]}, {device}: {self.description}",
                    file=sys.stderr,
                )

    def _on_all_ranks(self, step: Callable[[], str | None]) -> list[str]:
        """Runs `step` here, and returns every rank's result."""
        try:
            answer = [True, step() or ""]
        except ShoalError as error:
            answer = [False, str(error).encode("ascii", "replace")[:_MAX_REASON].decode()]
        own = np.frombuffer(json.dumps(answer).encode().ljust(_ANSWER_BYTES), np.uint8)
        table = np.empty((self._group.size, _ANSWER_BYTES), np.uint8)
        self._group.all_gather(_raw(table), _raw(own))
        answers = [json.loads(row.tobytes()) for row in table]
        for rank, (has_worked, text) in enumerate(answers):
            if not has_worked:
                raise _RefusedError(f"rank {self._global_ranks[rank]}: {text}")
        return [text for _, text in answers]

    def _connect(
        self,
        device: torch.device,
        has_channels: bool,
        allocate: Callable[[_core.Device, int], _core.DeviceMemory],
    ) -> _core.DirectGroup:
        made: list[_core.DirectGroup] = []
        members, settings = len(self._local_ranks), self._settings

        def create() -> str:
            own = gpu.native_device(device)
            load = functools.partial(gpu.load_exchange, own, members)
            sizes = settings.device_sms, settings.device_buffer_mib * MIB, has_channels
            made.append(
                _core.DirectGroup(self._group, own, *sizes, load, functools.partial(_allocate, device))
            )
            if not made[0].arena_size:
                return ""
            made[0].load_kernels()
            self._arena = allocate(own, made[0].arena_size)
            _in_use.add(self._arena)
            return self._arena.exported.hex()

        def open_arenas() -> None:
            own, arena = gpu.native_device(device), self._arena
            assert arena
            made[0].connect(
                [
                    arena
                    if rank == self._group.rank
                    else _core.DeviceMemory.open(own, bytes.fromhex(exports[rank]))
                    for rank in self._local_ranks
                ]
            )

        try:
            exports = self._on_all_ranks(create)
            if self._arena:
                self._on_all_ranks(open_arenas)
                self._on_all_ranks(lambda: made[0].check_itself(_SELF_CHECK_SECONDS))
        except _RefusedError:
            while made:
                made.pop().close()
            self._group.barrier()
            self._free_arena()
            raise
        made[0].start()
        self._has_channels = has_channels and bool(self._arena)
        return made[0]

    def _free_arena(self) -> None:
        if arena := self._arena:
            _in_use.remove(arena)
            arena.close()
            self._arena = None

    def close(self) -> None:
        """Frees the arena once each rank of the host has said that it has closed it, or is gone."""
        if not self.native:
            return
        native, deadline = self.native, time.monotonic() + _CLOSING_SECONDS
        native.close()
        self.native = None
        if not self._arena:
            return
        nothing, peers = _raw(np.empty(0, np.uint8)), set(self._local_ranks) - {self._group.rank}
        sends = [self._group.send(nothing, peer, _CLOSING_TAG, True) for peer in peers]
        receives = {peer: self._group.recv(nothing, peer, _CLOSING_TAG, True) for peer in peers}
        for peer, receive in receives.items():
            with suppress(ShoalError):
                _finish(receive, deadline)
                peers.remove(peer)
        for send in sends:
            with suppress(ShoalError):
                _finish(send, deadline)
        if all(native.is_gone(self._local_ranks.index(peer)) for peer in peers):
            self._free_arena()


def _finish(request: _core.Request, deadline: float) -> None:
    """Unlike wait(), this does not fail the group if the peer has left."""
    while not request.done():
        if time.monotonic() > deadline:
            raise ShoalError("the peer has not closed the group")
        time.sleep(0.001)
    request._check()
