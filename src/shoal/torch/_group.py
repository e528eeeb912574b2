"""A Shoal process group's identity and life: all of its interface but the collectives."""

from collections.abc import Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from shoal import _core
from shoal.comm._monitored_barrier import monitored_barrier
from shoal.comm._rendezvous import join
from shoal.torch._collectives import Collectives
from shoal.torch._eager import methods_never_compiled
from shoal.torch._interrupt import watch_interrupts
from shoal.torch._patches import (
    idle_gloo,
    replace_builtin_fp16_hook,
    route_all_gather_out,
    speed_up,
    split_carried,
)
from shoal.torch._shortcut import SHORTCUTS
from shoal.torch._staging import as_raw


@methods_never_compiled
class ShoalProcessGroup(Collectives):
    """It is also its own backend, for the `devices` that it serves itself."""

    supports_coalescing = False
    supports_shrinking = False
    supports_splitting = True
    supports_time_estimate = _supports_time_estimate = False
    supports_reconfigure = supports_window = False

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        numbers: Sequence[int],
        timeout: timedelta,
        *,
        name: str,
        description: str,
        backend: str,
        devices: list[str],
        carried: Any,
    ) -> None:
        """`numbers` are the members' ranks in the whole job, and `backend` is the name that the job asked for."""
        super().__init__(rank, len(numbers))  # type: ignore[call-arg]
        self._store = store
        self._numbers = numbers
        self._name = name
        self._description = description
        self._backend = str(backend)
        self._devices = devices
        self._carried = carried
        theirs = carried._device_types if carried is not None else []
        self._carried_devices = frozenset(device.type for device in theirs)
        # Operators that C++ sends through the dispatcher look for the backend here.
        for device in theirs:
            other = carried._get_backend(device)
            kind = dist.Backend.backend_type_map.get(other.name(), dist.ProcessGroup.BackendType.CUSTOM)
            self._register_backend(device, kind, other)
        watch_interrupts()
        route_all_gather_out()
        replace_builtin_fp16_hook()
        self._native = _core.Group.__new__(_core.Group)
        label = name if description == "undefined" else description
        self._paths = join(self._native, store, label, rank, numbers, timeout.total_seconds(), raw=True)

    # torch asks on most calls, and its own accessors take a microsecond on a Python subclass.
    def rank(self) -> int:
        return self._native.rank

    def size(self) -> int:
        return self._native.size

    def name(self) -> str:
        return self._backend

    _get_backend_name = name

    # ---- What C++ asks a Python group

    def getBackendName(self) -> str:
        if self._backend == "gloo":
            # Under a device that gets no collectives.
            self._register_backend(torch.device("meta"), dist.ProcessGroup.BackendType.GLOO, idle_gloo())
        return self._backend

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    # ---- Backends

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(name) for name in (*self._devices, *sorted(self._carried_devices))]

    def _get_backend(self, device: torch.device) -> Any:
        return self._carried._get_backend(device) if device.type in self._carried_devices else self

    def _start_coalescing(self, device: torch.device) -> None:
        if device.type in self._carried_devices:
            self._carried._start_coalescing(device)
        else:
            raise RuntimeError(f"Backend {self._backend} does not implement startCoalescing; pass no device")

    def _end_coalescing(self, device: torch.device) -> Any:
        return self._carried._end_coalescing(device)

    @property
    def options(self) -> SimpleNamespace:
        return SimpleNamespace(backend=self._backend, _timeout=timedelta(seconds=self._native.timeout))

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def get_group_store(self) -> dist.Store:
        return self._store

    def _set_sequence_number_for_group(self) -> None:
        """Nothing to agree on: every rank counts from the group's creation."""

    def _get_sequence_number_for_group(self) -> int:
        return self._native._counters()[0] - 1

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: Any = None,
        group_desc: str | None = None,
        device_types: list[torch.device] | None = None,
    ) -> Any:
        """All ranks call it, for the carried backends' sake. Those not in `ranks` get None."""
        timeout = timeout or timedelta(seconds=self._native.timeout)
        name = group_name or f"{self._name}:split:{ranks}"
        wanted = {device.type for device in device_types or self._device_types}
        carried = None
        if theirs := wanted & self._carried_devices:
            only = None if theirs == self._carried_devices else [torch.device(kind) for kind in theirs]
            carried = split_carried(
                self._carried,
                ranks,
                timeout=timeout,
                opts=None if isinstance(opts, SimpleNamespace) else opts,
                group_name=name,
                group_desc=group_desc,
                device_types=only,
            )
        devices = [kind for kind in self._devices if kind in wanted]
        if self.rank() not in ranks or not devices:
            return carried
        return ShoalProcessGroup(
            dist.PrefixStore(f"{name}/", self._store),
            ranks.index(self.rank()),
            [self._numbers[rank] for rank in ranks],
            timeout,
            name=name,
            description=group_desc or "undefined",
            backend=self._backend,
            devices=devices,
            carried=carried,
        )

    # ---- Time and the end

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        seconds = self._native.timeout if timeout is None else timeout.total_seconds()
        empty = as_raw(torch.empty(0, dtype=torch.uint8, device="cpu"))
        monitored_barrier(self._native, self._numbers, empty, seconds, wait_all_ranks)

    def set_timeout(self, timeout: timedelta) -> None:
        self._native.timeout = timeout.total_seconds()
        if self._carried is not None:
            self._carried.set_timeout(timeout)

    def abort(self) -> None:
        self._native.abort()
        if self._carried is not None:
            self._carried.abort()

    def shutdown(self) -> None:
        self._native.close()
        if self._carried is not None:
            self._carried.shutdown()


for _name, _shortcut in SHORTCUTS.items():
    speed_up(_name, _shortcut)
