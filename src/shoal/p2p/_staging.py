"""Copies chunks between devices and pinned buffers, with torch and on a thread of its own.

To *fetch* is to copy from the device, and to *store* is to copy to it. The links send one chunk while this thread
fetches the next, and receive one chunk while this thread stores the previous one.
"""

import threading
from contextlib import nullcontext
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shoal import _core
from shoal.device import copy_stream, has_streams, using_stream

# With this many blocks or more, one gather or scatter on the device is faster than a copy for each.
_MIN_BLOCKS_TO_GATHER = 4


def _as_pages(
    memory: Tensor, offsets: NDArray[np.int64], sizes: NDArray[np.int64]
) -> tuple[Tensor, Tensor] | None:
    """If the blocks are pages of one size, returns the memory as [pages, size], and each block's page index."""
    size = int(sizes[0])
    if len(sizes) < _MIN_BLOCKS_TO_GATHER or (sizes != size).any() or ((offsets - offsets[0]) % size).any():
        return None
    first = int(offsets.min())
    rows = memory[first : int(offsets.max()) + size].view(-1, size)
    return rows, torch.from_numpy((offsets - first) // size).to(memory.device)


def _copy(
    memory: Tensor, offsets: NDArray[np.int64], sizes: NDArray[np.int64], host: Tensor, fetch: bool
) -> None:
    if pages := _as_pages(memory, offsets, sizes):
        rows, numbers = pages
        packed = host.view(len(numbers), -1)
        if fetch:
            packed.copy_(rows.index_select(0, numbers), non_blocking=True)
        else:
            rows.index_copy_(0, numbers, packed.to(memory.device, non_blocking=True))
        return
    for offset, part in zip(offsets.tolist(), host.split(sizes.tolist()), strict=True):
        block = memory[offset : offset + len(part)]
        (part if fetch else block).copy_(block if fetch else part, non_blocking=True)


class Staging:
    def __init__(self, agent: _core.Agent) -> None:
        self.memories: dict[int, Tensor] = {}  # flat bytes, by their region's key
        self._buffers: dict[int, Tensor] = {}  # by address
        self._streams: dict[torch.device, Any] = {}
        self._agent = agent
        self.thread = threading.Thread(target=self._run, name="shoal-staging", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        with torch.inference_mode():
            while stages := self._agent.next_stages():
                self._serve(stages)
        self._buffers.clear()

    def _serve(self, stages: list[_core.Stage]) -> None:
        buffers, failure = [stage.buffer for stage in stages], ""
        try:
            try:
                for index, stage in enumerate(stages):
                    ranges = np.frombuffer(stage.ranges, np.int64).reshape(-1, 3)
                    buffers[index] = buffers[index] or self._allocate(self._memory(ranges).device)
                    if stage.task != "allocate":
                        self._queue(ranges, self._buffers[buffers[index]], stage.task == "fetch")
            finally:
                for stream in self._streams.values():
                    stream.synchronize()
        except Exception as error:
            failure = str(error).strip().partition("\n")[0] or type(error).__name__
        for stage, buffer in zip(stages, buffers, strict=True):
            stage.finish(buffer, failure)

    def _memory(self, ranges: NDArray[np.int64]) -> Tensor:
        return self.memories[int(ranges[0, 0]) % (1 << 64)]  # Keys are unsigned.

    def _allocate(self, device: torch.device) -> int:
        buffer = torch.empty(
            _core.STAGE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=has_streams(device)
        )
        self._buffers[buffer.data_ptr()] = buffer
        return buffer.data_ptr()

    def _queue(self, ranges: NDArray[np.int64], buffer: Tensor, fetch: bool) -> None:
        """Starts the copies on the devices' streams. `ranges` has rows of region key, offset and size."""
        start = 0
        for first, end in pairwise([0, *np.flatnonzero(np.diff(ranges[:, 0])) + 1, len(ranges)]):
            run = ranges[first:end]
            memory, size = self._memory(run), int(run[:, 2].sum())
            if has_streams(memory.device):
                self._streams.setdefault(memory.device, copy_stream(memory.device))
            stream = self._streams.get(memory.device)
            with nullcontext() if stream is None else using_stream(stream):
                _copy(memory, run[:, 1], run[:, 2], buffer[start : start + size], fetch)
            start += size
