"""The kernel that copies the scattered blocks of a transfer."""

import triton
import triton.language as tl
from triton.language import tensor

from shoal.device._memory import TILE, copy, pointer


@triton.jit
def copy_blocks(table: tensor) -> None:
    """Each program takes one row of the table: a destination, a source and a size."""
    row = pointer(table, tl.int64) + 3 * tl.program_id(0)
    to = tl.load(row)
    source = tl.load(row + 1)
    size = tl.load(row + 2)
    done = size * 0
    while done < size:
        copy(to + done, source + done, tl.minimum(size - done, TILE))
        done += TILE
