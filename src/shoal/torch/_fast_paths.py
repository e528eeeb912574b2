"""Fast paths for the most common torch.distributed calls, straight to the core.

torch's options and dispatcher take longer than a short collective, and tensor-parallel inference makes such calls
several times per layer and token. All but a call on plain tensors that nothing observes falls back to torch's own
function. Ranks may differ in that, so both routes must give the core the same call.
"""

import functools
import os
import threading
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import profiler
from torch.distributed import distributed_c10d
from torch.utils import _python_dispatch

from shoal.settings import wants_fast_paths
from shoal.torch._backend import ShoalBackend, backend_of
from shoal.torch._collectives import REDUCTION_NAMES, element_splits
from shoal.torch._eager import never_compiled
from shoal.torch._known_functions import Function, swap_body
from shoal.torch._staging import DTYPES, Raw, as_raw
from shoal.torch._work import Call

# The recorder's hooks have this id. It sees the fast paths through `observer` instead.
RECORDER_HOOK = 0x53484F414C
# It gets the backend, `async_op`, what describes the call, and the method to call with its arguments.
observer: Function | None = None

# By identity, since comparing torch's enums is slow too. The objects are kept so that their ids stay theirs.
_OPS = {name: getattr(dist.ReduceOp, name.upper()) for name in REDUCTION_NAMES}
_NAME_BY_ID = {id(op): name for name, op in _OPS.items()}
_SUM = _OPS["sum"]
# torch may pass these on as another dtype.
_VIEWED = {index for dtype, index in DTYPES.items() if dtype.is_complex or "float8" in str(dtype)}
# What tells that a mode, a transform or a tracer follows the calls on this thread.
_function_modes: Any = getattr(torch._C, "_is_torch_function_mode_enabled", None)
_dispatch_modes: Any = getattr(torch._C, "_len_torch_dispatch_stack", None)
_transforms: Any = getattr(torch._C, "_are_functorch_transforms_active", None)
_tracing: Any = getattr(torch._C, "_is_tracing", None)
_graphs_may_wait: Any = getattr(torch._C._distributed_c10d, "_allow_inflight_collective_as_graph_input", None)
_by_group: dict[int, ShoalBackend | None] = {}  # by the id of a group that is alive
_lock = threading.Lock()


def _look_up(group: Any) -> ShoalBackend | None:
    backend = backend_of(group)
    if backend is None and not isinstance(group, dist.ProcessGroup):
        return None
    # A subclass may do anything in its methods, and the debug wrapper must see every call.
    is_plain = type(group) is dist.ProcessGroup or type(group).__module__.startswith("shoal.")
    if backend and (
        not is_plain or group._get_backend(torch.device("cpu")) is not backend or _why_all_are_off()
    ):
        backend = None
    if backend:
        backend._serves_all = all(backend_of(group, device.type) for device in group._device_types)
    _by_group[id(group)] = backend
    weakref.finalize(group, _by_group.pop, id(group), None).atexit = False
    return backend


def _unobserved(group: Any, async_op: bool) -> Any:
    """Shoal's backend for the group's host tensors, if nothing else in torch has a part in the call."""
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
        or _python_dispatch._is_in_torch_dispatch_mode  # also one of torch.export, which is on no thread's stack
        or _function_modes()
        or _dispatch_modes()
        or _transforms()
        or _tracing()
        or (async_op and _graphs_may_wait())
    ):
        return None
    return backend


def _raw(tensor: Any) -> Raw | None:
    raw = as_raw(tensor)
    return raw if raw and raw[2] not in _VIEWED else None


def _start(backend: ShoalBackend, call: tuple[Any, ...], method: Function, arguments: tuple[Any, ...]) -> Any:
    operation, inputs, outputs, *_ = call
    return Call(backend, operation, inputs).work(list(outputs or inputs), method(*arguments, async_op=True))


def _issue(
    backend: ShoalBackend, async_op: bool, call: tuple[Any, ...], method: Function, *arguments: Any
) -> Any:
    """`call` is the operation, its inputs and outputs, and what else the recorder keeps of it."""
    if async_op:
        method, arguments = _start, (backend, call, method, arguments)
    return observer(backend, async_op, call, method, arguments) if observer else method(*arguments)


def _defaults(original: Function) -> dict[str, Any]:
    """Of the keyword-only arguments, such as `config`. Any other value for one is torch's to handle."""
    return original.__kwdefaults__ or {}


def _all_reduce(original: Function) -> Function:
    usual = _defaults(original)

    def all_reduce(
        tensor: Any, op: Any = _SUM, group: Any = None, async_op: bool = False, **more: Any
    ) -> Any:
        if (
            (more and more != usual)
            or (own := _unobserved(group, async_op)) is None
            or not (name := _NAME_BY_ID.get(id(op)))
            or not (raw := as_raw(tensor))
            or raw[2] in _VIEWED
        ):
            return original(tensor, op, group, async_op, **more)
        if async_op or observer:
            return _issue(
                own, async_op, ("all_reduce", (tensor,), (), name), own._native.all_reduce, raw, name
            )
        return own._native.all_reduce(raw, name)

    return all_reduce


def _broadcast(original: Function) -> Function:
    usual = _defaults(original)

    def broadcast(
        tensor: Any,
        src: Any = None,
        group: Any = None,
        async_op: bool = False,
        group_src: Any = None,
        **more: Any,
    ) -> Any:
        if (
            (more and more != usual)
            or (own := _unobserved(group, async_op)) is None
            or not (raw := _raw(tensor))
            or type(root := _root(group, src, group_src)) is not int
            or not 0 <= root < own._native.size
        ):
            return original(tensor, src, group, async_op, group_src, **more)
        if async_op or observer:
            return _issue(
                own, async_op, ("broadcast", (tensor,), (), "", root), own._native.broadcast, raw, root
            )
        return own._native.broadcast(raw, root)

    return broadcast


def _root(group: Any, src: Any, group_src: Any) -> Any:
    group = distributed_c10d._world.default_pg if group is None else group
    return distributed_c10d._canonicalize_group_rank(group, src, group_src)


def _all_gather(original: Function) -> Function:
    usual = _defaults(original)

    def all_gather(
        output_tensor: Any, input_tensor: Any, group: Any = None, async_op: bool = False, **more: Any
    ) -> Any:
        if (
            (more and more != usual)
            or (own := _unobserved(group, async_op)) is None
            or not (to := _raw(output_tensor))
            or not (source := _raw(input_tensor))
        ):
            return original(output_tensor, input_tensor, group, async_op, **more)
        if async_op or observer:
            call = "all_gather", (input_tensor,), (output_tensor,)
            return _issue(own, async_op, call, own._native.all_gather, to, source)
        return own._native.all_gather(to, source)

    return all_gather


def _reduce_scatter(original: Function) -> Function:
    usual = _defaults(original)

    def reduce_scatter(
        output: Any, input: Any, op: Any = _SUM, group: Any = None, async_op: bool = False, **more: Any
    ) -> Any:
        if (
            (more and more != usual)
            or (own := _unobserved(group, async_op)) is None
            or not (name := _NAME_BY_ID.get(id(op)))
            or not (to := _raw(output))
            or not (source := _raw(input))
        ):
            return original(output, input, op, group, async_op, **more)
        if async_op or observer:
            call = "reduce_scatter", (input,), (output,), name
            return _issue(own, async_op, call, own._native.reduce_scatter, to, source, name)
        return own._native.reduce_scatter(to, source, name)

    return reduce_scatter


def _all_to_all(original: Function) -> Function:
    usual = _defaults(original)

    def all_to_all(
        output: Any,
        input: Any,
        output_split_sizes: Any = None,
        input_split_sizes: Any = None,
        group: Any = None,
        async_op: bool = False,
        **more: Any,
    ) -> Any:
        if (
            (more and more != usual)
            or (own := _unobserved(group, async_op)) is None
            or type(output_rows := [] if output_split_sizes is None else output_split_sizes) is not list
            or type(input_rows := [] if input_split_sizes is None else input_split_sizes) is not list
            or not (to := _raw(output))
            or not (source := _raw(input))
        ):
            return original(output, input, output_split_sizes, input_split_sizes, group, async_op, **more)
        ranks = own._native.size
        splits = element_splits(output, output_rows, ranks), element_splits(input, input_rows, ranks)
        if async_op or observer:
            call = "all_to_all", (input,), (output,), "", None, 0, (input_rows, output_rows)
            return _issue(own, async_op, call, own._native.all_to_all, to, source, *splits)
        return own._native.all_to_all(to, source, *splits)

    return all_to_all


def _barrier(original: Function) -> Function:
    def barrier(group: Any = None, async_op: bool = False, *further: Any, **more: Any) -> Any:
        # With a second backend, torch chooses which one gets the barrier.
        if further or more or (own := _unobserved(group, async_op)) is None or not own._serves_all:
            return original(group, async_op, *further, **more)
        if async_op or observer:
            return _issue(own, async_op, ("barrier", (), ()), own._native.barrier)
        return own._native.barrier()

    return barrier


def _current_name(name: str, before_2_13: str) -> str:
    return name if hasattr(distributed_c10d, name) else before_2_13


_PATHS = {
    "all_reduce": _all_reduce,
    "broadcast": _broadcast,
    _current_name("all_gather_single", "all_gather_into_tensor"): _all_gather,
    _current_name("reduce_scatter_single", "reduce_scatter_tensor"): _reduce_scatter,
    "all_to_all_single": _all_to_all,
    "barrier": _barrier,
}


def _notice_hooks() -> None:
    """torch cannot be asked whether a group has hooks, so their registration is watched."""

    def noticing(original: Function) -> Function:
        @never_compiled
        @functools.wraps(original)
        def register(*args: Any, **kwargs: Any) -> Any:
            group, *rest = *args, *kwargs.values()
            if RECORDER_HOOK not in rest and (backend := backend_of(group)):
                backend._has_hooks = True
            return original(*args, **kwargs)

        return register

    for name in ("register_pre_hook", "register_post_hook"):
        if hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, noticing(getattr(dist.ProcessGroup, name)))
    if check := getattr(torch._C._distributed_c10d, "NanCheckHook", None):
        check.attach = staticmethod(noticing(check.attach))


def _why_all_are_off() -> str | None:
    if not wants_fast_paths():
        return "SHOAL_FAST_PATHS=0"
    for variable in ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"):  # in torch's order
        if size := os.environ.get(variable):
            is_recording = size.strip() != "0" and hasattr(torch._C._distributed_c10d, "FlightRecorderHook")
            return f"{variable} asks the flight recorder to see every call" if is_recording else None
    return None


@functools.cache
def _swap_once() -> dict[str, str | None]:
    needed = [
        *(_function_modes, _dispatch_modes, _transforms, _tracing, _graphs_may_wait),
        getattr(profiler, "_is_profiler_enabled", None),
        getattr(distributed_c10d._world, "_pg_coalesce_state", None),
        getattr(_python_dispatch, "_is_in_torch_dispatch_mode", None),
    ]
    if any(part is None for part in needed):
        return dict.fromkeys(_PATHS, "torch has changed how it tells that calls are observed")
    _notice_hooks()
    return {name: swap_body(name, improve) for name, improve in _PATHS.items()}


def install_fast_paths() -> dict[str, str | None]:
    """For each function, why its fast path is off, or None."""
    with _lock:
        return dict.fromkeys(_PATHS, why) if (why := _why_all_are_off()) else _swap_once()
