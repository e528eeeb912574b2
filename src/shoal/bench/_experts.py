"""Turns --dispatch and its settings into tasks."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from shoal._names import Names, quoted
from shoal.bench._libraries import check_target
from shoal.bench._options import Options, listed
from shoal.bench._placement import AllRanks
from shoal.bench._shrink import shrink_target
from shoal.bench._sweep import MAX_TASKS, Sweep, chosen
from shoal.bench._tasks import ExpertTask, Run, Traffic
from shoal.errors import UsageError
from shoal.ops import DTYPES, ELEMENT_BYTES

_ROUTINGS = Names(("uniform", "skewed"))
_MODES = Names(("throughput", "grouped", "low_latency"))
_DTYPES = ("bfloat16", "float16", "float32", "float8_e4m3fn")
# DeepSeek-V3's.
_USUAL = {"tokens": "128,4096", "hidden": "7168", "top_k": "8", "experts": "256", "mode": "throughput"}
_SHRUNK = {"tokens": 128, "hidden": 1024}
# Sums of up to 256 equal values are exact in bfloat16, which the check relies on.
_MAX = {"tokens": 1 << 20, "hidden": 1 << 20, "top_k": 256, "experts": 1 << 16}


def _numbers(key: str, text: str, options: Options, notes: list[str]) -> list[int]:
    items = listed(text, key)
    for item in items:
        if not (item.isdecimal() and len(item) < 9 and 0 < int(item) <= _MAX[key]):
            raise UsageError(f"{key} must be whole numbers from 1 to {_MAX[key]}, not {quoted(item)}")
    numbers = sorted(set(map(int, items)))
    if options.shrink and numbers[-1] > (most := _SHRUNK.get(key, _MAX[key])):
        notes.append(f"shrunk: {key} {numbers[-1]} -> {most}")
        return sorted({min(number, most) for number in numbers})
    return numbers


def plan_experts(routings: str, settings: dict[str, str], sweep: Sweep, options: Options) -> Run:
    run = Run([], options.ranks or 2, options.ranks_per_node)
    if replace(sweep, dtypes=None) != Sweep():
        raise UsageError("of a sweep's flags, --dispatch takes only -d; give its sizes as tokens=128,4096")
    framework, backends, device = options.target()
    if framework != "pytorch":
        raise UsageError("--dispatch needs the framework pytorch")
    if options.shrink:
        framework, backends, device = shrink_target(framework, backends, device, run.notes)
    check_target(framework, backends, device)
    values = _USUAL | {
        Names(_USUAL).get(key, "a setting of --dispatch"): value for key, value in settings.items()
    }
    if "experts" not in settings:
        values["experts"] = str(-(-256 // run.ranks) * run.ranks)
    dtypes, is_every_dtype = chosen(sweep.dtypes, DTYPES, "-d", "bfloat16")
    if not is_every_dtype and (others := [dtype for dtype in dtypes if dtype not in _DTYPES]):
        raise UsageError(f"tokens cannot be {others[0]}; choose from {', '.join(_DTYPES)}")
    choices: list[Sequence[Any]] = [
        chosen(routings, _ROUTINGS, "--dispatch", "")[0],
        chosen(values["mode"], _MODES, "mode", "")[0],
        _DTYPES if is_every_dtype else dtypes,
        *(_numbers(key, values[key], options, run.notes) for key in ("hidden", "top_k", "experts")),
        ("dispatch", "combine"),
        _numbers("tokens", values["tokens"], options, run.notes),
    ]
    for routing, mode, dtype, hidden, top_k, experts, operation, tokens in product(*choices):
        if experts % run.ranks or top_k > experts:
            raise UsageError(
                f"experts={experts} must be a multiple of the {run.ranks} ranks, and at least top_k={top_k}"
            )
        if len(run.tasks) == MAX_TASKS:
            raise UsageError(f"the sweep has more than the limit of {MAX_TASKS} points")
        if operation == "combine" and ELEMENT_BYTES[dtype] == 1:
            continue
        name = f"{routing} top-{top_k} of {experts} experts, hidden {hidden}, {mode}"
        task = ExpertTask(
            name=name,
            variant=name,
            backends=backends,
            device=device,
            placement=AllRanks.together(run.ranks),
            **options.timing,
            barrier=bool(options.barrier),
            traffic=Traffic(operation, dtype, tokens * hidden * ELEMENT_BYTES[dtype]),
            routing=routing,
            mode=mode,
            tokens=tokens,
            hidden=hidden,
            top_k=top_k,
            experts=experts,
        )
        run.tasks.append(task)
    return run
