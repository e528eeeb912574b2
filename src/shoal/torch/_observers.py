"""Tells whether a profiler, hook, mode or tracer observes a group's calls, which must then use the dispatcher."""

import os
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import profiler
from torch.distributed import distributed_c10d
from torch.utils import _python_dispatch

from shoal.settings import wants_fast_paths
from shoal.torch._backend import ShoalBackend, backend_of
from shoal.torch._known_functions import Function
from shoal.torch._patching import replace_method

# The recorder's hooks have this id. They leave the fast paths on, since the fast paths call the recorder directly.
RECORDER_HOOK = 0x53484F414C

# These functions tell whether a mode, a transform or a tracer is active on this thread.
_function_modes: Any = getattr(torch._C, "_is_torch_function_mode_enabled", None)
_dispatch_modes: Any = getattr(torch._C, "_len_torch_dispatch_stack", None)
_transforms: Any = getattr(torch._C, "_are_functorch_transforms_active", None)
_tracing: Any = getattr(torch._C, "_is_tracing", None)
# This one tells whether a compiled graph may wait for an eager call, whose Work torch must then register.
_graphs_may_wait: Any = getattr(torch._C._distributed_c10d, "_allow_inflight_collective_as_graph_input", None)
_by_group: dict[int, ShoalBackend | None] = {}  # by each live group's id; None if it has no fast paths


def _look_up(group: Any) -> ShoalBackend | None:
    backend = backend_of(group)
    if backend is None and not isinstance(group, dist.ProcessGroup):
        return None
    # A subclass may do anything in its methods, and the debug wrapper must see every call.
    is_plain = type(group) is dist.ProcessGroup or type(group).__module__.startswith("shoal.")
    if backend and is_plain and group._get_backend(torch.device("cpu")) is backend and not fast_paths_off():
        backend._serves_all_devices = all(backend_of(group, device.type) for device in group._device_types)
    else:
        backend = None
    _by_group[id(group)] = backend
    weakref.finalize(group, _by_group.pop, id(group), None).atexit = False
    return backend


def fast_path_backend(group: Any, async_op: bool) -> Any:
    """Returns Shoal's backend for the group's host tensors, or None if the call must use the dispatcher."""
    if group is None:
        group = distributed_c10d._world.default_pg
    try:
        backend = _by_group[id(group)]
    except KeyError:
        backend = _look_up(group)
    if (
        backend is None
        or backend._has_hooks
        or profiler._is_profiler_enabled
        or distributed_c10d._world._pg_coalesce_state
        or _python_dispatch._is_in_torch_dispatch_mode  # torch.export's mode is on no thread's stack.
        or _function_modes()
        or _dispatch_modes()
        or _transforms()
        or _tracing()
        or (async_op and _graphs_may_wait())
    ):
        return None
    return backend


def watch_hook_registration() -> None:
    """torch cannot be asked whether a group has hooks, so their registration is watched."""

    def watching(original: Function) -> Function:
        def register(group: Any = None, *args: Any, **kwargs: Any) -> Any:
            group = kwargs.pop("pg", group)
            if RECORDER_HOOK not in (*args, *kwargs.values()) and (backend := backend_of(group)):
                backend._has_hooks = True
            return original(group, *args, **kwargs)

        return register

    for name in ("register_pre_hook", "register_post_hook"):
        if hasattr(dist.ProcessGroup, name):
            replace_method(dist.ProcessGroup, name, watching(getattr(dist.ProcessGroup, name)))
    if check := getattr(torch._C._distributed_c10d, "NanCheckHook", None):
        check.attach = staticmethod(watching(check.attach))


def fast_paths_off() -> str | None:
    """Returns the reason if the environment turns all fast paths off."""
    if not wants_fast_paths():
        return "SHOAL_FAST_PATHS=0"
    for variable in (
        "TORCH_FR_BUFFER_SIZE",
        "TORCH_NCCL_TRACE_BUFFER_SIZE",
    ):  # torch uses the first that is set.
        if size := os.environ.get(variable):
            is_recording = size.strip() != "0" and hasattr(torch._C._distributed_c10d, "FlightRecorderHook")
            return f"{variable} asks the flight recorder to see every call" if is_recording else None
    return None


def can_detect_observers() -> bool:
    needed = [
        *(_function_modes, _dispatch_modes, _transforms, _tracing, _graphs_may_wait),
        getattr(profiler, "_is_profiler_enabled", None),
        getattr(distributed_c10d._world, "_pg_coalesce_state", None),
        getattr(_python_dispatch, "_is_in_torch_dispatch_mode", None),
    ]
    return all(part is not None for part in needed)
