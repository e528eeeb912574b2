"""Catches the calls that Python issues at the process group's methods, where the Work that they return can be told
again later. C++ also calls a Shoal group through those."""

import functools
import sys
from types import FrameType
from typing import Any

import torch.distributed as dist

from shoal.torch import ShoalProcessGroup, first_tensor, has_values, never_compiled
from shoal.trace._format import BLOCKS, DONE, FAILED
from shoal.trace.record._calls import C10D, record_error
from shoal.trace.record._recorder import Meaning, Recorder
from shoal.trace.record._threads import current, main_frame
from shoal.trace.record.legacy._arguments import METHODS, Describe
from shoal.trace.record.legacy._dispatcher import backend_method, direct_device, is_watched, trace_dispatcher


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
            "" if caller and caller.f_globals is C10D else "native",
            device=direct_device(kind, arguments, named) if direct else None,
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
            record_error(recorder, issued, error, is_shoal) if work is None else recorder.end(issued, FAILED)
            raise
        finally:
            thread.inside = False
        if work is None or is_over:
            update(issued.serial, meant.state | DONE, True)
        else:
            recorder.remember(work, issued)
        return work

    return method


def trace_groups(recorder: Recorder) -> None:
    for kind in (dist.ProcessGroup, ShoalProcessGroup):
        for name, describe in METHODS.items():
            if name in vars(kind):
                setattr(
                    kind,
                    name,
                    _traced_method(recorder, getattr(kind, name), describe, kind is ShoalProcessGroup),
                )
    trace_dispatcher(recorder)
