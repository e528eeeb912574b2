"""Catches the collectives and messages that Python issues, and the waits for them.

They are caught at the process group's methods, where the Work that they return can be told again later. C++ also
calls a Shoal group through those.
"""

import functools
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from shoal.trace._format import ANY_SOURCE, AWAITED, BLOCKS, DONE, FAILED
from shoal.trace.record._describe import METHODS, Describe, first_tensor, has_values
from shoal.trace.record._dispatcher import past_the_dispatcher
from shoal.trace.record._recorder import Description, Issued, Recorder
from shoal.trace.record._threads import current

_C10D = vars(distributed_c10d)
# What a backend raises for arguments that it will not take.
_REFUSALS = (ValueError, TypeError, NotImplementedError)


def _traced_method(recorder: Recorder, original: Any, describe: Describe, is_shoal: bool) -> Any:
    call = original if is_shoal else past_the_dispatcher(original)

    @functools.wraps(original)
    def method(group: Any, *arguments: Any, **named: Any) -> Any:
        thread, issued = current.state, None
        if thread.inside or not recorder.is_on:
            return original(group, *arguments, **named)
        try:
            tensor = first_tensor(arguments)
            if (info := recorder.groups.get(group._name if is_shoal else group.group_name)) and has_values(
                tensor
            ):
                options: Any = arguments[-1] if arguments else named.get("opts")
                if info.by_device:
                    info = info.by_device.get((options if tensor is None else tensor).device.type, info)
                caller = sys._getframe(1)
                role = "" if caller.f_globals is _C10D else "native"
                state = 0 if type(options) is int or getattr(options, "asyncOp", True) else BLOCKS
                issued = recorder.issue(thread, info, describe(*arguments, **named), state, caller, role)
        except (TypeError, AttributeError, IndexError):
            pass  # Bad arguments are the backend's to refuse.
        except Exception as error:
            recorder.stop(error)
        if issued is None:
            return original(group, *arguments, **named)
        thread.inside = True
        try:
            work = original(group, *arguments, **named) if named else call(group, *arguments)
        except BaseException as error:
            # A Shoal group also waits in here. The others only check and queue.
            if isinstance(error, _REFUSALS) or (not is_shoal and not isinstance(error, dist.DistError)):
                recorder.withdraw(issued)
            else:
                recorder.end(issued, FAILED)
            raise
        finally:
            thread.inside = False
        if work is None or (is_shoal and issued.state & BLOCKS and group._carried is None):
            recorder.end(issued, DONE)
        else:
            recorder.remember(work, issued)
        return work

    return method


def shortcut_observer(recorder: Recorder) -> Any:
    """For the all_reduce that goes straight to Shoal's core."""

    def all_reduce(group: Any, tensor: torch.Tensor, raw: Any, reduction: str) -> None:
        thread, issued = current.state, None
        if recorder.is_on and not thread.inside and (info := recorder.groups.get(group._name)):
            try:
                description = Description("all_reduce", tensor.dtype, (tensor.shape,), (), reduction)
                issued = recorder.issue(
                    thread, info.by_device.get("cpu", info), description, BLOCKS, sys._getframe(3)
                )
            except Exception as error:
                recorder.stop(error)
        try:
            group._native.all_reduce(raw, reduction)
        except BaseException as error:
            if issued:
                recorder.withdraw(issued) if isinstance(error, _REFUSALS) else recorder.end(issued, FAILED)
            raise
        if issued:
            recorder.end(issued, DONE)

    return all_reduce


def _source_of(work: Any, issued: Issued) -> int | None:
    return (
        int(work._source_rank())
        if issued.description.peer == ANY_SOURCE and isinstance(work, dist.Work)
        else None
    )


def _traced_wait(recorder: Recorder, original: Any) -> Any:
    @functools.wraps(original)
    def wait(work: Any, *arguments: Any, **named: Any) -> Any:
        issued, thread = recorder.works.get(id(work)), current.state
        if issued is None or issued.state & DONE or thread.inside or not recorder.is_on:
            return original(work, *arguments, **named)
        try:
            caller, timeout = sys._getframe(1), arguments[0] if arguments else named.get("timeout")
            has_timeout = timeout is not None and isinstance(timeout, timedelta) and timeout > timedelta(0)
            waiting = recorder.begin_wait(thread, issued, caller, caller.f_globals is _C10D, has_timeout)
        except Exception as error:
            recorder.stop(error)
            return original(work, *arguments, **named)
        thread.inside = True
        try:
            result = original(work, *arguments, **named)
            source = _source_of(work, issued)
        except BaseException:
            recorder.end(waiting, FAILED)
            raise
        finally:
            thread.inside = False
        recorder.end(issued, DONE, source)
        if waiting is not issued:
            recorder.end(waiting, DONE)
        return result

    return wait


def _traced_look(recorder: Recorder, original: Any) -> Any:
    """Whoever polls a Work, or asks for its future, means to wait for it."""

    @functools.wraps(original)
    def look(work: Any, *arguments: Any, **named: Any) -> Any:
        result = original(work, *arguments, **named)
        if recorder.is_on and (issued := recorder.works.get(id(work))) and not issued.state & DONE:
            if isinstance(result, torch._C.Future):
                recorder.remember(result, issued)
            if result is not True and not issued.state & AWAITED:
                recorder.mark(issued, AWAITED)
        return result

    return look


def trace_classes(recorder: Recorder, group_type: type, work_type: Any) -> None:
    for name, describe in METHODS.items():
        if name in vars(group_type):
            is_shoal = group_type is not dist.ProcessGroup
            setattr(group_type, name, _traced_method(recorder, getattr(group_type, name), describe, is_shoal))
    work_type.wait = _traced_wait(recorder, work_type.wait)
    for name in ("is_completed", "get_future"):
        setattr(work_type, name, _traced_look(recorder, getattr(work_type, name)))


def trace_futures(recorder: Recorder) -> None:
    future: Any = torch._C.Future
    future.wait, future.then = _traced_wait(recorder, future.wait), _traced_look(recorder, future.then)
