"""The forms of `shoal predict`."""

import json
import os
import re
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import typer

from shoal._files import write_text
from shoal._names import Names, as_dict, folded, printable, quoted
from shoal.cli._outputs import FINDING, Outputs
from shoal.errors import UsageError
from shoal.ops import OPERATIONS
from shoal.predict import (
    EXAMPLE,
    MAX_RANKS,
    USUAL_UTILISATION,
    LatencyModel,
    Pricer,
    Topology,
    answer,
    choose_system,
    hold_outs,
    known_device,
    matching,
    price_job,
    rank_layouts,
    read_systems,
    suspects_in,
)
from shoal.report import (
    Table,
    answers_table,
    as_text,
    format_prediction,
    hold_out_table,
    job_price_table,
    ranking_table,
    step_price_table,
    suspects_table,
    table_lines,
)
from shoal.trace import open_trace, profile_of
from shoal.units import format_size, parse_size
from shoal.workloads import Model, find_model, make_workload, plan_values

Outcome = tuple[list[Table], dict[str, Any]]
_JOB_KEYS = Names(("dp", "group"))


@dataclass
class Request:
    arguments: list[str]
    ranks: str | None
    dtype: str | None
    tables: list[Path]
    system: str | None
    mix: bool
    ranks_per_node: int | None
    nics_per_node: int | None
    nic_gbps: float | None
    model: str | None
    tflops: float | None
    memory: str | None
    global_batch: int | None
    top: int
    json: Path | None
    html: Path | None

    def refuse(self, form: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise UsageError(f"--{name.replace('_', '-')} does not go with {form}")

    def counts(self) -> list[int]:
        items = [] if self.ranks is None else [item.strip() for item in self.ranks.split(",")]
        for item in items:
            if not (item.isascii() and item.isdecimal() and len(item) < 10 and 1 <= int(item) <= MAX_RANKS):
                raise UsageError(f"-n: {quoted(item)} is not a number of ranks from 1 to {MAX_RANKS}")
        return list(map(int, items))

    def one_count(self) -> int | None:
        if len(counts := self.counts()) > 1:
            raise UsageError("-n takes one number here")
        return counts[0] if counts else None


def _note(text: str) -> None:
    print(f"shoal: {printable(text)}", file=sys.stderr)


def _estimates(request: Request, latencies: LatencyModel, words: list[str]) -> Outcome:
    request.refuse("an estimate of collectives", "tflops", "memory", "global_batch")
    for word in words:
        if re.search(r"(^|,)\d+,\d{3}(,|$)", word):
            raise UsageError(f"{quoted(word)} reads two ways; write sizes without separators, or with a unit")
    items: list[str] = []
    for item in (item.strip() for word in words for item in word.split(",")):
        if items and items[-1][-1:].isdigit() and re.fullmatch(r"(?i)([kmgt]i?)?b|[kmgt]", item):
            items[-1] += item
        else:
            items.append(item)
    sizes = [parse_size(item) for item in items if item[:1].isdigit() or item[:1] == "."]
    names = Names([*OPERATIONS, "plan", "check"], bcast="broadcast")
    operations = [names.get(item) for item in items if not (item[:1].isdigit() or item[:1] == ".")]
    answers = answer(latencies, operations, sizes, request.counts(), request.dtype)
    return [answers_table(latencies.system, answers)], {"estimates": list(map(asdict, answers))}


def _model_of(request: Request, words: list[str]) -> tuple[Model, dict[str, str]]:
    if request.model is None:
        raise UsageError("a step or a plan needs --model: a preset such as llama3-8b, or a config.json")
    if others := [word for word in words if "=" not in word]:
        raise UsageError(f"{quoted(others[0])} is not a setting of the plan, such as tp=2")
    request.refuse("--model; write dtype=", "dtype")
    notes: list[str] = []
    model = find_model(request.model, notes)
    for note in notes:
        _note(note)
    return model, as_dict(words)


def _step(request: Request, latencies: LatencyModel, words: list[str]) -> Outcome:
    request.refuse("one step; it is for plan", "memory", "global_batch")
    workload = make_workload(*_model_of(request, words), request.one_count())
    if workload.plan.ranks > MAX_RANKS:
        raise UsageError(
            f"dp x tp x pp x cp is {workload.plan.ranks}, which is over the limit of {MAX_RANKS}"
        )
    price = Pricer(latencies, workload, request.tflops and request.tflops * 1e12).price()
    return [step_price_table(latencies.system, price)], {"step": asdict(price)}


def _plan(request: Request, latencies: LatencyModel, words: list[str]) -> Outcome:
    model, settings = _model_of(request, words)
    if (devices := request.one_count()) is None:
        raise UsageError("plan needs the number of devices, as in -n 512")
    rate = request.tflops and request.tflops * 1e12
    memory = None if request.memory is None else parse_size(request.memory, "--memory")
    if rate is None or memory is None:
        if not (device := known_device(latencies._system.device)):
            raise UsageError(
                f"plan needs --tflops and --memory, as those of {latencies.system} are not known"
            )
        if rate is None:
            rate = device.peak_flops * USUAL_UTILISATION
            _note(f"taking --tflops {rate / 1e12:.0f}, which is {USUAL_UTILISATION:.0%} of the device's peak")
        if memory is None:
            memory = device.memory_bytes
            _note(f"taking --memory {format_size(memory).replace(' ', '')}")
    ranking = rank_layouts(
        latencies, model, settings, devices, request.global_batch, rate, memory, request.top
    )
    return [ranking_table(latencies.system, ranking)], {"plan": asdict(ranking)}


def _job(request: Request, latencies: LatencyModel, words: list[str]) -> Outcome:
    request.refuse("a trace", "dtype", "model", "tflops", "memory", "global_batch")
    settings = {_JOB_KEYS.get(key, "a setting for a trace"): text for key, text in as_dict(words[1:]).items()}
    dp = plan_values({"dp": settings["dp"]})["dp"] if "dp" in settings else None
    profile = profile_of(open_trace([Path(words[0])]))
    price = price_job(latencies, profile, dp, request.one_count(), settings.get("group"))
    return [job_price_table(latencies.system, price)], {"job": asdict(price)}


def _check(request: Request, models: list[LatencyModel]) -> Outcome:
    request.refuse("check", "ranks", "dtype", "model", "tflops", "memory", "global_batch")
    shown, saved = [], []
    for model in models:
        points = model._system.points
        suspects, trials = suspects_in(points), hold_outs(model)
        shown += [suspects_table(model.system, len(points), suspects), hold_out_table(trials)]
        rows = [
            {**each.point._asdict(), "expected_seconds": each.expected_seconds, "why": each.why}
            for each in suspects
        ]
        saved.append({"system": model.system, "suspects": rows, "hold_outs": list(map(asdict, trials))})
    return shown, {"checks": saved}


def _note_how_nodes_count(request: Request, model: LatencyModel) -> None:
    """Where the topology's flags do not do what they seem to."""
    points, node = model._system.points, model._largest_node
    if any(not point.nodes and point.ranks > node for point in points):
        _note(
            f"the table records no nodes; rows of more than {node} ranks count as across nodes (--ranks-per-node)"
        )
    if request.nic_gbps and any(point.nodes > 1 if point.nodes else point.ranks > node for point in points):
        _note("--nic-gbps is not used, since the rate across nodes was measured")


def _form_of(request: Request) -> tuple[str, list[str]]:
    first, *rest = request.arguments or [""]
    if folded(first) in ("plan", "check", "step"):
        return folded(first), rest
    if os.path.isdir(first) and not OPERATIONS.find(first):
        return "job", request.arguments
    if os.path.isfile(first) and not OPERATIONS.find(first):
        raise UsageError(f"{quoted(first)} is a file; give a table with --table, and a trace as its folder")
    is_for_a_job = request.model is None and any(word.startswith(("dp=", "group=")) for word in rest)
    if "=" not in first and ("/" in first or (is_for_a_job and not OPERATIONS.find(first))):
        raise UsageError(f"{printable(first)}: there is no such folder")
    has_model = request.model is not None or any("=" in word for word in request.arguments)
    return "step" if has_model else "", request.arguments


def run(request: Request) -> None:
    form, words = _form_of(request)
    if request.tflops is not None and not 1e-6 <= request.tflops <= 1e9:
        raise UsageError("--tflops must be more than 0, such as 400")
    paths = request.tables + list(map(Path, words if form == "check" else []))
    Outputs(request.html, None, None, [], 0).check(paths or [EXAMPLE], request.json, b"shoal-prediction")
    topology = Topology(request.ranks_per_node, request.nics_per_node, request.nic_gbps)
    systems = read_systems(paths or [EXAMPLE])
    if not paths:
        _note(
            "using the example table, from NVIDIA's aiconfigurator (Apache-2.0); give your own with --table"
        )
    if form == "check" and not request.mix:
        models = [LatencyModel(system, topology) for system in matching(systems, request.system)]
    else:
        models = [LatencyModel(choose_system(systems, request.system, request.mix), topology)]
    for model in models:
        _note_how_nodes_count(request, model)
    if form == "check":
        shown, saved = _check(request, models)
    else:
        shown, saved = {"plan": _plan, "step": _step, "job": _job, "": _estimates}[form](
            request, models[0], words
        )
        saved = {"system": models[0].system} | saved
    for table in shown:
        print(as_text(table_lines(table)), end="", flush=True)
    if request.json:
        write_text(
            request.json, json.dumps({"format": "shoal-prediction", "version": 1} | saved, indent=1) + "\n"
        )
    if request.html:
        write_text(request.html, format_prediction(shown, models))
    if any(check["suspects"] for check in saved.get("checks", ())):
        raise typer.Exit(FINDING)
