"""The Work objects that torch gets back from the backend."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from shoal import _core
from shoal import device as gpu
from shoal.errors import ShoalError, UsageError, WaitTimeoutError
from shoal.torch._completion import poll_until_done, stop_polling, when_done
from shoal.torch._no_compile import methods_never_compiled, never_compiled

_NO_TIMEOUT = timedelta(0)
_POLL_SECONDS = 0.0002
_SUCCESS, _TIMEOUT, _COMM_ERROR = range(3)  # torch's WorkResult


def seconds_of(timeout: timedelta | None) -> float | None:
    """Returns None for 0 or -1 ms, by which torch means that the call has no timeout of its own."""
    return timeout.total_seconds() if timeout is not None and timeout > _NO_TIMEOUT else None


class Finalizer(Protocol):
    def end(self, *, succeeded: bool) -> None:
        """Copies staged results back, and ends the profiler's span."""


class _Probe(threading.local):
    """While `is_on`, get_future only stores its Work in `found`. See unwrap_work."""

    is_on = False
    found: dist.Work | None = None


_probe = _Probe()
_get_future = dist.Work.get_future


def _completed(value: Any, devices: Any = None) -> torch.futures.Future[Any]:
    future: torch.futures.Future[Any] = torch.futures.Future(devices=devices)
    future.set_result(value)
    return future


_SUCCEEDED = _completed(_SUCCESS)


def unwrap_work(wrapper: dist.Work) -> dist.Work | None:
    """Finds Shoal's Work inside torch's C++ wrapper, by noting whose get_future the wrapper calls."""
    _probe.is_on = True
    try:
        with suppress(RuntimeError):  # Another backend's Work may have no future.
            _get_future(wrapper)
        return _probe.found
    finally:
        _probe.is_on, _probe.found = False, None


@methods_never_compiled
class _ShoalWork(dist.Work):
    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        if not _probe.is_on:
            return self._future_of_outputs()
        _probe.found = self
        return _SUCCEEDED

    def _future_of_outputs(self) -> torch.futures.Future[list[Tensor]]:
        raise NotImplementedError

    def boxed(self) -> Any:
        """torch's own `boxed` would keep only this object's C++ base, which never completes."""
        return c10d._create_work_from_future(self.get_future()).boxed()

    def is_success(self) -> bool:
        return self.exception() is None

    def _source_rank(self) -> int:
        raise UsageError("only the work of a recv has a source rank")

    def source_rank(self) -> int:
        return self._source_rank()


@methods_never_compiled
class Work(_ShoalWork):
    """The fast paths make a Work in C++, where they set only `_outputs` and `_requests`."""

    _outputs: list[Tensor]
    _requests: Sequence[_core.Request]
    # These defaults spare each call the time to set them.
    _to_finalize: Finalizer | None = None
    _is_plain = True  # whether its one request is all that a wait must see to
    _ended = _watched = False
    _error: Exception | None = None
    _trigger: torch.futures.Future[None] | None = None  # Setting it completes `_future`.
    _future: torch.futures.Future[list[Tensor]] | None = None
    _result_future: torch.futures.Future[int] | None = None

    @staticmethod
    @never_compiled
    def of(outputs: list[Tensor], requests: Sequence[_core.Request], to_finalize: Finalizer | None) -> "Work":
        work = Work()
        work._outputs, work._requests = outputs, requests
        if to_finalize or len(requests) != 1:
            work._to_finalize, work._is_plain = to_finalize, False
        work._on_start()
        if not requests:
            work._end()
        elif to_finalize:
            work._watch()
        return work

    @property
    def _lock(self) -> threading.Lock:
        """Most Works never need one."""
        lock: threading.Lock = vars(self).setdefault("_own_lock", threading.Lock())
        return lock

    def _watch(self) -> None:
        # A group's collectives end in order, so it is enough to watch the last.
        with self._lock:
            first, self._watched = not self._watched, True
        if first:
            when_done(self._requests[-1], self._end)

    # The recorder replaces these two methods, so that it can also time the calls that C++ waits for.
    def _on_start(self) -> None:
        pass

    def _on_end(self) -> None:
        pass

    def _end(self) -> None:
        self._on_end()
        with self._lock:
            if self._ended:
                return
            try:
                for request in self._requests:
                    request._check() if request.done() else request.wait()
            except Exception as error:
                self._error = error.with_traceback(None)
            try:
                if self._to_finalize:
                    self._to_finalize.end(succeeded=self._error is None)
            except Exception as error:
                self._error = error
            self._ended = True
            trigger, self._trigger, result_future = self._trigger, None, self._result_future
        if result_future is not None:
            stop_polling(self._watch)
            result_future.set_result(self._result_code())
        if trigger is not None:
            trigger.set_result(None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._is_plain and (timeout is None or timeout == _NO_TIMEOUT):
            self._requests[0].wait()
            return True
        # Wait even after an error, because a failed send or receive fails its group only once it is waited for.
        if self._requests and (not self._ended or self._error is not None):
            last = self._requests[-1]
            try:
                last.wait(seconds_of(timeout))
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

    def exception(self) -> Exception | None:
        return self._error if self.is_completed() else None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def _source_rank(self) -> int:
        self.wait()
        source = self._requests[-1].source if self._requests else None
        return super()._source_rank() if source is None else source

    def _prepare_for_future(self) -> None:
        self._is_plain = False  # A wait must complete the future too.
        if not self._ended and not self._to_finalize and self._requests[-1].done():
            self._end()  # Then no thread has to wake for the future.

    def _future_of_outputs(self) -> torch.futures.Future[list[Tensor]]:
        self._prepare_for_future()
        devices: list[Any] = [tensor.device for tensor in self._outputs if tensor.is_cuda]
        with self._lock:
            if self._future is None and self._ended and self._error is None and not devices:
                self._future = _completed(self._outputs)
            if self._future is not None:
                return self._future
            trigger: torch.futures.Future[None] = torch.futures.Future(devices=list(set(devices)))
            # Only a callback's exception fails a future in a way that C++, and so DDP, can see.
            future = self._future = trigger.then(lambda _: self.result())
            ended = self._ended
            self._trigger = None if ended else trigger
        if ended:
            trigger.set_result(None)
        else:
            # Shoal cannot tell when someone waits for the future, so the timeout starts now.
            self._requests[-1]._add_waiter()
            self._watch()
        return future

    def _result_code(self) -> int:
        if self._error is None:
            return _SUCCESS
        return _TIMEOUT if isinstance(self._error, WaitTimeoutError) else _COMM_ERROR

    def get_future_result(self) -> torch.futures.Future[int]:
        """The flight recorder asks for this on every call, so it must not wake a thread."""
        self._prepare_for_future()
        with self._lock:
            if self._result_future is None:
                if self._ended:
                    return _SUCCEEDED if self._error is None else _completed(self._result_code())
                self._result_future = torch.futures.Future()
                poll_until_done(self._requests[-1], self._watch)
            return self._result_future


@methods_never_compiled
class Finished(_ShoalWork):
    """The result of a call that has already ended. It is much quicker to make than a Work."""

    def __init__(self, outputs: list[Tensor]) -> None:
        dist.Work.__init__(self)
        self._outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> None:
        return None

    def result(self) -> list[Tensor]:
        return self._outputs

    def _future_of_outputs(self) -> torch.futures.Future[list[Tensor]]:
        return _completed(self._outputs)

    def get_future_result(self) -> torch.futures.Future[int]:
        return _SUCCEEDED


@methods_never_compiled
class StreamWork(_ShoalWork):
    """A call that runs on a GPU's stream. As with NCCL, a wait blocks the current stream, and not the host."""

    def __init__(
        self,
        direct: _core.DirectGroup,
        device: torch.device,
        outputs: list[Tensor],
        stream: int,
        copy_back: Callable[[], None] | None,
    ) -> None:
        dist.Work.__init__(self)
        self._direct, self._device, self._outputs, self._stream = direct, device, outputs, stream
        self._event, self._copy_back = direct.event_after(stream), copy_back

    def wait(self, timeout: timedelta | None = None) -> bool:
        """With a timeout, the host waits too."""
        if seconds := seconds_of(timeout):
            deadline = time.monotonic() + seconds
            while not self._event.is_done():
                if time.monotonic() > deadline:
                    raise WaitTimeoutError(f"a call on {self._device} has not ended after {seconds:g} s")
                time.sleep(_POLL_SECONDS)
        self._direct.check()
        self._direct.join(gpu.current_stream(self._device), self._event)
        copy_back, self._copy_back = self._copy_back, None
        if copy_back:
            copy_back()
            # A later wait on another stream must wait for the copy too.
            self._event = self._direct.event_after(gpu.current_stream(self._device))
        return True

    def is_completed(self) -> bool:
        if (is_done := self._event.is_done()) and self._copy_back:
            with suppress(ShoalError):
                self.wait()
        return is_done

    def exception(self) -> Exception | None:
        try:
            self._direct.check()
        except ShoalError as error:
            return error
        return None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def _future_of_outputs(self) -> torch.futures.Future[list[Tensor]]:
        """The future is complete at once. It records the call's stream, and only its waiters wait for that."""
        with gpu.using_stream(gpu.torch_stream(self._device, self._stream)):
            return _completed(self.result(), [self._device] if gpu.has_streams(self._device) else None)

    def get_future_result(self) -> torch.futures.Future[int]:
        """The flight recorder asks for this. It learns only that the call was queued."""
        return _SUCCEEDED
