"""Plans a dispatch task and a combine task for each combination of the settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Annotated, Any

from shoal._names import Names, parse_assignments, quoted
from shoal.bench._call_task import CallSpec, CallTask, buffers_per_round
from shoal.bench._options import NAMES, Options, argument, option, parse_names, says_all, split_list
from shoal.bench._placement import AllRanks
from shoal.bench._task import Run
from shoal.bench.kinds._sizes import MAX_TASKS
from shoal.errors import UsageError
from shoal.ops import DTYPES, ELEMENT_BYTES

_ROUTINGS = Names(("uniform", "skewed"))
_MODES = Names(("throughput", "grouped", "low_latency"))
_DTYPES = ("bfloat16", "float16", "float32", "float8_e4m3fn")
# The defaults are the shapes of DeepSeek-V3.
_DEFAULTS = {"tokens": "128,4096", "hidden": "7168", "top_k": "8", "experts": "256", "mode": "throughput"}
_MAX_SHRUNK = {"tokens": 128, "hidden": 1024}
# Verification needs a sum of top_k equal values to be exact in bfloat16, which holds up to 256.
_MAX = {"tokens": 1 << 20, "hidden": 1 << 20, "top_k": 256, "experts": 1 << 16}
_SETTINGS_HELP = (
    f"Each setting takes a comma-separated list. The defaults are {' '.join(map('='.join, _DEFAULTS.items()))}. "
    "The other modes are grouped and low_latency."
)


@dataclass(frozen=True, kw_only=True)
class ExpertsTask(CallTask):
    """A dispatch or a combine. `call.size_bytes` is the size of one rank's tokens."""

    measurer = "shoal.bench.kinds.experts._measure:ExpertsMeasurer"

    routing: str
    mode: str
    hidden: int
    top_k: int
    experts: int
    tokens: int

    def _max_calls_per_round(self) -> int:
        """Every call allocates its result, which is kept until the round has been verified."""
        return min(buffers_per_round(self.call.size_bytes, self.device), 4)

    def bytes_per_rank(self) -> int:
        """The rows that the busiest rank receives, times the number of results that are alive at once."""
        copies = min(self.top_k, self.placement.size) if self.mode == "throughput" else self.top_k
        imbalance = min(self.placement.size, 4) if self.routing == "skewed" else 1
        results_alive = (2 + self.iterations_per_round) * len(self.backends)
        return self.call.size_bytes * copies * imbalance * results_alive


def _parse_numbers(key: str, text: str, shrink: bool, notes: list[str]) -> list[int]:
    items = split_list(text, key)
    for item in items:
        if not (item.isdecimal() and len(item) < 9 and 0 < int(item) <= _MAX[key]):
            raise UsageError(f"{key} must be whole numbers from 1 to {_MAX[key]}, not {quoted(item)}")
    numbers = sorted(set(map(int, items)))
    if shrink and numbers[-1] > (limit := _MAX_SHRUNK.get(key, _MAX[key])):
        notes.append(f"shrunk: {key} {numbers[-1]} -> {limit}")
        return sorted({min(number, limit) for number in numbers})
    return numbers


def plan(
    options: Options,
    settings: Annotated[list[str] | None, argument("[KEY=VALUE]...", _SETTINGS_HELP)] = None,
    routings: Annotated[str, option("--routing", NAMES, "Use uniform (default), skewed or all.")] = "uniform",
    dtypes: Annotated[
        str, option("-d --datatype --dtype", NAMES, "Use bf16 (default), fp16, fp32, fp8 or all.")
    ] = "bfloat16",
) -> Run:
    """Measure the dispatch and combine of shoal.ep, which move tokens to their experts and back."""
    run, label = Run(options.ranks or 2, options.ranks_per_node), options.label
    fields = options.task_fields(run.notes, f"{label} needs the framework pytorch")
    fields["placement"] = AllRanks.one_group(run.ranks)
    values = _DEFAULTS | {"experts": str(-(-256 // run.ranks) * run.ranks)}
    for key, value in parse_assignments(settings or []).items():
        values[Names(_DEFAULTS).get(key, f"a setting of {label}")] = value
    dtype_names = _DTYPES if says_all(dtypes) else parse_names(dtypes, DTYPES, "-d")
    if others := [dtype for dtype in dtype_names if dtype not in _DTYPES]:
        raise UsageError(f"tokens cannot be {others[0]}; choose from {', '.join(_DTYPES)}")

    def numbers(key: str) -> list[int]:
        return _parse_numbers(key, values[key], options.shrink, run.notes)

    choices: list[Sequence[Any]] = [
        parse_names(routings, _ROUTINGS, label),
        parse_names(values["mode"], _MODES, "mode"),
        dtype_names,
        *map(numbers, ("hidden", "top_k", "experts")),
        ("dispatch", "combine"),
        numbers("tokens"),
    ]
    for routing, mode, dtype, hidden, top_k, experts, operation, tokens in product(*choices):
        if experts % run.ranks or top_k > experts:
            raise UsageError(
                f"experts={experts} must be a multiple of the {run.ranks} ranks, and at least top_k={top_k}"
            )
        if len(run.tasks) == MAX_TASKS:
            raise UsageError(f"the sweep has more than the limit of {MAX_TASKS} points")
        if operation == "combine" and ELEMENT_BYTES[dtype] == 1:
            continue  # FP8 is for the dispatch only.
        name = f"{routing} top-{top_k} of {experts} experts, hidden {hidden}, {mode}"
        call = CallSpec(operation, dtype, tokens * hidden * ELEMENT_BYTES[dtype])
        fields |= {"name": name, "variant": name, "call": call, "routing": routing, "mode": mode}
        run.tasks.append(ExpertsTask(**fields, hidden=hidden, top_k=top_k, experts=experts, tokens=tokens))
    return run
