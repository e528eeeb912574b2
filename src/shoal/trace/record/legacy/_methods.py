"""Records the calls that Python issues, by wrapping the process group's methods.

Unlike a kernel, a wrapper sees the Work object that the program will wait for. A wrapper also sees the calls
that C++ makes on a Shoal group.
"""

import functools
import sys
from types import FrameType
from typing import Any

import torch.distributed as dist

from shoal.torch import ShoalProcessGroup, first_tensor, has_values, never_compiled
from shoal.trace._format import BLOCKS, DONE, FAILED
from shoal.trace.record._recorder import C10D_GLOBALS, CallSpec, Recorder
from shoal.trace.record._threads import current, main_frame
from shoal.trace.record.legacy._arguments import METHODS, Describe
from shoal.trace.record.legacy._dispatcher import (
    backend_method,
    direct_device,
    dispatcher_is_needed,
    trace_dispatcher,
)


def _traced_method(recorder: Recorder, original: Any, describe: Describe, is_shoal: bool) -> Any:
    direct = None if is_shoal else backend_method(original.__name__)
    record, update, wait = recorder.record, recorder.update, dist.Work.wait

    def make_spec(
        caller: FrameType | None, name: str, kind: type, arguments: tuple[Any, ...], pairs: Any
    ) -> CallSpec | None:
        named, tensor = dict(pairs), first_tensor(arguments)
        if not (info := recorder.groups_by_name.get(name)) or not has_values(tensor):
            return None
        options: Any = arguments[-1] if arguments else named.get("opts")
        if info.by_device and (device := getattr(options if tensor is None else tensor, "device", None)):
            info = info.by_device.get(device.type, info)
        state = 0 if getattr(options, "asyncOp", True) else BLOCKS
        role = "" if caller and caller.f_globals is C10D_GLOBALS else "native"
        device = direct_device(kind, arguments, named) if direct else None
        return CallSpec(info, describe(*arguments, **named), state, role, device=device)

    @never_compiled
    @functools.wraps(original)
    def method(group: Any, *arguments: Any, **named: Any) -> Any:
        thread, event = current.state, None
        if not thread.in_call and recorder.is_on:
            try:
                name = group._name if is_shoal else group.group_name
                values = make_spec, name, type(group), arguments, [*named.items()]
                event = record(thread, values, main_frame() if thread.acts_for_main else sys._getframe(1))
            except (TypeError, AttributeError, IndexError):
                pass  # The backend will reject the bad arguments.
            except Exception as error:
                recorder.stop(error)
        if event is None:
            return original(group, *arguments, **named)
        spec, work, thread.in_call = event.kind.spec, None, True
        has_completed = is_shoal and spec.state and group._inner is None
        try:
            if spec.device is None or dispatcher_is_needed():
                work = original(group, *arguments, **named)
            else:
                work = direct(group._get_backend(spec.device), *arguments, **named)  # type: ignore[misc]
            # torch would wait at once anyway, and it accepts None as the Work of a call that has completed.
            if spec.state and not spec.role and type(work) is dist.Work:
                wait(work)
                work = None
        except BaseException as error:
            recorder.record_error(event, error, is_shoal) if work is None else recorder.end(event, FAILED)
            raise
        finally:
            thread.in_call = False
        if work is None or has_completed:
            update(event.serial, spec.state | DONE, True)
        else:
            recorder.remember(work, event)
        return work

    return method


def trace_groups(recorder: Recorder) -> None:
    for kind in (dist.ProcessGroup, ShoalProcessGroup):
        for name, describe in METHODS.items():
            if name in vars(kind):
                method = _traced_method(recorder, getattr(kind, name), describe, kind is ShoalProcessGroup)
                setattr(kind, name, method)
    trace_dispatcher(recorder)
