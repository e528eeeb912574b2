"""Turns a DLComm config into tasks. Its sizes are converted here: it counts one rank's tensor."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from shoal._algorithms import algorithms_of
from shoal.bench import _shrink
from shoal.bench._libraries import algorithm_variables, check_target, describe_choice, only_for_gpus
from shoal.bench._options import Options
from shoal.bench._tasks import CallTask, Run, Traffic
from shoal.bench.config._schema import Config, Entry, read_config
from shoal.errors import UsageError
from shoal.ops import COLLECTIVES, ELEMENT_BYTES
from shoal.units import format_size

_COUNTS_ONE_BLOCK = ("allgather", "gather", "scatter", "alltoall")


def _elements(entry: Entry) -> int:
    ranks = entry.placement.size
    if entry.collective in _COUNTS_ONE_BLOCK:
        return entry.count * ranks
    if entry.collective in ("alltoallsingle", "alltoallv"):
        return max((2 * entry.count + ranks) // (2 * ranks), 1) * ranks
    return max(entry.count // ranks, 1) * ranks if entry.collective == "reducescatter" else entry.count


def _shrunk(entry: Entry, nodes: int, per_node: int, backends: Sequence[str]) -> tuple[Entry, list[str]]:
    old = entry.placement
    placement = replace(
        old, nodes=min(old.nodes, nodes), device_ids=tuple(range(min(len(old.device_ids), per_node)))
    )
    width = ELEMENT_BYTES[entry.dtype]
    blocks = placement.size if entry.collective in _COUNTS_ONE_BLOCK else 1
    operation = COLLECTIVES.find(entry.operation) if "shoal" in backends else None
    new = replace(
        entry,
        placement=placement,
        count=min(entry.count, _shrink.MAX_BYTES // width // blocks),
        iterations=min(entry.iterations, _shrink.MAX_ITERATIONS),
        warmup=min(entry.warmup, _shrink.MAX_ITERATIONS),
        wishes={
            level: wish
            for level, wish in entry.wishes.items()
            if not operation or algorithms_of(operation, level).find(wish)
        },
    )
    changes = {
        "nodes x ranks": (
            f"{old.nodes} x {len(old.device_ids)}",
            f"{placement.nodes} x {len(placement.device_ids)}",
        ),
        "buffer_size": (format_size(entry.count * width), format_size(new.count * width)),
        "iterations": (entry.iterations, new.iterations),
        "warmup_iterations": (entry.warmup, new.warmup),
    }
    notes = [f"{what} {before} -> {after}" for what, (before, after) in changes.items() if before != after]
    lost = [
        f"algorithm {wish} -> default, as shoal has no such {entry.operation}"
        for level, wish in entry.wishes.items()
        if level not in new.wishes
    ]
    return new, notes + lost


def _shrink_entries(entries: list[Entry], options: Options, backends: Sequence[str], run: Run) -> list[Entry]:
    wants_nodes = max(entry.placement.nodes for entry in entries) > 1
    wants_ranks = max(len(entry.placement.device_ids) for entry in entries)
    nodes = 2 if wants_nodes and options.ranks != 1 else 1
    per_node = options.ranks_per_node or (
        options.ranks // nodes if options.ranks else min(wants_ranks, 4 // nodes)
    )
    run.ranks = options.ranks or nodes * per_node
    run.ranks_per_node = per_node = min(per_node, run.ranks)
    pairs = [_shrunk(entry, run.ranks // per_node, per_node, backends) for entry in entries]
    for change, count in Counter(change for _, changes in pairs for change in changes).items():
        whom = (
            next(entry.name for entry, changes in pairs if change in changes)
            if count == 1
            else f"{count} tasks"
        )
        run.notes.append(f"shrunk: {change} ({whom})")
    return [entry for entry, _ in pairs]


def _task(
    entry: Entry, config: Config, backends: tuple[str, ...], options: Options, notes: list[str]
) -> CallTask:
    elements = _elements(entry)
    if entry.collective not in _COUNTS_ONE_BLOCK and elements != entry.count:
        notes.append(
            f"{entry.name}: {entry.count} elements become {elements}, to divide among {entry.placement.size} ranks"
        )
    size = elements * ELEMENT_BYTES[entry.dtype]
    traffic = Traffic(
        entry.operation, entry.dtype, size, entry.reduction, as_lists=entry.collective == "alltoall"
    )
    if problem := traffic.why_not(config.framework):
        raise UsageError(f"{entry.where}: {problem}")
    if entry.operation == "send_recv" and entry.placement.size < 2:
        raise UsageError(f"{entry.where}: sendrecv needs groups of 2 ranks or more")
    if entry.placement.size == 1:
        notes.append("groups of one rank move no data, and so have no bandwidth")
    variables: dict[str, str] = {}
    for backend in backends:
        own = algorithm_variables(backend, entry.operation, entry.wishes, entry.where)
        if entry.wishes and not own:
            asked = " and ".join(dict.fromkeys(entry.wishes.values()))
            notes.append(f"{backend} chooses for itself where the config asks for the algorithm {asked}")
        variables |= own
    return CallTask(
        name=entry.name,
        backends=backends,
        framework=config.framework,
        device=config.device,
        placement=entry.placement,
        iterations=options.iterations or entry.iterations,
        warmup=entry.warmup if options.warmup is None else options.warmup,
        verify=entry.verify if options.verify is None else options.verify,
        variables=variables,
        traffic=traffic,
        barrier=config.barrier if options.barrier is None else options.barrier,
        from_host=config.from_host and config.device == "gpu",
        matmul=entry.matmul,
        variant=describe_choice(entry.wishes.get("up", "default"), entry.wishes.get("out", "default"))
        if variables
        else "",
    )


def plan_config(path: Path, overrides: Sequence[str], options: Options) -> Run:
    config = read_config(path, overrides)
    backends, entries = options.backends(config.backend), config.entries
    framework = options.framework_or(config.framework)
    device = options.device_or("gpu" if any(map(only_for_gpus, options.backends())) else config.device)
    per_node = options.ranks_per_node or max(len(entry.placement.device_ids) for entry in entries)
    ranks = options.ranks or per_node * max(entry.placement.nodes for entry in entries)
    run = Run([], ranks, options.ranks_per_node, extended_logging=config.extended_logging)
    run.notes += [
        f"{name} is overridden, but order_of_run does not list it" for name in config.idle_overrides
    ]
    if options.shrink:
        framework, backends, device = _shrink.shrink_target(framework, backends, device, run.notes)
        entries = _shrink_entries(entries, options, backends, run)
    try:
        check_target(framework, backends, device)
    except UsageError as error:
        raise UsageError(f"{path}: ccl_backend: {error}") from None
    config = replace(config, framework=framework, device=device)
    run.tasks = [_task(entry, config, backends, options, run.notes) for entry in entries]
    run.notes = list(dict.fromkeys(run.notes))
    return run
