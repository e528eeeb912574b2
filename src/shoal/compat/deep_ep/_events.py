"""DeepEP's events, and the stream of its asynchronous calls. Work on host tensors ends before a call returns."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import is_dataclass
from typing import Any

import torch

from shoal import device as gpu


def _device_module() -> Any:
    """Returns a module such as torch.cuda, or None until this process has used an accelerator."""
    accelerator = torch.accelerator.current_accelerator()
    module = accelerator and torch.get_device_module(accelerator)
    return module if module and getattr(module, "is_initialized", bool)() else None


def current_stream() -> Any:
    return (_device_module() or torch.cpu).current_stream()


class EventHandle:
    """Marks what the current stream has queued so far."""

    def __init__(self) -> None:
        self._event = (module := _device_module()) and module.current_stream().record_event()

    def current_stream_wait(self) -> None:
        if self._event:
            current_stream().wait_event(self._event)


class EventOverlap:
    def __init__(self, event: EventHandle | None = None, extra_tensors: object = None) -> None:
        self.event, self.extra_tensors = event, extra_tensors
        self._after_wait: Callable[[], object] = nullcontext

    def current_stream_wait(self, release_handle: bool = False) -> None:
        if self.event is not None:
            self.event.current_stream_wait()
        hook, self._after_wait = self._after_wait, nullcontext
        hook()
        if release_handle:
            self.event = None

    def register_hook_after_wait(self, hook_after_wait: Callable[[], object]) -> None:
        self._after_wait = hook_after_wait

    def __call__(self, release_handle: bool = False) -> "EventOverlap":
        return self

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *_: object) -> None:
        self.current_stream_wait()


Event = EventOverlap | EventHandle | None


def wait_for(*events: Event) -> None:
    for event in events:
        if event is not None:
            event.current_stream_wait()


class CommStream:
    """A buffer's stream for asynchronous calls. It has a high priority, as other ranks wait for its kernels."""

    def __init__(self) -> None:
        self._stream: Any = None
        self.is_behind = False  # whether a call has run on the caller's stream since the last one on this

    def get(self) -> Any:
        if self._stream is None and (module := _device_module()):
            self._stream = module.Stream(priority=-1)
        return self._stream or current_stream()


class Overlap:
    """The scope of one call. If it `is_async`, its work is queued on the communication stream.

    That stream waits for `previous`, or else for the caller's stream. The allocator is told that it uses the
    `inputs`, and that the caller's stream uses the results, which are allocated within the scope. In a capture, the
    allocator would keep all those until the end. There the event holds the inputs, and the stream always waits for
    the caller's, which may still be reading an earlier result in the same memory.
    """

    def __init__(self, comm: CommStream, is_async: bool, previous: Event, *inputs: object) -> None:
        self._comm, self._is_async, self._previous = comm, is_async, previous
        self._inputs = _on_streams(inputs) if is_async and _device_module() else []
        self._caller: Any = None  # It is set if the allocator must be told.
        self._scope: Any = nullcontext()

    def __enter__(self) -> "Overlap":
        if self._inputs:
            caller, stream = current_stream(), self._comm.get()
            is_captured = gpu.is_gpu(self._inputs[0].device) and gpu.is_capturing()
            if (
                is_captured
                or self._comm.is_behind
                or getattr(self._previous, "event", self._previous) is None
            ):
                stream.wait_stream(caller)
            self._caller, self._scope = None if is_captured else caller, _device_module().stream(stream)
            for tensor in () if is_captured else self._inputs:
                tensor.record_stream(stream)
        self._comm.is_behind = not self._inputs
        self._scope.__enter__()
        wait_for(self._previous)
        return self

    def event_after(self, *results: object) -> EventOverlap:
        if self._caller is None:
            return EventOverlap(EventHandle() if self._is_async else None, self._inputs or None)
        for tensor in _on_streams(results):
            tensor.record_stream(self._caller)
        return EventOverlap(EventHandle())

    def __exit__(self, *error: object) -> None:
        self._scope.__exit__(*error)


def _on_streams(value: object) -> list[torch.Tensor]:
    """Finds the device tensors in arguments, results and routings."""
    if isinstance(value, torch.Tensor):
        return [value] if gpu.has_streams(value.device) else []
    parts = vars(value).values() if is_dataclass(value) else value if isinstance(value, tuple | list) else ()
    return [tensor for part in parts for tensor in _on_streams(part)]
