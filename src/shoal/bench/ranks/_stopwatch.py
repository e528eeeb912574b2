"""Times calls that run back to back. Nothing else happens between a call's start and its end."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import torch

Call = Callable[[], object]


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _by_the_clock(calls: Sequence[Call], ready: Call) -> list[float]:
    clock = time.perf_counter
    ready()
    marks = [clock()]
    for call in calls:
        call()
        marks.append(clock())
    return [round(end - start, 9) for start, end in pairwise(marks)]


def _by_events(calls: Sequence[Call], ready: Call, device: torch.device) -> list[float]:
    """A call only queues its work, and makes the current stream wait for it."""
    stream = torch.accelerator.current_stream(device)
    first, *ends = marks = [torch.Event(device, enable_timing=True) for _ in range(len(calls) + 1)]
    for mark in marks:
        mark.record(stream)  # An event is allocated when it is first recorded.
    torch.accelerator.synchronize(device)
    ready()
    first.record(stream)
    for call, end in zip(calls, ends, strict=True):
        call()
        end.record(stream)
    torch.accelerator.synchronize(device)
    return [start.elapsed_time(end) / 1e3 for start, end in pairwise(marks)]


def time_each(calls: Sequence[Call], device: torch.device, ready: Call = lambda: None) -> list[float]:
    """Seconds. `ready` runs last before the clock starts."""
    with _no_garbage_collection():
        return _by_the_clock(calls, ready) if device.type == "cpu" else _by_events(calls, ready, device)
