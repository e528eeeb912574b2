"""Plans the scan of pairs: a single task, made from a sweep of send_recv at one size."""

from dataclasses import dataclass, replace
from typing import Annotated

from shoal.bench._call_task import MAX_CALLS_PER_ROUND, CallTask
from shoal.bench._options import Options, option, parse_names
from shoal.bench._task import Run
from shoal.bench.kinds._sizes import parse_sizes
from shoal.bench.kinds.sweep._plan import plan as plan_sweep
from shoal.errors import UsageError
from shoal.ops import DTYPES
from shoal.results import Scan, Status
from shoal.units import parse_size


@dataclass(frozen=True, kw_only=True)
class PairsTask(CallTask):
    measurer = "shoal.bench.kinds.pairs._measure:PairsMeasurer"

    def __str__(self) -> str:
        return self.name

    @property
    def buffer_copies(self) -> int:
        """Each of a pair's timed round trips has its own buffers."""
        return min(self.iterations or 5, MAX_CALLS_PER_ROUND)

    def outcome(self, backend: str, status: Status, detail: str = "") -> Scan:
        size, ranks = self.call.size_bytes, self.placement.size
        return Scan(backend=backend, ranks=ranks, size_bytes=size, status=status, detail=detail)


def plan(
    options: Options,
    min_bytes: Annotated[
        str | None, option("-b --minbytes", "SIZE", "The size to send. Default: 1M.")
    ] = None,
    max_bytes: Annotated[str | None, option("-e --maxbytes", "SIZE", "The same as -b.", hidden=True)] = None,
    dtype: Annotated[str, option("-d --datatype --dtype", "NAME", "Use this dtype.")] = "float32",
) -> Run:
    """Find a slow link or rank, by timing ping-pong between pairs of ranks.

    The exit code is 3 if anything is slow.
    """
    parse_sizes(min_bytes, max_bytes)  # A bad size gets the same error as in a sweep.
    size = max_bytes or min_bytes or "1M"
    if parse_size(min_bytes or size) != parse_size(size) or len(parse_names(dtype, DTYPES, "-d")) > 1:
        raise UsageError(
            f"{options.label} takes one size (-b) and one dtype, and no collective, reduction, root or step"
        )
    run = plan_sweep(options, size, size, collectives="send_recv", dtypes=dtype)
    run.tasks = [PairsTask(**vars(replace(run.tasks[0], name="the scan of pairs")))]
    if options.warmup or (options.iterations or 0) > MAX_CALLS_PER_ROUND:
        run.notes.append(
            f"a pair makes at most {MAX_CALLS_PER_ROUND} round trips in a pass, after one to warm up"
        )
    return run
