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
    run, label = Run([], options.ranks or 2, options.ranks_per_node), options.label
    options = replace(options, backend="shoal") if options.backend is None else options
    if options.target()[:2] != ("pytorch", ("shoal",)):
        raise UsageError(f"{label} measures Shoal's agent, so it takes no other backend or framework")
    if run.ranks % 2:
        raise UsageError(f"{label} pairs the ranks up, so it needs an even number of them, not {run.ranks}")
    fields = options.task_fields(run.notes)
    sizes = [max(size, 1) for size in parse_sizes(min_bytes, max_bytes, factor, step)]
    sizes = shrink_sizes(sizes, run.notes) if options.shrink else sizes
    check_task_count(len(sizes))
    if (length := None if block is None else parse_size(block, "--block")) is not None:
        if length == 0:
            raise UsageError("--block must be 1 byte or more")
        if sizes[-1] > length * _MAX_BLOCKS:
            raise UsageError(f"--block must cut {format_size(sizes[-1])} into {_MAX_BLOCKS} blocks or fewer")
        sizes = [max(size // length, 1) * length for size in sizes]
        fields |= {"name": f"scattered {format_size(length)} blocks", "variant": f"blocks of {length}"}
    fields["placement"] = AllRanks("", run.ranks // 2, Strided(run.ranks // 2, 2))
    run.tasks = [
        TransferTask(**fields, call=CallSpec(operation, "uint8", size), block_bytes=length or size)
        for operation in parse_names(operations, TRANSFERS, label)[0]
        for size in dict.fromkeys(sizes)
    ]
    return run
