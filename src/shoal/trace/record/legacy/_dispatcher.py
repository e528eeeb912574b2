"""Records the calls that C++ issues, such as DDP's, with a kernel at torch's dispatcher."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.autograd import profiler

from shoal.torch import first_tensor, has_values, never_compiled
from shoal.trace.record._recorder import CallSpec, Recorder
from shoal.trace.record._threads import current, main_frame
from shoal.trace.record.legacy._arguments import OPERATORS, describe_operator

# These methods of a group pass their arguments on unchanged. Each maps to the name of the backend's method.
_SAME_NAME = "allreduce broadcast reduce allgather gather scatter reduce_scatter alltoall barrier"
_SAME_NAME += " send recv recv_anysource _allgather_base _reduce_scatter_base alltoall_base"
_BACKEND_METHODS = {name: name for name in _SAME_NAME.split()} | {
    "all_gather_single": "_allgather_base",
    "reduce_scatter_single": "_reduce_scatter_base",
    "all_to_all_single": "alltoall_base",
}
_modes, _transforms = torch._C._len_torch_dispatch_stack, torch._C._are_functorch_transforms_active
_graphs_may_wait = c10d._allow_inflight_collective_as_graph_input
_libraries: list[object] = []  # A kernel stays registered only while its library is alive.


def _are_plain(values: Any) -> bool:
    for value in values:
        kind = type(value)
        if kind is list:
            if not _are_plain(value):
                return False
        elif value.requires_grad if kind is Tensor else hasattr(kind, "__torch_function__"):
            return False
    return True


def backend_method(name: str) -> Any:
    """Returns the backend's method, if any. A call that is already recorded uses it to skip the costly kernel."""
    return getattr(c10d.Backend, _BACKEND_METHODS[name]) if name in _BACKEND_METHODS else None


def direct_device(kind: type, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """The device whose backend can be called directly, or None if anything about the call is unusual."""
    options = named.get("opts") if not arguments else None if named else arguments[-1]
    if kind is not dist.ProcessGroup or not _are_plain(arguments):
        return None
    if isinstance(options, c10d.BarrierOptions):
        return options.device if options.device.type == "cpu" else None
    is_message = type(options) is int and type(arguments[0]) is list
    tensor = first_tensor(arguments)
    is_ordinary = is_message or type(options).__name__.endswith("Options")
    return tensor.device if tensor is not None and is_ordinary else None


def dispatcher_is_needed() -> bool:
    return profiler._is_profiler_enabled or bool(_modes()) or _transforms() or _graphs_may_wait()


def _kernel(recorder: Recorder, name: str) -> Any:
    (method, leading), unbox = OPERATORS[name], dist.ProcessGroup.unbox
    redispatch, reduces = getattr(torch.ops.c10d, name).default._handle.redispatch_boxed, "reduce" in method
    key = torch._C.DispatchKey.BackendSelect

    def make_spec(_: object, group: str, tensors: Any, op: int | None, rest: Any) -> CallSpec | None:
        info, tensor = recorder.groups_by_name.get(group), first_tensor(tensors)
        if not info or not has_values(tensor):
            return None
        info = info.by_device.get(tensor.device.type, info) if tensor is not None else info
        return CallSpec(info, describe_operator(method, tensors, op, rest), 0, "native")

    @never_compiled
    def kernel(keys: Any, *arguments: Any) -> Any:
        thread = current.state
        if not thread.in_call and recorder.is_on:
            try:
                op = arguments[leading + 1].op() if reduces else None
                group, rest = unbox(arguments[leading]), arguments[leading + 1 + reduces :]
                caller = main_frame() if thread.acts_for_main else sys._getframe().f_back
                recorder.record(thread, (make_spec, group.group_name, arguments[:leading], op, rest), caller)
            except TypeError:
                pass  # Shapes are symbolic while torch.compile traces a program.
            except Exception as error:
                recorder.stop(error)
        return redispatch(keys.remove(key), *arguments)

    return kernel


def trace_dispatcher(recorder: Recorder) -> None:
    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    for name in OPERATORS:
        if hasattr(torch.ops.c10d, name):
            library.impl(name, _kernel(recorder, name), "BackendSelect", with_keyset=True)
