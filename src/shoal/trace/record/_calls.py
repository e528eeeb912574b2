"""Records the calls that go straight to Shoal's core, and what all calls have in common: their errors."""

import sys
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from shoal._core import Issued
from shoal.trace._format import BLOCKS, DONE, FAILED
from shoal.trace.record._describe import describe, describe_rows
from shoal.trace.record._recorder import Meaning, Recorder
from shoal.trace.record._threads import current, main_frame

# The globals of a frame that is one of torch.distributed's functions.
C10D = vars(distributed_c10d)
# What a backend raises for arguments that it will not take.
_REFUSALS = (ValueError, TypeError, NotImplementedError)


def record_error(recorder: Recorder, issued: Issued, error: BaseException, is_shoal: bool) -> None:
    """Shoal also waits inside a call. The other backends only check it and queue it."""
    if isinstance(error, _REFUSALS) or not (is_shoal or isinstance(error, dist.DistError)):
        recorder.withdraw(issued)
    else:
        recorder.end(issued, FAILED)


def core_observer(recorder: Recorder) -> Any:
    """For the fast paths, and for the exchanges of shoal.ep."""

    def meaning(_: object, name: str, is_async: bool, call: tuple[Any, ...]) -> Meaning | None:
        if not (info := recorder.by_name.get(name)):
            return None
        info = info.by_device.get("cpu", info)
        state = 0 if is_async else BLOCKS
        if call[0] == "rows":
            return Meaning(info, describe_rows(*call[1:]), state, "native")
        return Meaning(info, describe(*call), state)

    def observe(
        backend: Any, is_async: bool, call: tuple[Any, ...], method: Any, arguments: tuple[Any, ...]
    ) -> Any:
        thread, issued = current.state, None
        if recorder.is_on and not thread.inside:
            try:
                caller = main_frame() if thread.is_stand_in else sys._getframe(1)
                issued = recorder.record(thread, (meaning, backend._group_name, is_async, call), caller)
            except Exception as error:
                recorder.stop(error)
        try:
            work = method(*arguments)
        except BaseException as error:
            if issued:
                record_error(recorder, issued, error, True)
            raise
        if issued and not is_async:
            recorder.update(issued.serial, BLOCKS | DONE, True)
        elif issued:
            recorder.remember(work, issued)
        return work

    return observe
