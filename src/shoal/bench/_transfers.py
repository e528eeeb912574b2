"""Turns a sweep of one-sided transfers into tasks."""

from dataclasses import replace

from shoal.bench._options import Options
from shoal.bench._placement import AllRanks
from shoal.bench._shrink import shrink_target
from shoal.bench._sweep import MAX_TASKS, Sweep, chosen, shrunk_sizes
from shoal.bench._tasks import Run, Traffic, TransferTask
from shoal.errors import UsageError
from shoal.ops import TRANSFERS
from shoal.units import format_size, parse_size
from shoal.workloads import Strided

_MAX_BLOCKS = 1 << 22


def plan_transfers(operations: str, block: str | None, sweep: Sweep, options: Options) -> Run:
    run = Run([], options.ranks or 2, options.ranks_per_node)
    if replace(sweep, least=None, most=None, factor=None, step=None) != Sweep():
        raise UsageError("--transfer takes sizes, and no collective, reduction, dtype or root")
    if options.backends("shoal") != ("shoal",) or options.framework_or("pytorch") != "pytorch":
        raise UsageError("--transfer measures Shoal's agent, so it takes no other backend or framework")
    if run.ranks % 2:
        raise UsageError(
            f"--transfer pairs the ranks up, so it needs an even number of them, not {run.ranks}"
        )
    device, sizes = options.device_or("cpu"), [max(size, 1) for size in sweep.sizes()]
    if options.shrink:
        device, sizes = (
            shrink_target("pytorch", ("shoal",), device, run.notes)[2],
            shrunk_sizes(sizes, run.notes),
        )
    if len(sizes) > MAX_TASKS:
        raise UsageError(f"the sweep has more than the limit of {MAX_TASKS} points; take larger steps")
    if (length := None if block is None else parse_size(block, "--block")) is not None:
        if length == 0:
            raise UsageError("--block must be 1 byte or more")
        if sizes[-1] > length * _MAX_BLOCKS:
            raise UsageError(f"--block must cut {format_size(sizes[-1])} into {_MAX_BLOCKS} blocks or fewer")
        sizes = [max(size // length, 1) * length for size in sizes]
    pairs = run.ranks // 2
    run.tasks = [
        TransferTask(
            name=f"scattered {format_size(length)} blocks" if length else "",
            variant=f"blocks of {length}" if length else "",
            backends=("shoal",),
            device=device,
            placement=AllRanks("", pairs, Strided(pairs, 2)),
            **options.timing,
            barrier=bool(options.barrier),
            traffic=Traffic(operation, "uint8", size),
            block_bytes=length or size,
        )
        for operation in chosen(operations, TRANSFERS, "--transfer", "")[0]
        for size in dict.fromkeys(sizes)
    ]
    return run
