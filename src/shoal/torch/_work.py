"""One call on its way from a process group's method to the Work that torch gets back."""

import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.autograd import profiler

from shoal import _core
from shoal.errors import UsageError
from shoal.torch._completion import when_done
from shoal.torch._eager import methods_never_compiled
from shoal.torch._span import Span
from shoal.torch._staging import Staging

_NO_TIMEOUT = timedelta(0)


class RowOptions:
    """For an exchange of shoal.ep: a method of the core and its arguments, which end with `async_op`."""

    __slots__ = ("asyncOp", "call")
    timeout = None

    def __init__(self, call: tuple[Any, ...]) -> None:
        self.asyncOp, self.call = call[-1], call


class Call(Staging):
    __slots__ = ("_span", "group", "is_async", "timeout")

    def __init__(self, group: Any, operation: str, inputs: Sequence[Tensor], opts: Any = None) -> None:
        self.group: _core.Group = group._native
        self.results = []
        self.is_async: bool = opts is None or opts.asyncOp
        self.timeout: timedelta | None = opts.timeout if opts is not None and self.is_async else None
        self._span = None
        if profiler._is_profiler_enabled:
            backend = group._backend
            # Tools that read gloo's spans expect them all to be asynchronous.
            self._span = Span(f"{backend}:{operation}", inputs, self.is_async or backend == "gloo")

    def work(self, outputs: list[Tensor], *requests: _core.Request) -> dist.Work:
        """For a call that the core has been given."""
        if self.is_async:
            work = Work(self, outputs, requests)
            if c10d._allow_inflight_collective_as_graph_input():  # then a compiled graph may wait for it
                for output in outputs:
                    c10d._register_work(output, work)
            return work
        if self.results or self._span is not None:
            self.end(succeeded=True)
        return Finished(outputs)

    def end(self, *, succeeded: bool) -> None:
        if succeeded and self.results:
            self.copy_back()
        if self._span is not None:
            self._span.end()

    @property
    def has_last_step(self) -> bool:
        return bool(self.results) or self._span is not None


def _seconds(timeout: timedelta | None) -> float | None:
    """torch says "no limit of its own" with 0 or -1 ms."""
    return timeout.total_seconds() if timeout is not None and timeout > _NO_TIMEOUT else None


@methods_never_compiled
class Work(dist.Work):
    def __init__(self, call: Call, outputs: list[Tensor], requests: Sequence[_core.Request]) -> None:
        super().__init__()
        self._call = call
        self._outputs = outputs
        self._requests = requests
        self._lock = threading.Lock()
        self._ended = False
        self._error: Exception | None = None
        self._trigger: torch.futures.Future[None] | None = None
        self._future: torch.futures.Future[list[Tensor]] | None = None
        self._watched = False
        if not requests:
            self._end()
        elif call.has_last_step:
            self._watch()

    def _watch(self) -> None:
        # A group's collectives end in order, so the last stands for all.
        with self._lock:
            first, self._watched = not self._watched, True
        if first:
            when_done(self._call.group, self._requests[-1], self._end)

    def _on_end(self) -> None:
        """The recorder takes this over, to time also the calls that C++ waits for through a future."""

    def _end(self) -> None:
        self._on_end()
        with self._lock:
            if self._ended:
                return
            try:
                for request in self._requests:
                    request.wait()
            except Exception as error:
                self._error = error.with_traceback(None)
            try:
                self._call.end(succeeded=self._error is None)
            except Exception as error:
                self._error = error
            self._ended = True
            trigger, self._trigger = self._trigger, None
        if trigger is not None:
            trigger.set_result(None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._ended:
            last = self._requests[-1]
            try:
                last.wait(_seconds(timeout) or _seconds(self._call.timeout))
            except RuntimeError:
                if not last.done():
                    raise
            self._end()
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        if not self._ended and self._requests[-1].done():
            self._end()
        return self._ended

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return self._error if self.is_completed() else None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def _source_rank(self) -> int:
        self.wait()
        if not self._requests or (source := self._requests[-1].source) is None:
            raise UsageError("only the work of a recv has a source rank")
        return source

    source_rank = _source_rank

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        devices: list[Any] = list({tensor.device for tensor in self._outputs if tensor.is_cuda})
        with self._lock:
            if self._future is not None:
                return self._future
            trigger: torch.futures.Future[None] = torch.futures.Future(devices=devices)
            # Only a callback's exception fails a future in a way that C++, and so DDP, can see.
            future = self._future = trigger.then(lambda _: self.result())
            self._trigger = None if self._ended else trigger
            ended = self._ended
        if ended:
            trigger.set_result(None)
        else:
            self._watch()
        return future


@methods_never_compiled
class Finished(dist.Work):
    """The work of a call that is over. It is much quicker to make than a Work."""

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self._outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[Tensor]:
        return self._outputs

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(self._outputs)
        return future
