"""Times calls that run back to back: by the clock on a CPU, and by events on a GPU."""

import gc
import time
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch

Call = Callable[[], object]


def do_nothing() -> None:
    pass


def _by_the_clock(calls: Sequence[Call], ready: Call) -> list[float]:
    clock = time.perf_counter
    ready()
    marks = [clock()]
    for call in calls:
        call()
        marks.append(clock())
    return [round(end - start, 9) for start, end in pairwise(marks)]


def _by_events(calls: Sequence[Call], ready: Call, device: torch.device) -> list[float]:
    """On a GPU, a call only queues its work and makes the current stream wait for it."""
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


def time_each(calls: Sequence[Call], device: torch.device, ready: Call = do_nothing) -> list[float]:
    """Returns the seconds of each call. `ready`, usually a barrier, runs right before the timing starts."""
    gc.disable()
    try:
        return _by_the_clock(calls, ready) if device.type == "cpu" else _by_events(calls, ready, device)
    finally:
        gc.enable()
