"""Turns a DLComm config into tasks. DLComm sizes one rank's tensor, and a task the whole buffer."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from shoal._algorithms import algorithms_of
from shoal._names import quoted
from shoal.bench._backends import algorithm_variables, describe_algorithms
from shoal.bench._call_task import CallSpec, CallTask
from shoal.bench._options import MAX_SHRUNK_BYTES, Options, argument, is_setting, option
from shoal.bench._task import Run
from shoal.bench.kinds.config._compose import find_config
from shoal.bench.kinds.config._schema import Config, TaskConfig, read_config
from shoal.errors import UsageError
from shoal.ops import COLLECTIVES, ELEMENT_BYTES
from shoal.units import format_size

_SIZED_PER_BLOCK = ("allgather", "gather", "scatter", "alltoall")
_MAX_SHRUNK_ITERATIONS = 20
_NESTED_GROUP_OVERRIDE = re.compile(r"[+~]*\w[\w/-]*=|~\w[\w/-]*$")
_ARGUMENTS_HELP = "The config, and overrides as in Hydra: a.b=value, +a.b=value, ~a.b or group=option."


def _elements(task: TaskConfig) -> int:
    ranks = task.placement.size
    if task.collective in _SIZED_PER_BLOCK:
        return task.count * ranks
    if task.collective in ("alltoallsingle", "alltoallv"):
        return max((2 * task.count + ranks) // (2 * ranks), 1) * ranks  # the nearest multiple of `ranks`
    return max(task.count // ranks, 1) * ranks if task.collective == "reducescatter" else task.count


def _shrink_task(task: TaskConfig, nodes: int, per_node: int, on_shoal: bool) -> tuple[TaskConfig, list[str]]:
    """Returns the smaller task, and a description of each change."""
    old, width = task.placement, ELEMENT_BYTES[task.dtype]
    device_ids = tuple(range(min(len(old.device_ids), per_node)))
    placement = replace(old, nodes=min(old.nodes, nodes), device_ids=device_ids)
    blocks = placement.size if task.collective in _SIZED_PER_BLOCK else 1
    collective = COLLECTIVES.find(task.operation) if on_shoal else None
    lacking = {
        level: name
        for level, name in task.algorithms.items()
        if collective and not algorithms_of(collective, level).find(name)
    }
    new = replace(
        task,
        placement=placement,
        count=min(task.count, MAX_SHRUNK_BYTES // width // blocks),
        iterations=min(task.iterations, _MAX_SHRUNK_ITERATIONS),
        warmup=min(task.warmup, _MAX_SHRUNK_ITERATIONS),
        algorithms={level: name for level, name in task.algorithms.items() if level not in lacking},
    )
    changes = {
        "nodes x ranks": [f"{each.nodes} x {len(each.device_ids)}" for each in (old, placement)],
        "buffer_size": [format_size(each.count * width) for each in (task, new)],
        "iterations": [str(task.iterations), str(new.iterations)],
        "warmup_iterations": [str(task.warmup), str(new.warmup)],
    }
    notes = [f"{what} {before} -> {after}" for what, (before, after) in changes.items() if before != after]
    notes += [
        f"algorithm {name} -> default, as shoal has no such {task.operation}" for name in lacking.values()
    ]
    return new, notes


def _shrink(config: Config, options: Options, run: Run) -> Config:
    """Scales the config down for --shrink, and sets the ranks of `run` to match."""
    target = config.target.on_this_cpu(run.notes)
    nodes = 2 if any(task.placement.nodes > 1 for task in config.tasks) and options.ranks != 1 else 1
    widest = max(len(task.placement.device_ids) for task in config.tasks)
    default_per_node = options.ranks // nodes if options.ranks else min(widest, 4 // nodes)
    per_node = options.ranks_per_node or default_per_node
    run.ranks = options.ranks or nodes * per_node
    run.ranks_per_node = per_node = min(per_node, run.ranks)
    on_shoal = "shoal" in target.backends
    shrunk = [_shrink_task(task, run.ranks // per_node, per_node, on_shoal) for task in config.tasks]
    task_of = {change: task.name for task, changes in shrunk for change in changes}
    for change, count in Counter(change for _, changes in shrunk for change in changes).items():
        run.notes.append(f"shrunk: {change} ({task_of[change] if count == 1 else f'{count} tasks'})")
    return replace(config, target=target, tasks=[task for task, _ in shrunk])


def _call_task(task: TaskConfig, config: Config, options: Options, notes: list[str]) -> CallTask:
    elements, ranks = _elements(task), task.placement.size
    if task.collective not in _SIZED_PER_BLOCK and elements != task.count:
        notes.append(f"{task.name}: {task.count} elements become {elements}, to divide among {ranks} ranks")
    size = elements * ELEMENT_BYTES[task.dtype]
    call = CallSpec(task.operation, task.dtype, size, task.reduction, as_lists=task.collective == "alltoall")
    if problem := call.why_unsupported(config.target.framework):
        raise UsageError(f"{task.where}: {problem}")
    if task.operation == "send_recv" and ranks < 2:
        raise UsageError(f"{task.where}: sendrecv needs groups of 2 ranks or more")
    if ranks == 1:
        notes.append("groups of one rank move no data, and so have no bandwidth")
    variables: dict[str, str] = {}
    for backend in config.target.backends:
        own = algorithm_variables(backend, task.operation, task.algorithms, task.where)
        if task.algorithms and not own:
            asked = " and ".join(dict.fromkeys(task.algorithms.values()))
            notes.append(f"{backend} chooses for itself where the config asks for the algorithm {asked}")
        variables |= own
    requested = describe_algorithms(task.algorithms.get("up"), task.algorithms.get("out"))
    return CallTask(
        **config.target._asdict(),
        name=task.name,
        placement=task.placement,
        iterations=options.iterations or task.iterations,
        warmup=task.warmup if options.warmup is None else options.warmup,
        verify=options.verify(task.verify),
        variables=variables,
        call=call,
        barrier=config.barrier if options.barrier is None else options.barrier,
        from_host=config.from_host and config.target.device == "gpu",
        matmul=task.matmul,
        variant=requested if variables else "",
    )


def _file_and_overrides(words: list[str], folder: Path | None, name: str | None) -> tuple[Path, list[str]]:
    names_no_file = folder or name or all(map(is_setting, words))
    path = find_config(folder or Path(), name or "config") if names_no_file else None
    overrides = []
    for word in words:
        # An override such as server/db=mysql looks like a path, so it must come after the config.
        if is_setting(word) or (path and _NESTED_GROUP_OVERRIDE.match(word)):
            overrides.append(word)
        elif path:
            raise UsageError(
                f"name one config, as a file or by --config-path and --config-name; {quoted(word)} is one too many"
            )
        else:
            path = Path(word)
    return Path(path or ""), overrides


def plan(
    options: Options,
    words: Annotated[list[str] | None, argument("[FILE] [KEY=VALUE]...", _ARGUMENTS_HELP)] = None,
    folder: Annotated[Path | None, option("--config-path", "DIR", "Look for the config here.")] = None,
    name: Annotated[str | None, option("--config-name", "NAME", "Read NAME.yaml. Default: config.")] = None,
) -> Run:
    """Run the tasks of a DLComm config. Flags override what the config says."""
    path, overrides = _file_and_overrides(words or [], folder, name)
    config = read_config(path, overrides)
    config = replace(config, target=options.target(config.target))
    per_node = options.ranks_per_node or max(len(task.placement.device_ids) for task in config.tasks)
    ranks = options.ranks or per_node * max(task.placement.nodes for task in config.tasks)
    run = Run(ranks, options.ranks_per_node, extended_logging=config.extended_logging, inputs=[path])
    run.notes += [
        f"{key} is overridden, but order_of_run does not list it" for key in config.overridden_but_not_run
    ]
    config = _shrink(config, options, run) if options.shrink else config
    try:
        config.target.check()
    except UsageError as error:
        raise UsageError(f"{path}: ccl_backend: {error}") from None
    run.tasks = [_call_task(task, config, options, run.notes) for task in config.tasks]
    run.notes = list(dict.fromkeys(run.notes))
    return run
