"""The kernel that copies the scattered blocks of a transfer."""

import triton
import triton.language as tl
from triton.language import tensor

from shoal.device._memory import copy_long, pointer


@triton.jit
def copy_blocks(table: tensor) -> None:
    """Each program takes one row of the table: a destination, a source and a size."""
    row = pointer(table, tl.int64) + 3 * tl.program_id(0)
    copy_long(tl.load(row), tl.load(row + 1), tl.load(row + 2))
