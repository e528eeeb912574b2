"""Records the calls that bypass torch's dispatcher: Shoal's fast paths, and the exchanges of shoal.ep."""

import sys
from typing import Any

from shoal.torch import never_compiled
from shoal.trace._format import BLOCKS, DONE
from shoal.trace.record._describe import describe, describe_rows
from shoal.trace.record._recorder import CallSpec, Recorder
from shoal.trace.record._threads import current, main_frame


def fast_path_recorder(recorder: Recorder) -> Any:
    """Returns a function that runs `method(*arguments)` and records it. `call` has the arguments of `describe`."""

    def make_spec(_: object, name: str, is_async: bool, call: tuple[Any, ...]) -> CallSpec | None:
        if not (info := recorder.groups_by_name.get(name)):
            return None
        info = info.by_device.get("cpu", info)
        state = 0 if is_async else BLOCKS
        if call[0] == "rows":  # an exchange of shoal.ep
            return CallSpec(info, describe_rows(*call[1:]), state, "native")
        return CallSpec(info, describe(*call), state)

    @never_compiled
    def observe(backend: Any, is_async: bool, call: Any, method: Any, arguments: tuple[Any, ...]) -> Any:
        thread, event = current.state, None
        if recorder.is_on and not thread.in_call:
            try:
                caller = main_frame() if thread.acts_for_main else sys._getframe(1)
                event = recorder.record(thread, (make_spec, backend._group_name, is_async, call), caller)
            except Exception as error:
                recorder.stop(error)
        try:
            work = method(*arguments)
        except BaseException as error:
            if event:
                recorder.record_error(event, error, is_shoal=True)
            raise
        if event and not is_async:
            recorder.update(event.serial, BLOCKS | DONE, True)
        elif event:
            recorder.remember(work, event)
        return work

    return observe
