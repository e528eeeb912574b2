"""Catches the collectives and messages that Python issues, and the waits for them.

They are caught at the process group's methods, where the Work that they return can be told again later. C++ also
calls a Shoal group through those.
"""

import functools
import sys
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from shoal.torch._eager import never_compiled
from shoal.trace._format import ANY_SOURCE, AWAITED, BLOCKS, DONE, FAILED
from shoal.trace.record._describe import METHODS, Describe, first_tensor, has_values
from shoal.trace.record._dispatcher import backend_method, direct_device, is_watched
from shoal.trace.record._recorder import Meaning, Recorder
from shoal.trace.record._threads import current, main_frame

_C10D = vars(distributed_c10d)
# What a backend raises for arguments that it will not take.
_REFUSALS = (ValueError, TypeError, NotImplementedError)


def _traced_method(recorder: Recorder, original: Any, describe: Describe, is_shoal: bool) -> Any:
    direct, record, update = (
        None if is_shoal else backend_method(original.__name__),
        recorder.record,
        recorder.update,
    )
    wait = dist.Work.wait

    def meaning(
        caller: FrameType | None, name: str, kind: type, arguments: tuple[Any, ...], pairs: Any
    ) -> Meaning | None:
        named, tensor = dict(pairs), first_tensor(arguments)
        if not (info := recorder.by_name.get(name)) or not has_values(tensor):
            return None
        options: Any = arguments[-1] if arguments else named.get("opts")
        if info.by_device and (device := getattr(options if tensor is None else tensor, "device", None)):
            info = info.by_device.get(device.type, info)
        return Meaning(
            info,
            describe(*arguments, **named),
            0 if getattr(options, "asyncOp", True) else BLOCKS,
            "" if caller and caller.f_globals is _C10D else "native",
            direct_device(kind, arguments, named) if direct else None,
        )

    @never_compiled
    @functools.wraps(original)
    def method(group: Any, *arguments: Any, **named: Any) -> Any:
        thread, issued = current.state, None
        if not thread.inside and recorder.is_on:
            try:
                values = (
                    meaning,
                    group._name if is_shoal else group.group_name,
                    type(group),
                    arguments,
                    [*named.items()],
                )
                issued = record(thread, values, main_frame() if thread.is_stand_in else sys._getframe(1))
            except (TypeError, AttributeError, IndexError):
                pass  # Bad arguments are the backend's to refuse.
            except Exception as error:
                recorder.stop(error)
        if issued is None:
            return original(group, *arguments, **named)
        meant, work, thread.inside = issued.kind.meaning, None, True
        is_over = is_shoal and meant.state and group._carried is None
        try:
            if meant.device is None or is_watched():
                work = original(group, *arguments, **named)
            else:
                work = direct(group._get_backend(meant.device), *arguments, **named)  # type: ignore[misc]
            # torch would wait at once, and takes None for a call that is over.
            if meant.state and not meant.role and type(work) is dist.Work:
                wait(work)
                work = None
        except BaseException as error:
            # A Shoal group also waits in its methods. The others only check and queue.
            if work is None and (
                isinstance(error, _REFUSALS) or not (is_shoal or isinstance(error, dist.DistError))
            ):
                recorder.withdraw(issued)
            else:
                recorder.end(issued, FAILED)
            raise
        finally:
            thread.inside = False
        if work is None or is_over:
            update(issued.serial, meant.state | DONE, True)
        else:
            recorder.remember(work, issued)
        return work

    return method


def shortcut_observer(recorder: Recorder) -> Any:
    """For the calls that go straight to Shoal's core."""

    def meaning(_: object, name: str, call: tuple[Any, ...]) -> Meaning | None:
        if not (info := recorder.by_name.get(name)):
            return None
        return Meaning(info.by_device.get("cpu", info), METHODS[call[0]](*call[1:]), BLOCKS)

    def observe(group: Any, call: tuple[Any, ...], method: Any, *arguments: Any) -> None:
        thread, issued = current.state, None
        if recorder.is_on and not thread.inside:
            try:
                caller = main_frame() if thread.is_stand_in else sys._getframe(1)
                issued = recorder.record(thread, (meaning, group._name, call), caller)
            except Exception as error:
                recorder.stop(error)
        try:
            method(*arguments)
        except BaseException as error:
            if issued:
                recorder.withdraw(issued) if isinstance(error, _REFUSALS) else recorder.end(issued, FAILED)
            raise
        if issued:
            recorder.update(issued.serial, BLOCKS | DONE, True)

    return observe


def _traced_wait(recorder: Recorder, original: Any) -> Any:
    works = recorder.works

    @never_compiled
    @functools.wraps(original)
    def wait(work: Any, *arguments: Any, **named: Any) -> Any:
        if id(work) not in works or (thread := current.state).inside:
            return original(work, *arguments, **named)
        issued, waiting = works[id(work)].issued, None
        try:
            caller, timeout = sys._getframe(1), arguments[0] if arguments else named.get("timeout")
            if issued.state & DONE or not recorder.is_on:
                pass
            elif timeout is None and thread.last == issued.serial and caller.f_globals is _C10D:
                recorder.mark(waiting := issued, BLOCKS)  # as in dist.send
            else:
                has_timeout = (
                    timeout is not None and isinstance(timeout, timedelta) and timeout > timedelta(0)
                )
                waiting = recorder.record_wait(
                    thread, issued, main_frame() if thread.is_stand_in else caller, has_timeout
                )
        except Exception as error:
            recorder.stop(error)
        if waiting is None:
            return original(work, *arguments, **named)
        thread.inside = True
        try:
            result = original(work, *arguments, **named)
            if issued.kind.meaning.description.peer == ANY_SOURCE and isinstance(work, dist.Work):
                recorder.set_source(issued, work._source_rank())
        except BaseException:
            recorder.end(waiting, FAILED)
            raise
        finally:
            thread.inside = False
        recorder.end(issued, DONE)
        if waiting is not issued:
            recorder.update(waiting.serial, waiting.state | DONE, True)
        return result

    return wait


def _traced_look(recorder: Recorder, original: Any) -> Any:
    """Whoever polls a Work, or asks for its future, means to wait for it."""

    @never_compiled
    @functools.wraps(original)
    def look(work: Any, *arguments: Any, **named: Any) -> Any:
        result = original(work, *arguments, **named)
        if recorder.is_on and (watcher := recorder.works.get(id(work))) and not watcher.issued.state & DONE:
            if isinstance(result, torch._C.Future):
                recorder.remember(result, watcher.issued)
            if result is not True:
                recorder.mark(watcher.issued, AWAITED)
        return result

    return look


def _end_observer(recorder: Recorder) -> Any:
    """It is no wrapper, since a callback with the recorder in its stack would count as being in a call."""

    def on_end(work: Any) -> None:
        if recorder.is_on and (watcher := recorder.works.get(id(work))):
            recorder.stamp_end(watcher.issued.serial)

    return on_end


def trace_classes(recorder: Recorder, group_type: type, work_type: Any) -> None:
    for name, describe in METHODS.items():
        if name in vars(group_type):
            is_shoal = group_type is not dist.ProcessGroup
            setattr(group_type, name, _traced_method(recorder, getattr(group_type, name), describe, is_shoal))
    work_type.wait = _traced_wait(recorder, work_type.wait)
    if hasattr(work_type, "_on_end"):
        work_type._on_end = _end_observer(recorder)
    for name in ("is_completed", "get_future"):
        setattr(work_type, name, _traced_look(recorder, getattr(work_type, name)))


def trace_futures(recorder: Recorder) -> None:
    future: Any = torch._C.Future
    future.wait, future.then = _traced_wait(recorder, future.wait), _traced_look(recorder, future.then)
