"""DeepEP's events. Shoal queues device work on the current stream, and finishes host work before it returns."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch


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


def event_after(is_async: bool) -> EventOverlap:
    return EventOverlap(EventHandle() if is_async else None)
