"""Records the calls that go through torch's dispatcher, from Python or from C++, with the hooks of their group.

The hooks are not told a call's reduction, tag or splits, and none fires when the backend raises. A kernel in front
of each of the dispatcher's collectives supplies those.
"""

import os
import sys
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from shoal._names import folded
from shoal.ops import COLLECTIVES, ROOTED
from shoal.torch import RECORDER_HOOK, c10d_operators, never_compiled
from shoal.trace._format import ANY_SOURCE, BLOCKS, DONE
from shoal.trace.record._calls import C10D, record_error
from shoal.trace.record._describe import REDUCTIONS, describe
from shoal.trace.record._last_words import at_the_very_end
from shoal.trace.record._recorder import Meaning, Recorder
from shoal.trace.record._threads import current, main_frame

# torch names a hook's operation in capitals, as in ALLREDUCE_COALESCED. The longest name that begins it applies.
_RECORDED = sorted([*COLLECTIVES, "send", "recv"], key=len, reverse=True)
_WITH_A_PEER = ROOTED | {"send", "recv"}
_TORCH = os.path.dirname(torch.__file__) + os.sep
_libraries: list[object] = []  # Kernels last as long as their library.
_hooked: weakref.WeakSet[Any] = weakref.WeakSet()

# The reduction's number, the tag, the splits, and a barrier's device.
Omitted = tuple[int | None, int, Sequence[Sequence[int]], Any]


def _reader(operator: Any) -> Callable[[Sequence[Any]], Omitted]:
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
    redispatch, read, key = (
        operator._handle.redispatch_boxed,
        _reader(operator),
        torch._C.DispatchKey.BackendSelect,
    )

    @never_compiled
    def kernel(keys: Any, *arguments: Any) -> Any:
        thread = current.state
        if thread.inside or not recorder.is_on:
            return redispatch(keys.remove(key), *arguments)
        try:
            thread.call = read(arguments), main_frame() if thread.is_stand_in else sys._getframe().f_back
        except Exception as error:
            recorder.stop(error)
        try:
            return redispatch(keys.remove(key), *arguments)
        except BaseException as error:
            if issued := thread.issued:
                record_error(recorder, issued, error, issued.kind.meaning.group.is_shoal)
            raise
        finally:
            thread.call = thread.issued = None
            thread.inside = False

    return kernel


def _unhook_groups() -> None:
    """C++ frees a group that was not destroyed after Python has ended, and would crash on freeing its hooks."""
    for group in list(_hooked):
        dist.ProcessGroup.unregister_pre_hook(group, RECORDER_HOOK)
        dist.ProcessGroup.unregister_post_hook(group, RECORDER_HOOK)


def trace_dispatcher(recorder: Recorder) -> None:
    at_the_very_end(_unhook_groups)
    os.register_at_fork(after_in_child=_unhook_groups)
    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    for name, operator, _ in c10d_operators():
        library.impl(name, _kernel(recorder, operator), "BackendSelect", with_keyset=True)


def hook_group(recorder: Recorder, group: Any) -> None:
    group_name = group.group_name

    def meaning(
        caller: FrameType | None, _: str, kind: Any, is_async: bool, tensors: Any, root: int, omitted: Omitted
    ) -> Meaning | None:
        operation = next((name for name in _RECORDED if folded(kind.name).startswith(folded(name))), None)
        if not operation or not (info := recorder.by_name.get(group_name)):
            return None
        (inputs, outputs), (op, tag, splits, device) = tensors, omitted
        if device := device or next((tensor.device for tensor in inputs or outputs), None):
            info = info.by_device.get(device.type, info)
        if operation == "recv":
            inputs, outputs, root = inputs or outputs, (), ANY_SOURCE if root < 0 else root
        reduction, peer = "" if op is None else REDUCTIONS[op], root if operation in _WITH_A_PEER else None
        is_from_c10d = caller is not None and caller.f_globals is C10D
        return Meaning(
            info,
            describe(operation, inputs, outputs, reduction, peer, tag, splits),
            BLOCKS if not is_async and (is_from_c10d or info.is_shoal) else 0,
            "" if is_from_c10d else "native",
            returns_to_python=is_from_c10d
            or not (caller is None or caller.f_code.co_filename.startswith(_TORCH)),
        )

    @never_compiled
    def before(call: Any) -> None:
        thread = current.state
        if thread.call is None or thread.inside:
            return
        omitted, caller = thread.call
        try:
            tensors = call.input_tensors, call.output_tensors
            values = meaning, group_name, call.name, call.async_op, tensors, call.root, omitted
            thread.issued = recorder.record(thread, values, caller)
        except Exception as error:
            recorder.stop(error)
        thread.inside = True

    @never_compiled
    def after(call: Any) -> None:
        thread = current.state
        if (issued := thread.issued) is None:
            return
        thread.issued, meant = None, issued.kind.meaning
        if (meant.state and meant.group.is_shoal) or (work := call.work) is None:
            recorder.update(issued.serial, meant.state | DONE, True)
        elif meant.returns_to_python:
            # While this object lives, the caller gets the same one, and so its wait can be told.
            thread.held = work
            recorder.remember(work, issued)

    _hooked.add(group)
    dist.ProcessGroup.register_pre_hook(group, RECORDER_HOOK, before)
    dist.ProcessGroup.register_post_hook(group, RECORDER_HOOK, after)
