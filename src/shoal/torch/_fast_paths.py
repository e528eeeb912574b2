"""Fast paths for the most common torch.distributed calls, straight to the core.

torch's options and dispatcher take longer than a short collective, and tensor-parallel inference makes such calls
several times per layer and token. A fast path serves only calls on plain tensors that no profiler, hook or tracer
observes, and all others fall back to torch's own function. One rank may fall back while another does not, so both
routes must give the core the same call. native/bindings/torch_call.cpp checks the arguments.
"""

import functools
import inspect
import threading
from typing import Any

from torch.distributed import distributed_c10d

from shoal import _core
from shoal.torch._known_functions import Function, swap_body
from shoal.torch._no_compile import never_compiled
from shoal.torch._observers import can_detect_observers, fast_paths_off, torch_state, watch_hook_registration
from shoal.torch._staging import TENSOR_READER


def _current_name(name: str, before_2_13: str) -> str:
    return name if hasattr(distributed_c10d, name) else before_2_13


_ALL_GATHER = _current_name("all_gather_single", "all_gather_into_tensor")
_REDUCE_SCATTER = _current_name("reduce_scatter_single", "reduce_scatter_tensor")
# Each function's operation, and the roles of its parameters (see TorchArguments in torch_call.h).
_FUNCTIONS = {
    "all_reduce": ("all_reduce", "output op group async_op"),
    "broadcast": ("broadcast", "output rank group async_op group_rank"),
    "reduce": ("reduce", "output rank op group async_op group_rank"),
    _ALL_GATHER: ("all_gather", "output input group async_op"),
    "all_gather": ("all_gather", "outputs input group async_op"),
    _REDUCE_SCATTER: ("reduce_scatter", "output input op group async_op"),
    "reduce_scatter": ("reduce_scatter", "output inputs op group async_op"),
    "gather": ("gather", "input outputs rank group async_op group_rank"),
    "scatter": ("scatter", "output inputs rank group async_op group_rank"),
    "all_to_all_single": ("all_to_all", "output input output_splits input_splits group async_op"),
    "all_to_all": ("all_to_all", "outputs inputs group async_op"),
    "barrier": ("barrier", "group async_op"),
    "send": ("send", "output rank group tag group_rank"),
    "recv": ("recv", "output rank group tag group_rank"),
    "isend": ("isend", "output rank group tag group_rank"),
    "irecv": ("irecv", "output rank group tag group_rank"),
    "batch_isend_irecv": ("batch", "entries"),
}
_lock = threading.Lock()


def observe_fast_paths(function: Function) -> None:
    """While a job is traced, the fast paths call the recorder's `function` instead of the core.

    It gets the backend, `async_op`, the call's description, and a function with its arguments, which it then runs.
    """
    torch_state().observer = function


def fast_path_observer() -> Function | None:
    return torch_state().observer


def _for_function(operation: str, roles: str, original: Function) -> Function:
    parameters, count = list(inspect.signature(original).parameters.values()), len(roles.split())
    keywords = {parameter.name: position for position, parameter in enumerate(parameters[:count])}
    defaults = {parameter.name: parameter.default for parameter in parameters[count:]}

    @never_compiled
    def fall_back(*positional: Any, **named: Any) -> Any:
        return original(*positional, **named)

    path = _core.FastPath(torch_state(), operation, roles.split(), keywords, defaults, fall_back)
    vars(path).update(__name__=original.__name__, _torchdynamo_disable=True)
    return path


@functools.cache
def _swap_once() -> dict[str, str | None]:
    if not can_detect_observers():
        return dict.fromkeys(_FUNCTIONS, "torch has changed how it tells that calls are observed")
    if not TENSOR_READER.is_available:
        return dict.fromkeys(_FUNCTIONS, "torch's tensors lack DLPack's C exchange API")
    watch_hook_registration()
    return {name: swap_body(name, functools.partial(_for_function, *row)) for name, row in _FUNCTIONS.items()}


def install_fast_paths() -> dict[str, str | None]:
    """Returns, for each function, the reason why its fast path is off, or None if it is on."""
    with _lock:
        return dict.fromkeys(_FUNCTIONS, why) if (why := fast_paths_off()) else _swap_once()
