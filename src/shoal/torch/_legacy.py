"""The adapter for torch 2.11 to 2.13, which accept no backend written in Python. Only those versions use it.

On these versions Shoal's group is a Python subclass of ProcessGroup, and its calls bypass the dispatcher. torch
drops the other backends of such a group, such as NCCL in "cpu:shoal,cuda:nccl". So those backends are made first,
in a plain `inner` group, to which Shoal's group forwards the calls for their devices.
"""

import functools
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch._subclasses import FakeTensor

from shoal._backends import NAME
from shoal.errors import UsageError
from shoal.torch._backend import ShoalBackend
from shoal.torch._no_compile import methods_never_compiled, never_compiled
from shoal.torch._patching import patch_function
from shoal.torch._work import Finished, Work

_c10d: Any = dist.distributed_c10d
_PROXY = torch._C._TorchDispatchModeKey.PROXY
# Maps each method to its name in torch 2.11, which an inner group of any of these versions knows.
METHODS = {
    name: name
    for name in (
        *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "barrier", "gather", "scatter"),
        *("allgather", "allgather_coalesced", "_allgather_base", "allgather_into_tensor_coalesced"),
        *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
        *("alltoall", "alltoall_base", "send", "recv", "recv_anysource"),
    )
} | {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
}


def _needs_newer_torch(what: str) -> UsageError:
    return UsageError(f"with torch {torch.__version__}, {what}; that needs torch 2.14 or newer")


def first_tensor(arguments: Any) -> Tensor | None:
    for first in arguments[:2]:
        while type(first) in (list, tuple) and first:
            first = first[0]
        if type(first) is Tensor or isinstance(first, Tensor):
            return first
    return None


def has_values(tensor: Tensor | None) -> bool:
    """False for the meta and fake tensors with which a program is compiled or its memory is planned."""
    return tensor is None or not (
        tensor.is_meta or (type(tensor) is not Tensor and isinstance(tensor, FakeTensor))
    )


def _refuse_tracers(tensor: Tensor | None) -> None:
    """Tracers follow the dispatcher, so they would silently leave the call out of their graph."""
    if (
        torch._C._is_tracing()
        or torch._C._get_dispatch_mode(_PROXY)
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    ):
        raise _needs_newer_torch(
            "a call on a Shoal group cannot be traced, unless it is a functional collective"
        )
    if tensor is not None and torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise _needs_newer_torch("a Shoal group takes no tensor of a torch.func transform")


def _collective(name: str, inner_name: str) -> Callable[..., Any]:
    @never_compiled
    def method(self: "ShoalProcessGroup", *args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values()) if kwargs else args
        tensor = first_tensor(values)
        if self._inner is not None:
            device = getattr(values[0] if tensor is None and values else tensor, "device", None)
            if device is not None and device.type in self._inner_devices:
                return getattr(self._inner, inner_name)(*args, **kwargs)
        _refuse_tracers(tensor)
        if not has_values(tensor):  # a no-op, as on gloo
            return Finished(torch.utils._pytree.tree_leaves(values[0]))
        work = getattr(self._backend, name)(*args, **kwargs)
        if type(work) is Work and c10d._allow_inflight_collective_as_graph_input():
            for output in work._outputs:  # A compiled graph may wait for it.
                c10d._register_work(output, work)
        return work

    method.__name__ = name
    return method


@methods_never_compiled
class ShoalProcessGroup(dist.ProcessGroup):
    def __init__(self, backend: ShoalBackend, store: dist.Store, devices: list[str], inner: Any) -> None:
        super().__init__(backend.rank(), backend.size())
        self._backend, self._store, self._devices, self._inner = backend, store, devices, inner
        self._name, self._description = backend._group_name, "undefined"
        theirs = inner._device_types if inner is not None else []
        self._inner_devices = frozenset(device.type for device in theirs)
        # Operators that C++ sends through the dispatcher look for the backend here.
        for device in theirs:
            other = inner._get_backend(device)
            kind = dist.Backend.backend_type_map.get(other.name(), dist.ProcessGroup.BackendType.CUSTOM)
            self._register_backend(device, kind, other)
        _install_patches()

    # torch reads these on most calls, and its own accessors take a microsecond on a Python subclass.
    def rank(self) -> int:
        return self._backend._native.rank

    def size(self) -> int:
        return self._backend._native.size

    def getBackendName(self) -> str:
        return self._backend.NAME

    name = _get_backend_name = getBackendName

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def options(self) -> Any:
        return self._backend.options

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(name) for name in (*self._devices, *sorted(self._inner_devices))]

    def _get_backend(self, device: torch.device) -> Any:
        return self._inner._get_backend(device) if device.type in self._inner_devices else self._backend

    def _start_coalescing(self, device: torch.device) -> None:
        if device.type not in self._inner_devices:
            raise RuntimeError(f"Backend {self.name()} does not implement startCoalescing; pass no device")
        self._inner._start_coalescing(device)

    def _end_coalescing(self, device: torch.device) -> Any:
        return self._inner._end_coalescing(device)

    def _set_sequence_number_for_group(self) -> None:
        self._backend._set_sequence_number_for_group()

    def _get_sequence_number_for_group(self) -> int:
        return self._backend._get_sequence_number_for_group()

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        self._backend.monitored_barrier(timeout, wait_all_ranks)

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: Any = None,
        group_desc: str | None = None,
        device_types: list[torch.device] | None = None,
    ) -> Any:
        """All ranks must call this, as the inner backends require. Ranks that are not in `ranks` get None."""
        timeout, name = timeout or self.options._timeout, group_name or f"{self._name}:split:{ranks}"
        wanted = {device.type for device in device_types or self._device_types}
        inner = None
        if theirs := wanted & self._inner_devices:
            only = None if theirs == self._inner_devices else [torch.device(kind) for kind in theirs]
            opts = None if opts is self.options or isinstance(opts, SimpleNamespace) else opts
            given = {"opts": opts, "group_desc": group_desc, "device_types": only}  # The last is new in 2.13.
            given = {key: value for key, value in given.items() if value is not None}
            inner = self._inner.split_group(ranks, timeout=timeout, group_name=name, **given)
        devices = [kind for kind in self._devices if kind in wanted]
        if self.rank() not in ranks or not devices:
            return inner
        store = dist.PrefixStore(f"{name}/", self._store)
        options = SimpleNamespace(group_name=name, group_desc=group_desc, _timeout=timeout)
        group = ShoalProcessGroup(self._backend.split(store, ranks, options), store, devices, inner)
        group.setGroupDesc(group_desc or "undefined")
        return group

    def merge_remote_group(self, *_: Any, **__: Any) -> Any:
        raise _needs_newer_torch("Shoal's groups cannot be merged")

    def _on_all_backends(self, method: str, *args: Any) -> None:
        for part in (self._backend, self._inner):
            if part is not None:
                getattr(part, method)(*args)

    def set_timeout(self, timeout: timedelta) -> None:
        self._on_all_backends("set_timeout", timeout)

    def abort(self) -> None:
        self._on_all_backends("abort")

    def shutdown(self) -> None:
        self._on_all_backends("shutdown")


for _name, _inner_name in METHODS.items():
    setattr(ShoalProcessGroup, _name, _collective(_name, _inner_name))


def _shoal_group(group: Any) -> ShoalProcessGroup | None:
    """`group` may also be a name, or None for the default group."""
    group = _c10d._resolve_process_group(group) if isinstance(group, str) else group or dist.GroupMember.WORLD
    return group if isinstance(group, ShoalProcessGroup) else None


# ---- Creating groups


def create_group(
    original: Callable[..., Any],
    given: dict[str, Any],
    backends: dict[str, str],
    names: set[str],
    create_backend: Callable[..., ShoalBackend],
) -> Any:
    """Stands in for `original(**given)`, which is _new_process_group_helper. Shoal serves the backends `names`."""
    devices = [device for device, name in backends.items() if name in names]
    others = ",".join(f"{device}:{name}" for device, name in backends.items() if name not in names)
    inner, device_id = None, given.get("device_id")
    if others:
        their_id = device_id if device_id is not None and device_id.type not in devices else None
        inner, store = original(**{**given, "backend": others, "device_id": their_id})
        if store is None or _shoal_group(inner):  # This rank is no member, or a group with this tag exists.
            return inner, store
        _forget(inner, given["group_name"])

    def create(options: Any, _: object) -> ShoalProcessGroup:
        backend = create_backend(backends[devices[0]], options, given.get("group_desc"))
        group = ShoalProcessGroup(backend, options.store, devices, inner)
        if device_id is not None:
            group.bound_device_id = device_id
            if device_id.type in devices:
                backend.eager_connect_single_device(device_id)
        return group

    dist.Backend._plugins[NAME.upper()] = dist.Backend._BackendPlugin(create, True)
    try:
        group, store = original(**{**given, "backend": NAME, "device_id": None})
    finally:
        dist.Backend._plugins.pop(NAME.upper(), None)
    if store is not None:
        _c10d._world.pg_map[group] = (given["backend"], store)
        _c10d._world.pg_backend_config[group] = str(dist.BackendConfig(given["backend"]))
    return group, store


def _forget(group: dist.ProcessGroup, name: str) -> None:
    world = _c10d._world
    for table in (
        world.pg_map,
        world.pg_names,
        world.pg_backend_config,
        world.pg_to_tag,
        world.pg_group_ranks,
    ):
        table.pop(group, None)
    for tagged in world.tags_to_pg.values():
        tagged[:] = [other for other in tagged if other is not group]
    _c10d._unregister_process_group(name)


# ---- Calls that look for a backend by its name or type


def _set_pg_timeout(original: Callable[..., Any], timeout: timedelta, group: Any = None) -> Any:
    shoal_group = _shoal_group(group)
    return shoal_group.set_timeout(timeout) if shoal_group else original(timeout, group)


def _monitored_barrier(
    original: Callable[..., Any], group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
) -> Any:
    if not (shoal_group := _shoal_group(group)):
        return original(group, timeout, wait_all_ranks)
    timeout = timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout
    return shoal_group.monitored_barrier(timeout, wait_all_ranks)


def _batch_isend_irecv(original: Callable[..., Any], p2p_op_list: Any) -> Any:
    """torch batches only for its own group class, and NCCL deadlocks on unbatched exchanges."""
    _c10d._check_p2p_op_list(p2p_op_list)
    shoal_group, device = _shoal_group(p2p_op_list[0].group), p2p_op_list[0].tensor.device
    if not shoal_group or not shoal_group._get_backend(device).supports_coalescing:
        return original(p2p_op_list)
    with _c10d._coalescing_manager(shoal_group, device, async_ops=True) as batch:
        for op in p2p_op_list:
            peer = {"group_dst" if op.op is dist.isend else "group_src": op.group_peer}
            op.op(op.tensor, group=op.group, tag=op.tag, **peer)
    return batch.works


def _route_all_gather_out() -> Any:
    """Inductor emits this operator, whose C++ calls a method that Python groups cannot override."""
    name = "all_gather_into_tensor_out"
    library = torch.library.Library("_c10d_functional", "IMPL")

    @never_compiled
    def kernel(original: Any, keys: Any, input: Tensor, size: int, group: Any, *, out: Tensor) -> Any:
        if not (shoal_group := _shoal_group(group)):
            return original.call_boxed(keys, input, size, group, out=out)
        c10d._register_work(out, shoal_group._allgather_base(out, input))
        return out

    for key in ("CPU", "CUDA"):
        original = torch.library.get_kernel(f"_c10d_functional::{name}", key)
        library.impl(name, functools.partial(kernel, original), key, with_keyset=True)
    return library


def _refuse_symmetric_memory() -> None:
    """Symmetric memory reads the group's store in C++, where a Python group has none, and would crash."""
    memory: Any = c10d._SymmetricMemory
    original = memory.rendezvous

    def rendezvous(tensor: Tensor, group_name: str | None = None) -> Any:
        if group_name and _shoal_group(group_name):
            raise _needs_newer_torch("symmetric memory cannot be set up over a Shoal group")
        return original(tensor, group_name)

    memory.rendezvous = staticmethod(rendezvous)


@functools.cache
def _install_patches() -> Any:
    patch_function("_set_pg_timeout", _set_pg_timeout)
    patch_function("monitored_barrier", _monitored_barrier)
    patch_function("batch_isend_irecv", _batch_isend_irecv)
    _refuse_symmetric_memory()
    return _route_all_gather_out()  # The kernels last as long as their library.
