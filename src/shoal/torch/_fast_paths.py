"""Fast paths for the most common torch.distributed calls, straight to the core.

torch's options and dispatcher take longer than a short collective, and tensor-parallel inference makes such calls
several times per layer and token. All but a call on plain tensors that nothing observes falls back to torch's own
function. Ranks may differ in that, so both routes must give the core the same call.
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
from shoal.torch._observers import can_tell_observers, notice_hooks, unobserved, why_all_are_off
from shoal.torch._patching import replace_method
from shoal.torch._staging import DTYPES, PLAIN_TYPES, Raw, as_raw
from shoal.torch._versions import HAS_PYTHON_BACKENDS, NEWEST_TESTED, TORCH
from shoal.torch._work import Call

# The recorder. It gets the backend, `async_op`, what describes the call, and the method to call with its arguments.
observer: Function | None = None


def observe_fast_paths(function: Function) -> None:
    global observer
    observer = function


def fast_path_observer() -> Function | None:
    return observer


# By identity, since comparing torch's enums is slow too. The objects are kept so that their ids stay theirs.
_OPS = {name: getattr(dist.ReduceOp, name.upper()) for name in REDUCTION_NAMES}
_NAME_BY_ID = {id(op): name for name, op in _OPS.items()}
_SUM = _OPS["sum"]
# torch may pass these on as another dtype.
_VIEWED = {index for dtype, index in DTYPES.items() if dtype.is_complex or "float8" in str(dtype)}
_lock = threading.Lock()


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
            or (own := unobserved(group, async_op)) is None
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
            or (own := unobserved(group, async_op)) is None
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
            or (own := unobserved(group, async_op)) is None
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
            or (own := unobserved(group, async_op)) is None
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
            or (own := unobserved(group, async_op)) is None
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
        if further or more or (own := unobserved(group, async_op)) is None or not own._serves_all:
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


# The other common calls skip only the dispatcher, at these methods of the group. On the adapter's they do anyway.
_METHODS = ["send", "recv", "recv_anysource", "reduce", "gather", "scatter", "allgather", "reduce_scatter"]
_METHODS = _METHODS if HAS_PYTHON_BACKENDS else []
_NAMES = [*_PATHS, *(f"ProcessGroup.{name}" for name in _METHODS)]


def _are_plain(values: Any) -> bool:
    """Whether they are only plain host tensors, lists of those, ranks and options."""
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
    """Says why not, if it does not. The method is C++, so only torch's version tells what it does."""
    original = getattr(dist.ProcessGroup, name)
    if TORCH > NEWEST_TESTED or not inspect.isbuiltin(original):
        return "torch's method is not one that Shoal knows"

    def method(group: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs or observer or (own := unobserved(group, True)) is None or not _are_plain(args[:2]):
            return original(group, *args, **kwargs)
        return getattr(own, name)(*args)

    replace_method(dist.ProcessGroup, name, method)
    return None


@functools.cache
def _swap_once() -> dict[str, str | None]:
    if not can_tell_observers():
        return dict.fromkeys(_NAMES, "torch has changed how it tells that calls are observed")
    notice_hooks()
    functions = {name: swap_body(name, improve) for name, improve in _PATHS.items()}
    return functions | {f"ProcessGroup.{name}": _bypass_dispatcher(name) for name in _METHODS}


def install_fast_paths() -> dict[str, str | None]:
    """For each function, why its fast path is off, or None."""
    with _lock:
        return dict.fromkeys(_NAMES, why) if (why := why_all_are_off()) else _swap_once()
