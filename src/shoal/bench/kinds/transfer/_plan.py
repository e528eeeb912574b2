"""Plans one task for each operation and size of one-sided transfers."""

from dataclasses import dataclass, replace
from typing import Annotated

from shoal.bench._call_task import CallSpec, CallTask
from shoal.bench._options import NAMES, Options, option, parse_names
from shoal.bench._placement import AllRanks
from shoal.bench._task import Run
from shoal.bench.kinds._sizes import (
    Factor,
    MaxBytes,
    MinBytes,
    Step,
    check_task_count,
    parse_sizes,
    shrink_sizes,
)
from shoal.errors import UsageError
from shoal.ops import TRANSFERS
from shoal.units import format_size, parse_size
from shoal.workloads import Strided

_MAX_BLOCKS = 1 << 22


@dataclass(frozen=True, kw_only=True)
class TransferTask(CallTask):
    measurer = "shoal.bench.kinds.transfer._measure:TransferMeasurer"

    block_bytes: int


def plan(
    options: Options,
    operations: Annotated[str, option("-o --op", NAMES, "Measure read, write or all (default).")] = "all",
    min_bytes: MinBytes = None,
    max_bytes: MaxBytes = None,
    factor: Factor = None,
    step: Step = None,
    block: Annotated[str | None, option("--block", "SIZE", "Move shuffled blocks of this size.")] = None,
) -> Run:
    """Measure the one-sided reads and writes of shoal.p2p over a range of sizes.

    Each rank of the lower half reads or writes the memory of its partner in the upper half.
    """
    run, label = Run(options.ranks or 2, options.ranks_per_node), options.label
    options = replace(options, backend="shoal") if options.backend is None else options
    if options.target()[:2] != ("pytorch", ("shoal",)):
        raise UsageError(f"{label} measures Shoal's agent, so it takes no other backend or framework")
    if run.ranks % 2:
        raise UsageError(f"{label} pairs the ranks up, so it needs an even number of them, not {run.ranks}")
    fields = options.task_fields(run.notes)
    sizes = [max(size, 1) for size in parse_sizes(min_bytes, max_bytes, factor, step)]
    sizes = shrink_sizes(sizes, run.notes) if options.shrink else sizes
    check_task_count(len(sizes))
    block_bytes = None if block is None else parse_size(block, "--block")
    if block_bytes == 0:
        raise UsageError("--block must be 1 byte or more")
    if block_bytes:
        if sizes[-1] > block_bytes * _MAX_BLOCKS:
            raise UsageError(f"--block must cut {format_size(sizes[-1])} into {_MAX_BLOCKS} blocks or fewer")
        sizes = [max(size // block_bytes, 1) * block_bytes for size in sizes]
        fields |= {
            "name": f"scattered {format_size(block_bytes)} blocks",
            "variant": f"blocks of {block_bytes}",
        }
    fields["placement"] = AllRanks("", run.ranks // 2, Strided(run.ranks // 2, 2))
    run.tasks = [
        TransferTask(**fields, call=CallSpec(operation, "uint8", size), block_bytes=block_bytes or size)
        for operation in parse_names(operations, TRANSFERS, label)
        for size in dict.fromkeys(sizes)
    ]
    return run
