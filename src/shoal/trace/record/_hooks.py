"""Records the calls that go through torch's dispatcher, from Python or from C++, using their group's hooks.

The hooks do not get a call's reduction, tag or splits, and none fires when the backend raises. A kernel in front
of each of the dispatcher's collectives fills those gaps.
"""

import os
import sys
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from shoal._names import normalize_name
from shoal.ops import COLLECTIVES, ROOTED
from shoal.torch import RECORDER_HOOK, c10d_operators, never_compiled
from shoal.trace._format import ANY_SOURCE, BLOCKS, DONE
from shoal.trace.record._at_exit import run_last_at_exit
from shoal.trace.record._describe import REDUCTIONS, describe
from shoal.trace.record._recorder import C10D_GLOBALS, CallSpec, Recorder
from shoal.trace.record._threads import current, main_frame

# torch names a hook's operation in capitals, as in ALLREDUCE_COALESCED. The longest matching prefix applies.
_RECORDED = sorted([*COLLECTIVES, "send", "recv"], key=len, reverse=True)
_WITH_A_PEER = ROOTED | {"send", "recv"}
_TORCH = os.path.dirname(torch.__file__) + os.sep
_libraries: list[object] = []  # A kernel stays registered only while its library is alive.
_hooked: weakref.WeakSet[Any] = weakref.WeakSet()

# The arguments that hooks do not get: the reduction's number, the tag, the splits, and a barrier's device.
Extras = tuple[int | None, int, Sequence[Sequence[int]], Any]


def _extras_reader(operator: Any) -> Callable[[Sequence[Any]], Extras]:
    place = {argument.name: index for index, argument in enumerate(operator._schema.arguments)}
    if (reduction := place.get("reduce_op")) is not None:
        return lambda arguments: (arguments[reduction].op(), 0, (), None)
    if (tag := place.get("tag")) is not None:
        return lambda arguments: (None, arguments[tag], (), None)
    if (sent := place.get("input_split_sizes")) is not None:
        return lambda arguments: (None, 0, (arguments[sent], arguments[place["output_split_sizes"]]), None)
    if "device_ids" in place:
        return lambda arguments: (None, 0, (), arguments[0].device)
    return lambda _: (None, 0, (), None)


def _kernel(recorder: Recorder, operator: Any) -> Any:
    redispatch, read = operator._handle.redispatch_boxed, _extras_reader(operator)
    key = torch._C.DispatchKey.BackendSelect

    @never_compiled
    def kernel(keys: Any, *arguments: Any) -> Any:
        thread = current.state
        if thread.in_call or not recorder.is_on:
            return redispatch(keys.remove(key), *arguments)
        try:
            thread.dispatch = (
                read(arguments),
                main_frame() if thread.acts_for_main else sys._getframe().f_back,
            )
        except Exception as error:
            recorder.stop(error)
        try:
            return redispatch(keys.remove(key), *arguments)
        except BaseException as error:
            if event := thread.event:
                recorder.record_error(event, error, event.kind.spec.group.is_shoal)
            raise
        finally:
            thread.dispatch = thread.event = None
            thread.in_call = False

    return kernel


def _unhook_groups() -> None:
    """C++ frees the remaining groups after Python has shut down, and would crash on their Python hooks."""
    for group in list(_hooked):
        dist.ProcessGroup.unregister_pre_hook(group, RECORDER_HOOK)
        dist.ProcessGroup.unregister_post_hook(group, RECORDER_HOOK)


def trace_dispatcher(recorder: Recorder) -> None:
    run_last_at_exit(_unhook_groups)
    os.register_at_fork(after_in_child=_unhook_groups)
    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    for name, operator, _ in c10d_operators():
        library.impl(name, _kernel(recorder, operator), "BackendSelect", with_keyset=True)


def hook_group(recorder: Recorder, group: Any) -> None:
    group_name = group.group_name

    def make_spec(
        caller: FrameType | None, _: str, kind: Any, is_async: bool, tensors: Any, root: int, extras: Extras
    ) -> CallSpec | None:
        operation = next(
            (name for name in _RECORDED if normalize_name(kind.name).startswith(normalize_name(name))), None
        )
        if not operation or not (info := recorder.groups_by_name.get(group_name)):
            return None
        (inputs, outputs), (op, tag, splits, device) = tensors, extras
        if device := device or next((tensor.device for tensor in inputs or outputs), None):
            info = info.by_device.get(device.type, info)
        if operation == "recv":
            inputs, outputs, root = inputs or outputs, (), ANY_SOURCE if root < 0 else root
        reduction, peer = "" if op is None else REDUCTIONS[op], root if operation in _WITH_A_PEER else None
        is_from_c10d = caller is not None and caller.f_globals is C10D_GLOBALS
        is_from_python = caller is not None and not caller.f_code.co_filename.startswith(_TORCH)
        role = "" if is_from_c10d else "native"
        state = BLOCKS if not is_async and (is_from_c10d or info.is_shoal) else 0
        description = describe(operation, inputs, outputs, reduction, peer, tag, splits)
        return CallSpec(info, description, state, role, returns_to_python=is_from_c10d or is_from_python)

    @never_compiled
    def before(call: Any) -> None:
        thread = current.state
        if thread.dispatch is None or thread.in_call:
            return
        extras, caller = thread.dispatch
        try:
            tensors = call.input_tensors, call.output_tensors
            values = make_spec, group_name, call.name, call.async_op, tensors, call.root, extras
            thread.event = recorder.record(thread, values, caller)
        except Exception as error:
            recorder.stop(error)
        thread.in_call = True

    @never_compiled
    def after(call: Any) -> None:
        thread = current.state
        if (event := thread.event) is None:
            return
        thread.event, spec = None, event.kind.spec
        if (spec.state and spec.group.is_shoal) or (work := call.work) is None:
            recorder.update(event.serial, spec.state | DONE, True)
        elif spec.returns_to_python:
            # While this Python object lives, torch gives the caller the same object, which identifies the wait.
            thread.last_work = work
            recorder.remember(work, event)

    _hooked.add(group)
    dist.ProcessGroup.register_pre_hook(group, RECORDER_HOOK, before)
    dist.ProcessGroup.register_post_hook(group, RECORDER_HOOK, after)
