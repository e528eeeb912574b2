"""Catches the waits for works and futures, for which torch has no hook."""

import functools
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shoal.torch import Work, never_compiled
from shoal.trace._format import ANY_SOURCE, AWAITED, BLOCKS, DONE, FAILED
from shoal.trace.record._calls import C10D
from shoal.trace.record._recorder import Recorder
from shoal.trace.record._threads import current, main_frame


def _traced_wait(recorder: Recorder, original: Any) -> Any:
    works = recorder.works

    @never_compiled
    @functools.wraps(original)
    def wait(work: Any, *arguments: Any, **named: Any) -> Any:
        if id(work) not in works or (thread := current.state).inside:
            return original(work, *arguments, **named)
        issued, waiting, thread.held = works[id(work)].issued, None, None
        try:
            caller, timeout = sys._getframe(1), arguments[0] if arguments else named.get("timeout")
            if issued.state & DONE or not recorder.is_on:
                pass
            elif timeout is None and thread.last == issued.serial and caller.f_globals is C10D:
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
        if (thread := current.state).held is work:
            thread.held = None
        if recorder.is_on and (watcher := recorder.works.get(id(work))) and not watcher.issued.state & DONE:
            if isinstance(result, torch._C.Future):
                recorder.remember(result, watcher.issued)
            if result is not True:
                recorder.mark(watcher.issued, AWAITED)
        return result

    return look


def _follow_own_works(recorder: Recorder) -> None:
    """Shoal's works also tell of the waits in C++, and of their end."""

    def on_start(work: Any) -> None:
        if issued := current.state.issued:
            recorder.remember(work, issued)

    # It is no wrapper, since a callback with the recorder in its stack would count as being in a call.
    def on_end(work: Any) -> None:
        if recorder.is_on and (watcher := recorder.works.get(id(work))):
            recorder.stamp_end(watcher.issued.serial)

    own: Any = Work
    own._on_start, own._on_end = on_start, on_end


def trace_waits(recorder: Recorder) -> None:
    _follow_own_works(recorder)
    looks: dict[Any, tuple[str, ...]] = {
        dist.Work: ("is_completed", "get_future"),
        Work: ("is_completed", "_future_of_outputs"),
        torch._C.Future: ("then",),
    }
    for kind, names in looks.items():
        kind.wait = _traced_wait(recorder, kind.wait)
        for name in names:
            setattr(kind, name, _traced_look(recorder, getattr(kind, name)))
