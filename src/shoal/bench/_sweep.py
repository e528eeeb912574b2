"""Turns nccl-tests' flags into tasks."""

from dataclasses import dataclass, replace
from itertools import product

from shoal._names import Names
from shoal.bench._libraries import check_target
from shoal.bench._memory import MAX_CALLS_IN_A_ROUND
from shoal.bench._options import Options, listed
from shoal.bench._placement import AllRanks
from shoal.bench._shrink import MAX_BYTES, shrink_target
from shoal.bench._tasks import CallTask, Run, ScanTask, Task, Traffic
from shoal.errors import UsageError
from shoal.ops import DTYPES, ELEMENT_BYTES, IN_BLOCKS, OPERATIONS, REDUCING, REDUCTIONS, ROOTED
from shoal.units import KIB, MIB, format_size, parse_size

MAX_TASKS = 10_000
_USUAL_SIZES = (8, 128, KIB, 8 * KIB, 32 * KIB, 256 * KIB, MIB, 16 * MIB, 128 * MIB)
_LARGEST = 1 << 60


@dataclass(frozen=True)
class Sweep:
    least: str | None = None
    most: str | None = None
    factor: float | None = None
    step: str | None = None
    collectives: str | None = None
    reductions: str | None = None
    dtypes: str | None = None
    root: int = 0

    def sizes(self) -> list[int]:
        if (self.least, self.most, self.factor, self.step) == (None,) * 4:
            return list(_USUAL_SIZES)
        if self.factor is not None and (self.step is not None or not 1 < self.factor < 1e9):
            raise UsageError("-f must be more than 1, and cannot go with -i")
        most = None if self.most is None else parse_size(self.most, "-e")
        least = min(8, most or 8) if self.least is None else parse_size(self.least, "-b")
        most = max(least, _USUAL_SIZES[-1]) if most is None else most
        step = None if self.step is None else parse_size(self.step, "-i")
        if not least <= most <= _LARGEST or step == 0:
            raise UsageError(f"no sizes lead from -b {format_size(least)} to -e {format_size(most)}")
        sizes: list[int] = []
        while least <= most and len(sizes) <= MAX_TASKS:
            sizes.append(least)
            least = least + step if step else max(int(least * (self.factor or 2)), least + 1)
        return sizes


def chosen(text: str | None, names: Names, flag: str, default: str) -> tuple[list[str], bool]:
    """The names, and whether they were all asked for at once."""
    items = [default] if text is None else listed(text, flag)
    if "all" in map(str.lower, items):
        return list(names), True
    return list(
        dict.fromkeys(Names([*names, "all"]).get(names.find(item) or item, flag) for item in items)
    ), False


def _with_collectives_moved(sweep: Sweep) -> Sweep:
    """In nccl-tests -o names reductions, but people name collectives there too."""
    items = [] if sweep.reductions is None else listed(sweep.reductions, "-o")
    known = Names([*REDUCTIONS, "all", *OPERATIONS])
    items = [known.get(REDUCTIONS.find(item) or OPERATIONS.find(item) or item, "-o") for item in items]
    if not (collectives := [item for item in items if OPERATIONS.find(item)]):
        return sweep
    reductions = ",".join(item for item in items if item not in collectives)
    return replace(
        sweep, collectives=",".join([sweep.collectives or "", *collectives]), reductions=reductions or None
    )


def _fitted(operation: str, dtype: str, size: int, ranks: int) -> int:
    """Rounded down to whole elements, and to a whole block for each rank."""
    grain = ELEMENT_BYTES[dtype] * (ranks if operation in IN_BLOCKS else 1)
    return 0 if operation == "barrier" else max(size // grain, 1) * grain


def _traffics(sweep: Sweep, sizes: list[int], framework: str, ranks: int) -> list[Traffic]:
    operations, all_operations = chosen(sweep.collectives, OPERATIONS, "--collective", "all_reduce")
    reductions, all_reductions = chosen(sweep.reductions, REDUCTIONS, "-o", "sum")
    dtypes, all_dtypes = chosen(sweep.dtypes, DTYPES, "-d", "float32")
    traffics: dict[Traffic, None] = {}
    problem = ""
    for operation, dtype, reduction in product(operations, dtypes, reductions):
        kind = Traffic(
            operation,
            dtypes[0] if operation == "barrier" else dtype,
            0,
            reduction if operation in REDUCING else "",
            sweep.root if operation in ROOTED else 0,
        )
        if why := kind.why_not(framework):
            problem = why
            if all_operations or all_reductions or all_dtypes:
                continue
            raise UsageError(problem)
        traffics |= dict.fromkeys(
            replace(kind, size_bytes=_fitted(operation, dtype, size, ranks)) for size in sizes
        )
        if max(len(traffics), len(sizes)) > MAX_TASKS:
            raise UsageError(f"the sweep has more than the limit of {MAX_TASKS} points; take larger steps")
    if not traffics:
        raise UsageError(problem)
    return list(traffics)


def shrunk_sizes(sizes: list[int], notes: list[str]) -> list[int]:
    if sizes[-1] > MAX_BYTES:
        sizes = [size for size in sizes if size <= MAX_BYTES] or [MAX_BYTES]
        notes.append(f"shrunk: sizes end at {format_size(sizes[-1])}")
    return sizes


def plan_sweep(sweep: Sweep, options: Options, pairs: bool) -> Run:
    run = Run([], options.ranks or 2, options.ranks_per_node)
    framework, backends, device = options.target()
    sizes = sweep.sizes()
    if pairs:
        sizes = [parse_size(sweep.most or sweep.least or MIB, "the size")]
    if options.shrink:
        framework, backends, device = shrink_target(framework, backends, device, run.notes)
        sizes = shrunk_sizes(sizes, run.notes)
    check_target(framework, backends, device)
    if run.ranks < 2 or sweep.root >= run.ranks:
        raise UsageError(
            f"a sweep needs 2 ranks or more, and a root below their number; there are {run.ranks}"
        )
    common = Task(
        backends=backends,
        framework=framework,
        device=device,
        placement=AllRanks.together(run.ranks),
        **options.timing,
    )
    sweep = _with_collectives_moved(sweep)
    if pairs:
        has_two_sizes = sweep.least and parse_size(sweep.least) != parse_size(sweep.most or sweep.least)
        if (
            replace(sweep, least=None, most=None, dtypes=None) != Sweep()
            or has_two_sizes
            or len(chosen(sweep.dtypes, DTYPES, "-d", "int8")[0]) > 1
        ):
            raise UsageError(
                "--pairs takes one size (-b) and one dtype, and no collective, reduction, root or step"
            )
        if options.warmup or (options.iterations or 0) > MAX_CALLS_IN_A_ROUND:
            run.notes.append(
                f"a pair plays at most {MAX_CALLS_IN_A_ROUND} times in a pass, after one exchange to warm up"
            )
        traffic = _traffics(replace(sweep, collectives="send_recv"), sizes, framework, run.ranks)[0]
        run.tasks = [ScanTask(**vars(replace(common, name="the scan of pairs")), traffic=traffic)]
    else:
        traffics = _traffics(sweep, sizes, framework, run.ranks)
        run.tasks = [
            CallTask(**vars(common), traffic=traffic, barrier=bool(options.barrier)) for traffic in traffics
        ]
    return run
