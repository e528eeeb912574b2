"""A pool of host memory for results, because faulting in fresh pages takes longer than the exchange itself."""

import math
import mmap
import threading
import weakref
from collections import deque
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor

from shoal.torch import never_compiled
from shoal.units import KIB

_MIN_POOLED_BYTES = 256 * KIB
_MAX_FREE_BLOCKS = 8


@never_compiled
def _release(
    in_use: dict[int, tuple[object, mmap.mmap]], released: deque[mmap.mmap], reference: object
) -> None:
    released.append(in_use.pop(id(reference))[1])


class Pool:
    """A block is reused only after the last tensor that uses it is freed, so no live result is overwritten."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free: list[mmap.mmap] = []
        # The garbage collector may release a block at any moment, even while the lock is held.
        self._released: deque[mmap.mmap] = deque(maxlen=_MAX_FREE_BLOCKS)
        self._in_use: dict[int, tuple[object, mmap.mmap]] = {}

    def _take(self, size: int, is_sparse: bool) -> mmap.mmap:
        with self._lock:
            while self._released:
                self._free.insert(0, self._released.popleft())
            fitting = [block for block in self._free if size <= len(block) <= 2 * size]
            if fitting:
                self._free.remove(block := min(fitting, key=len))
            del self._free[_MAX_FREE_BLOCKS:]
        if fitting:
            return block
        # The next batch may be a little larger, and pages that are never touched cost nothing.
        block = mmap.mmap(-1, size + size // 4, mmap.MAP_PRIVATE)
        with suppress(OSError):
            block.madvise(mmap.MADV_NOHUGEPAGE if is_sparse else mmap.MADV_HUGEPAGE)
        return block

    def empty(self, shape: tuple[int, ...], like: Tensor, *, is_sparse: bool = False) -> Tensor:
        """`is_sparse` says that most of the tensor will never be written, so huge pages would waste memory."""
        size = math.prod(shape) * like.element_size()
        if size < _MIN_POOLED_BYTES or not like.is_cpu:
            return like.new_empty(shape)
        block = self._take(size, is_sparse)
        owner = np.frombuffer(block, np.uint8, size)
        reference = weakref.ref(owner, partial(_release, self._in_use, self._released))
        self._in_use[id(reference)] = reference, block
        # Unlike a view, a resized tensor may be changed in place after an autograd Function has returned it.
        return torch.frombuffer(owner, dtype=like.dtype).resize_(shape)
