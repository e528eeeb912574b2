"""Catches the calls that C++ issues, such as DDP's, with a kernel at torch's dispatcher."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.autograd import profiler

from shoal.trace.record._describe import OPERATORS, describe_operator, first_tensor, has_values
from shoal.trace.record._recorder import Recorder
from shoal.trace.record._threads import current

# A group's methods that hand their arguments to its backend as they are, with the backend's names for them.
_SAME = "allreduce broadcast reduce allgather gather scatter reduce_scatter alltoall send recv recv_anysource"
_BACKEND_METHODS = {
    name: name for name in f"{_SAME} _allgather_base _reduce_scatter_base alltoall_base".split()
} | {
    "all_gather_single": "_allgather_base",
    "reduce_scatter_single": "_reduce_scatter_base",
    "all_to_all_single": "alltoall_base",
}
_NEWEST_WITHOUT_HOOKS = (2, 13)
_libraries: list[object] = []  # Kernels last as long as their library.


def _are_plain(values: Any) -> bool:
    for value in values:
        kind = type(value)
        if kind is list:
            if not _are_plain(value):
                return False
        elif value.requires_grad if kind is Tensor else hasattr(kind, "__torch_function__"):
            return False
    return True


def past_the_dispatcher(original: Any) -> Any:
    """A call from Python is on record already, and the kernel would cost it more than the recording did. So it goes
    straight to the backend, unless something else at the dispatcher could have an interest in it."""
    name = _BACKEND_METHODS.get(original.__name__, "")
    if tuple(map(int, torch.__version__.split(".")[:2])) > _NEWEST_WITHOUT_HOOKS or not name:
        return original
    direct, is_message = getattr(c10d.Backend, name), name.startswith(("send", "recv"))
    modes, transforms = torch._C._len_torch_dispatch_stack, torch._C._are_functorch_transforms_active
    graphs_may_wait = c10d._allow_inflight_collective_as_graph_input

    def call(group: Any, *arguments: Any) -> Any:
        if (
            type(group) is dist.ProcessGroup
            and (is_message or type(arguments[-1]).__name__.endswith("Options"))
            and not (profiler._is_profiler_enabled or modes() or transforms() or graphs_may_wait())
            and _are_plain(arguments)
            and (tensor := first_tensor(arguments)) is not None
        ):
            return direct(group._get_backend(tensor.device), *arguments)
        return original(group, *arguments)

    return call


def _kernel(recorder: Recorder, name: str) -> Any:
    operator, leading = getattr(torch.ops.c10d, name).default, OPERATORS[name][1]
    key, unbox = torch._C.DispatchKey.BackendSelect, dist.ProcessGroup.unbox
    redispatch = operator._handle.redispatch_boxed

    def kernel(keys: Any, *arguments: Any) -> Any:
        thread = current.state
        if not thread.inside and recorder.is_on:
            try:
                info, tensor = (
                    recorder.groups.get(unbox(arguments[leading]).group_name),
                    first_tensor(arguments),
                )
                if info and has_values(tensor):
                    if info.by_device and tensor is not None:
                        info = info.by_device.get(tensor.device.type, info)
                    recorder.issue(
                        thread, info, describe_operator(name, arguments), 0, sys._getframe().f_back, "native"
                    )
            except Exception as error:
                recorder.stop(error)
        return redispatch(keys.remove(key), *arguments)

    return kernel


def trace_dispatcher(recorder: Recorder) -> None:
    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    for name in OPERATORS:
        if hasattr(torch.ops.c10d, name):
            library.impl(name, _kernel(recorder, name), "BackendSelect", with_keyset=True)
