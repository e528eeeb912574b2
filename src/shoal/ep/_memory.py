"""Host memory for results. Faulting in fresh pages takes longer than the exchange itself, so it is used again."""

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

_MIN_POOLED = 256 * KIB
_MAX_SPARES = 8


@never_compiled
def _give_back(
    lent: dict[int, tuple[object, mmap.mmap]], returned: deque[mmap.mmap], watcher: object
) -> None:
    returned.append(lent.pop(id(watcher))[1])


class Pool:
    """A block comes back once the last tensor on it has gone, so no living result is overwritten."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._spares: list[mmap.mmap] = []
        # The collector may return a block at any moment, even while the lock is held.
        self._returned: deque[mmap.mmap] = deque(maxlen=_MAX_SPARES)
        self._lent: dict[int, tuple[object, mmap.mmap]] = {}

    def _take(self, size: int, is_sparse: bool) -> mmap.mmap:
        with self._lock:
            while self._returned:
                self._spares.insert(0, self._returned.popleft())
            fitting = [block for block in self._spares if size <= len(block) <= 2 * size]
            if fitting:
                self._spares.remove(block := min(fitting, key=len))
            del self._spares[_MAX_SPARES:]
        if fitting:
            return block
        # The next batch's share will differ a little, and pages that are never touched cost nothing.
        block = mmap.mmap(-1, size + size // 4, mmap.MAP_PRIVATE)
        with suppress(OSError):
            block.madvise(mmap.MADV_NOHUGEPAGE if is_sparse else mmap.MADV_HUGEPAGE)
        return block

    def empty(self, shape: tuple[int, ...], like: Tensor, *, is_sparse: bool = False) -> Tensor:
        size = math.prod(shape) * like.element_size()
        if size < _MIN_POOLED or not like.is_cpu:
            return like.new_empty(shape)
        block = self._take(size, is_sparse)
        lease = np.frombuffer(block, np.uint8, size)
        watcher = weakref.ref(lease, partial(_give_back, self._lent, self._returned))
        self._lent[id(watcher)] = watcher, block
        # Unlike a view, a resized tensor may be changed in place after autograd has handed it out.
        return torch.frombuffer(lease, dtype=like.dtype).resize_(shape)
