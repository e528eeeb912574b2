"""A call's entry in torch.profiler."""

import threading
from collections.abc import Sequence

import torch


class Span:
    def __init__(self, name: str, inputs: Sequence[torch.Tensor], is_async: bool) -> None:
        self._record = torch.autograd._record_function_with_args_enter(name, *inputs)
        self._trigger: torch.futures.Future[None] | None = None
        if is_async:
            # A future's callback runs with the profiler of this thread, whichever thread completes the future.
            self._trigger = torch.futures.Future()
            torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(self._record, self._trigger)

    def end(self) -> None:
        if self._trigger is None:
            torch.autograd._record_function_with_args_exit(self._record)
            return
        # The profiler treats a span as asynchronous, and lets it overlap others, only if another thread ends it.
        ender = threading.Thread(target=self._trigger.set_result, args=(None,))
        ender.start()
        ender.join()
