"""The size flags of nccl-tests, which sweeps, pairs and transfers share."""

from typing import Annotated

from shoal.bench._options import MAX_SHRUNK_BYTES, option
from shoal.errors import UsageError
from shoal.units import KIB, MIB, format_size, parse_size

MAX_TASKS = 10_000
_DEFAULT_SIZES = (8, 128, KIB, 8 * KIB, 32 * KIB, 256 * KIB, MIB, 16 * MIB, 128 * MIB)
_MAX_BYTES = 1 << 60

MinBytes = Annotated[str | None, option("-b --minbytes", "SIZE", "Begin at this size. Default: 8.")]
MaxBytes = Annotated[str | None, option("-e --maxbytes", "SIZE", "End at this size. Default: 128M.")]
Factor = Annotated[float | None, option("-f --stepfactor", "N", "Multiply the size by N. Default: 2.")]
Step = Annotated[str | None, option("-i --stepbytes", "SIZE", "Add SIZE to the size, in place of -f.")]


def check_task_count(count: int) -> None:
    if count > MAX_TASKS:
        raise UsageError(f"the sweep has more than the limit of {MAX_TASKS} points; take larger steps")


def parse_sizes(
    min_bytes: MinBytes, max_bytes: MaxBytes, factor: Factor = None, step: Step = None
) -> list[int]:
    if (min_bytes, max_bytes, factor, step) == (None,) * 4:
        return list(_DEFAULT_SIZES)
    if factor is not None and (step is not None or not 1 < factor < 1e9):
        raise UsageError("-f must be more than 1, and cannot go with -i")
    last = None if max_bytes is None else parse_size(max_bytes, "-e")
    size = min(8, last or 8) if min_bytes is None else parse_size(min_bytes, "-b")
    last = max(size, _DEFAULT_SIZES[-1]) if last is None else last
    increment = None if step is None else parse_size(step, "-i")
    if not size <= last <= _MAX_BYTES or increment == 0:
        raise UsageError(f"no sizes lead from -b {format_size(size)} to -e {format_size(last)}")
    sizes: list[int] = []
    while size <= last and len(sizes) <= MAX_TASKS:
        sizes.append(size)
        size = size + increment if increment else max(int(size * (factor or 2)), size + 1)
    return sizes


def shrink_sizes(sizes: list[int], notes: list[str]) -> list[int]:
    if sizes[-1] > MAX_SHRUNK_BYTES:
        sizes = [size for size in sizes if size <= MAX_SHRUNK_BYTES] or [MAX_SHRUNK_BYTES]
        notes.append(f"shrunk: sizes end at {format_size(sizes[-1])}")
    return sizes
