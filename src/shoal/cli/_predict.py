"""`shoal predict` and its subcommands. They import the model only when they run, which keeps `--help` fast."""

import os
import re
from collections.abc import Callable
from dataclasses import asdict
from inspect import Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument

from shoal._names import Names, parse_assignments, printable, quoted
from shoal.cli._outputs import FINDING, option
from shoal.cli._predict_options import SharedOptions, note
from shoal.cli._predict_spellings import PredictGroup
from shoal.errors import UsageError
from shoal.ops import OPERATIONS
from shoal.units import format_size, parse_size

if TYPE_CHECKING:
    from shoal.workloads import Model

_HELP = """Estimate communication time from measurements, at any size and scale.

The name of the command may be left out, as in `shoal predict all_reduce 64MiB`, `shoal predict --model \
llama3-8b tp=2` and `shoal predict TRACE_DIR`.
"""
predict = typer.Typer(cls=PredictGroup, help=_HELP)


def _option(help_text: str, metavar: str, *names: str, **limits: Any) -> Any:
    return option("Options", help_text, *names, metavar=metavar, **limits)


def _argument(help_text: str, metavar: str) -> Any:
    return Argument(help=help_text, metavar=metavar, show_default=False)


Words = list[str] | None
Text = str | None
Settings = Annotated[Words, _argument("The parallel plan, such as tp=2 seq=8192.", "KEY=VALUE")]
ModelName = Annotated[Text, _option("A preset such as llama3-8b, or a config.json.", "MODEL", "--model")]
Ranks = Annotated[Text, _option("The number of ranks in the job, one for each device.", "N", "-n", "--ranks")]
Tflops = Annotated[float | None, _option("The TFLOP/s that a device reaches in practice.", "N")]


def _subcommand(function: Callable[..., None]) -> None:
    """Registers `function`, and gives it the shared options as its first argument."""
    own, shared = list(signature(function).parameters.values())[1:], signature(SharedOptions).parameters

    def command(**values: Any) -> None:
        function(SharedOptions(**{name: values.pop(name) for name in shared}), **values)

    command.__signature__ = Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    predict.command(function.__name__, help=function.__doc__)(command)


def _rank_counts(text: str | None) -> list[int]:
    from shoal.predict import MAX_RANKS
    from shoal.workloads import is_whole_number

    items = [] if text is None else [item.strip() for item in text.split(",")]
    for item in items:
        if not is_whole_number(item, 1, MAX_RANKS):
            raise UsageError(f"-n: {quoted(item)} is not a number of ranks from 1 to {MAX_RANKS}")
    return list(map(int, items))


def _rank_count(text: str | None) -> int | None:
    if len(counts := _rank_counts(text)) > 1:
        raise UsageError("-n takes one number here")
    return counts[0] if counts else None


def _flops_per_second(tflops: float | None) -> float | None:
    if tflops is not None and not 1e-6 <= tflops <= 1e9:
        raise UsageError("--tflops must be more than 0, such as 400")
    return tflops and tflops * 1e12


def _operations_and_sizes(words: list[str]) -> tuple[list[str], list[int]]:
    items: list[str] = []
    for word in words:
        if re.search(r"(^|,)\d+,\d{3}(,|$)", word):
            raise UsageError(f"{quoted(word)} reads two ways; write sizes without separators, or with a unit")
        for item in map(str.strip, word.split(",")):
            is_unit = items and items[-1][-1:].isdigit() and re.fullmatch(r"(?i)([kmgt]i?)?b|[kmgt]", item)
            items.append(items.pop() + item if is_unit else item)
    sizes = [item for item in items if item[:1].isdigit() or item[:1] == "."]
    # A misspelt subcommand arrives here too, so the suggestions include the subcommands.
    names = Names([*OPERATIONS, "collective", "step", "plan", "job", "check"], bcast="broadcast")
    return [names.get(item) for item in items if item not in sizes], list(map(parse_size, sizes))


def _model_and_settings(name: str | None, words: list[str]) -> tuple["Model", dict[str, str]]:
    from shoal.workloads import find_model

    if name is None:
        raise UsageError("a step or a plan needs --model: a preset such as llama3-8b, or a config.json")
    if others := [word for word in words if "=" not in word]:
        raise UsageError(f"{quoted(others[0])} is not a setting of the plan, such as tp=2")
    notes: list[str] = []
    model = find_model(name, notes)
    for text in notes:
        note(text)
    return model, parse_assignments(words)


@_subcommand
def collective(
    shared: SharedOptions,
    words: Annotated[Words, _argument("Default: all_reduce, 1KiB to 1GiB.", "OPERATION|SIZE")] = None,
    ranks: Annotated[Text, _option("Default: the measured numbers.", "N[,N]", "-n", "--ranks")] = None,
    dtype: Annotated[Text, _option("The dtype. Default: one of 16 bits.", "NAME", "-d", "--dtype")] = None,
) -> None:
    """Estimate the time of a collective, such as `all_reduce 64MiB -n 8`."""
    from shoal.predict import estimate_collectives
    from shoal.report import answers_table

    (latencies,) = shared.load_models()
    found = estimate_collectives(latencies, *_operations_and_sizes(words or []), _rank_counts(ranks), dtype)
    table = answers_table(latencies.system, found)
    shared.show([latencies], [table], system=latencies.system, estimates=list(map(asdict, found)))


@_subcommand
def step(
    shared: SharedOptions,
    words: Settings = None,
    model: ModelName = None,
    ranks: Ranks = None,
    tflops: Tflops = None,
) -> None:
    """Estimate one training or decoding step of a model. With --tflops, it includes the compute."""
    from shoal.predict import MAX_RANKS, StepEstimator
    from shoal.report import step_table
    from shoal.workloads import make_workload

    rate, (latencies,) = _flops_per_second(tflops), shared.load_models()
    workload = make_workload(*_model_and_settings(model, words or []), _rank_count(ranks))
    if (total := workload.plan.ranks) > MAX_RANKS:
        raise UsageError(f"dp x tp x pp x cp is {total}, which is over the limit of {MAX_RANKS}")
    found = StepEstimator(latencies, workload, rate).estimate()
    table = step_table(latencies.system, found)
    shared.show([latencies], [table], system=latencies.system, step=asdict(found))


@_subcommand
def plan(
    shared: SharedOptions,
    words: Settings = None,
    model: ModelName = None,
    ranks: Ranks = None,
    tflops: Tflops = None,
    memory: Annotated[Text, _option("The memory of a device, such as 80GB.", "SIZE")] = None,
    global_batch: Annotated[
        int | None, _option("The sequences in a step. Default: one per rank.", "N", min=1, max=1 << 40)
    ] = None,
    top: Annotated[int, _option("The number of layouts to show. Default: 10.", "N", min=1)] = 10,
) -> None:
    """Find the fastest parallel layouts of a model that fit in memory.

    It needs --model and -n. Settings such as tp=8 stay fixed. Well-known GPUs need no --tflops and --memory.
    """
    from shoal.predict import TYPICAL_UTILISATION, known_device, rank_layouts
    from shoal.report import ranking_table

    rate, (latencies,) = _flops_per_second(tflops), shared.load_models()
    shape, settings = _model_and_settings(model, words or [])
    if (devices := _rank_count(ranks)) is None:
        raise UsageError("plan needs the number of devices, as in -n 512")
    nbytes = None if memory is None else parse_size(memory, "--memory")
    if rate is None or nbytes is None:
        if not (device := known_device(latencies._system.device)):
            raise UsageError(
                f"plan needs --tflops and --memory, as those of {latencies.system} are not known"
            )
        if rate is None:
            rate = device.peak_flops * TYPICAL_UTILISATION
            note(
                f"taking --tflops {rate / 1e12:.0f}, which is {TYPICAL_UTILISATION:.0%} of the device's peak"
            )
        if nbytes is None:
            nbytes = device.memory_bytes
            note(f"taking --memory {format_size(nbytes).replace(' ', '')}")
    found = rank_layouts(latencies, shape, settings, devices, global_batch, rate, nbytes, top)
    table = ranking_table(latencies.system, found)
    shared.show([latencies], [table], system=latencies.system, plan=asdict(found))


@_subcommand
def job(
    shared: SharedOptions,
    folder: Annotated[str, _argument("The folder that SHOAL_TRACE named when the job ran.", "TRACE_DIR")],
    words: Annotated[
        Words,
        _argument("dp=N sets the number of data-parallel replicas, and group=NAME their group.", "KEY=VALUE"),
    ] = None,
    ranks: Ranks = None,
) -> None:
    """Estimate the communication of a traced job, also on another number of ranks."""
    from shoal.predict import estimate_job
    from shoal.report import job_table
    from shoal.trace import open_trace, profile_of
    from shoal.workloads import plan_values

    if not os.path.isdir(folder):
        raise UsageError(f"{printable(folder)}: there is no such folder")
    (latencies,), keys = shared.load_models(), Names(("dp", "group"))
    settings = {
        keys.get(key, "a setting for a trace"): text for key, text in parse_assignments(words or []).items()
    }
    dp = plan_values({"dp": settings["dp"]})["dp"] if "dp" in settings else None
    profile = profile_of(open_trace([Path(folder)]))
    found = estimate_job(latencies, profile, dp, _rank_count(ranks), settings.get("group"))
    table = job_table(latencies.system, found)
    shared.show([latencies], [table], system=latencies.system, job=asdict(found))


@_subcommand
def check(
    shared: SharedOptions,
    files: Annotated[Words, _argument("The measurements to check, as for --table.", "FILE")] = None,
) -> None:
    """List a table's suspect rows, and the model's error on held-out rows. Exit 3 if a row is suspect."""
    from shoal.predict import hold_outs, suspects_in
    from shoal.report import hold_out_table, suspects_table

    models, tables, saved = shared.load_models(list(map(Path, files or [])), allow_several=True), [], []
    for model in models:
        suspects, trials = suspects_in(model._system.points), hold_outs(model)
        tables += [suspects_table(model.system, len(model._system.points), suspects), hold_out_table(trials)]
        rows = [
            {**each.point._asdict(), "expected_seconds": each.expected_seconds, "why": each.why}
            for each in suspects
        ]
        saved.append({"system": model.system, "suspects": rows, "hold_outs": list(map(asdict, trials))})
    shared.show(models, tables, checks=saved)
    if any(each["suspects"] for each in saved):
        raise typer.Exit(FINDING)
