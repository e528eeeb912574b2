"""Fast paths for the most common torch.distributed calls, straight to the core.

torch's options and dispatcher take longer than a short collective, and tensor-parallel inference makes such calls
several times per layer and token. A fast path serves only calls on plain tensors that no profiler, hook or tracer
observes, and all others fall back to torch's own function. One rank may fall back while another does not, so both
routes must give the core the same call.

Each function below that takes `original` builds the fast path for that function of torch. `defaults` are those of
its keyword-only arguments, such as `config`. A call with other values for them falls back.
"""

import functools
import inspect
import threading
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from shoal.torch._backend import ShoalBackend
from shoal.torch._collectives import REDUCTION_NAMES, element_splits
from shoal.torch._known_functions import Function, swap_body
from shoal.torch._observers import (
    can_detect_observers,
    fast_path_backend,
    fast_paths_off,
    watch_hook_registration,
)
from shoal.torch._patching import replace_method
from shoal.torch._staging import DTYPES, PLAIN_TYPES, Raw, as_raw
from shoal.torch._versions import HAS_PYTHON_BACKENDS, NEWEST_TESTED, TORCH
from shoal.torch._work import Call

# While a job is traced, the recorder sets this, and the fast paths call it instead of the core. It gets the
# backend, `async_op`, the call's description (see _issue), and the core's method and arguments, which it then runs.
observer: Function | None = None


def observe_fast_paths(function: Function) -> None:
    global observer
    observer = function


def fast_path_observer() -> Function | None:
    return observer


# Reductions are looked up by id, since comparing torch's enums is slow. _OPS keeps those ids from being reused.
_OPS = {name: getattr(dist.ReduceOp, name.upper()) for name in REDUCTION_NAMES}
_NAME_BY_ID = {id(op): name for name, op in _OPS.items()}
_SUM = _OPS["sum"]
# torch passes tensors of these dtypes to a backend as another dtype, so they take no fast path.
_REINTERPRETED = {index for dtype, index in DTYPES.items() if dtype.is_complex or "float8" in str(dtype)}
_lock = threading.Lock()


def _plain_raw(tensor: Any) -> Raw | None:
    raw = as_raw(tensor)
    return raw if raw and raw[2] not in _REINTERPRETED else None


def _start_async(
    backend: ShoalBackend, call: tuple[Any, ...], method: Function, arguments: tuple[Any, ...]
) -> Any:
    operation, inputs, outputs, *_ = call
    return Call(backend, operation, inputs).work(list(outputs or inputs), method(*arguments, async_op=True))


def _issue(
    backend: ShoalBackend, async_op: bool, call: tuple[Any, ...], method: Function, *arguments: Any
) -> Any:
    """Makes a call that is asynchronous or recorded. `call` describes it for the recorder.

    Its items are the operation, inputs and outputs, and optionally the reduction, root, tag and splits.
    """
    if async_op:
        method, arguments = _start_async, (backend, call, method, arguments)
    return observer(backend, async_op, call, method, arguments) if observer else method(*arguments)


def _all_reduce(original: Function, defaults: Any) -> Function:
    def all_reduce(
        tensor: Any, op: Any = _SUM, group: Any = None, async_op: bool = False, **more: Any
    ) -> Any:
        if (
            (more and more != defaults)
            or (backend := fast_path_backend(group, async_op)) is None
            or not (name := _NAME_BY_ID.get(id(op)))
            or not (raw := as_raw(tensor))
            or raw[2] in _REINTERPRETED
        ):
            return original(tensor, op, group, async_op, **more)
        if async_op or observer:
            call = "all_reduce", (tensor,), (), name
            return _issue(backend, async_op, call, backend._native.all_reduce, raw, name)
        return backend._native.all_reduce(raw, name)

    return all_reduce


def _broadcast(original: Function, defaults: Any) -> Function:
    def broadcast(
        tensor: Any,
        src: Any = None,
        group: Any = None,
        async_op: bool = False,
        group_src: Any = None,
        **more: Any,
    ) -> Any:
        if (
            (more and more != defaults)
            or (backend := fast_path_backend(group, async_op)) is None
            or not (raw := _plain_raw(tensor))
            or type(root := _root(group, src, group_src)) is not int
            or not 0 <= root < backend._native.size
        ):
            return original(tensor, src, group, async_op, group_src, **more)
        if async_op or observer:
            call = "broadcast", (tensor,), (), "", root
            return _issue(backend, async_op, call, backend._native.broadcast, raw, root)
        return backend._native.broadcast(raw, root)

    return broadcast


def _root(group: Any, src: Any, group_src: Any) -> Any:
    group = distributed_c10d._world.default_pg if group is None else group
    return distributed_c10d._canonicalize_group_rank(group, src, group_src)


def _all_gather(original: Function, defaults: Any) -> Function:
    def all_gather(
        output_tensor: Any, input_tensor: Any, group: Any = None, async_op: bool = False, **more: Any
    ) -> Any:
        if (
            (more and more != defaults)
            or (backend := fast_path_backend(group, async_op)) is None
            or not (target := _plain_raw(output_tensor))
            or not (source := _plain_raw(input_tensor))
        ):
            return original(output_tensor, input_tensor, group, async_op, **more)
        if async_op or observer:
            call = "all_gather", (input_tensor,), (output_tensor,)
            return _issue(backend, async_op, call, backend._native.all_gather, target, source)
        return backend._native.all_gather(target, source)

    return all_gather


def _reduce_scatter(original: Function, defaults: Any) -> Function:
    def reduce_scatter(
        output: Any, input: Any, op: Any = _SUM, group: Any = None, async_op: bool = False, **more: Any
    ) -> Any:
        if (
            (more and more != defaults)
            or (backend := fast_path_backend(group, async_op)) is None
            or not (name := _NAME_BY_ID.get(id(op)))
            or not (target := _plain_raw(output))
            or not (source := _plain_raw(input))
        ):
            return original(output, input, op, group, async_op, **more)
        if async_op or observer:
            call = "reduce_scatter", (input,), (output,), name
            return _issue(backend, async_op, call, backend._native.reduce_scatter, target, source, name)
        return backend._native.reduce_scatter(target, source, name)

    return reduce_scatter


def _all_to_all(original: Function, defaults: Any) -> Function:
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
            (more and more != defaults)
            or (backend := fast_path_backend(group, async_op)) is None
            or type(output_rows := [] if output_split_sizes is None else output_split_sizes) is not list
            or type(input_rows := [] if input_split_sizes is None else input_split_sizes) is not list
            or not (target := _plain_raw(output))
            or not (source := _plain_raw(input))
        ):
            return original(output, input, output_split_sizes, input_split_sizes, group, async_op, **more)
        ranks = backend._native.size
        splits = element_splits(output, output_rows, ranks), element_splits(input, input_rows, ranks)
        if async_op or observer:
            call = "all_to_all", (input,), (output,), "", None, 0, (input_rows, output_rows)
            return _issue(backend, async_op, call, backend._native.all_to_all, target, source, *splits)
        return backend._native.all_to_all(target, source, *splits)

    return all_to_all


def _barrier(original: Function, defaults: Any) -> Function:
    def barrier(group: Any = None, async_op: bool = False, *further: Any, **more: Any) -> Any:
        # If the group has a second backend, torch must choose which backend runs the barrier.
        if (
            further
            or more
            or (backend := fast_path_backend(group, async_op)) is None
            or not backend._serves_all_devices
        ):
            return original(group, async_op, *further, **more)
        if async_op or observer:
            return _issue(backend, async_op, ("barrier", (), ()), backend._native.barrier)
        return backend._native.barrier()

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


# For the other common calls, these methods of ProcessGroup skip the dispatcher. Before torch 2.14 they need no
# wrapper, because _legacy.py never uses the dispatcher.
_METHODS = ["send", "recv", "recv_anysource", "reduce", "gather", "scatter", "allgather", "reduce_scatter"]
_METHODS = _METHODS if HAS_PYTHON_BACKENDS else []
_NAMES = [*_PATHS, *(f"ProcessGroup.{name}" for name in _METHODS)]


def _are_plain(values: Any) -> bool:
    """Whether the values are only plain host tensors, lists of those, ranks and options."""
    for value in values:
        kind = type(value)
        if kind is list:
            is_plain = _are_plain(value)
        else:
            is_plain = value.is_cpu if kind in PLAIN_TYPES else kind in (int, dist.ReduceOptions)
        if not is_plain:
            return False
    return True


def _bypass_dispatcher(name: str) -> str | None:
    """Wraps a method, or returns why it cannot. The method is C++, so only torch's version tells what it does."""
    original = getattr(dist.ProcessGroup, name)
    if TORCH > NEWEST_TESTED or not inspect.isbuiltin(original):
        return "torch's method is not one that Shoal knows"

    def method(group: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            kwargs
            or observer
            or (backend := fast_path_backend(group, async_op=True)) is None
            or not _are_plain(args[:2])  # Tensors come only in the first two arguments.
        ):
            return original(group, *args, **kwargs)
        return getattr(backend, name)(*args)

    replace_method(dist.ProcessGroup, name, method)
    return None


@functools.cache
def _swap_once() -> dict[str, str | None]:
    if not can_detect_observers():
        return dict.fromkeys(_NAMES, "torch has changed how it tells that calls are observed")
    watch_hook_registration()
    functions = {name: swap_body(name, make_fast_path) for name, make_fast_path in _PATHS.items()}
    return functions | {f"ProcessGroup.{name}": _bypass_dispatcher(name) for name in _METHODS}


def install_fast_paths() -> dict[str, str | None]:
    """Returns, for each function, the reason why its fast path is off, or None if it is on."""
    with _lock:
        return dict.fromkeys(_NAMES, why) if (why := fast_paths_off()) else _swap_once()
