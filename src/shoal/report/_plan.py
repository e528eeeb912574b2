"""What a run would do, for --dry-run."""

from collections import Counter
from collections.abc import Iterator

from shoal.bench import CallTask, OnNodes, Placement, Run, ScanTask, StepTask, Task, bytes_per_rank, steps_of
from shoal.report._tables import Table
from shoal.report._terminal import table_lines
from shoal.units import format_size
from shoal.workloads import Transfer, transfers_in


def _groups(placement: Placement) -> str:
    groups = f"{placement.groups} x {placement.size} ranks"
    return f"{groups} {placement.name}" if isinstance(placement, OnNodes) else groups


def _row(task: Task, phase: int) -> list[str]:
    traffic = task.traffic if isinstance(task, CallTask | ScanTask) else None
    moves = traffic and traffic.operation != "barrier"
    return [
        "the whole step" if isinstance(task, StepTask) else task.name,
        f"{traffic.operation} {traffic.reduction}".strip() if traffic else "",
        traffic.dtype if traffic and moves else "",
        _groups(task.placement),
        " ".join(f"{name}={value}" for name, value in task.variables.items()),
        format_size(traffic.size_bytes) if traffic and moves else "",
        str(task.iterations or "auto"),
        format_size(bytes_per_rank(task)),
        "on" if task.verify else "off",
        str(phase or ""),
    ]


def _calls_table(task: StepTask) -> Table:
    """Each kind of call, and how often the stage that makes it most does."""
    groups = task.workload.plan.groups()
    counts: Counter[tuple[str, str, str, int]] = Counter()
    for step in steps_of(task.workload):
        counts |= Counter(map(_kind, transfers_in(step)))
    rows = [
        [*kind[:3], str(groups[kind[0]].size), format_size(kind[3]), str(count), format_size(kind[3] * count)]
        for kind, count in sorted(counts.items())
    ]
    parameters = f"{task.workload.model.parameters / 1e9:.4g} billion parameters"
    title = f"A rank's calls in a step of {task.name} ({parameters})"
    return Table(title, ["group", "operation", "dtype", "ranks", "size", "calls", "total"], rows, 3)


def _kind(transfer: Transfer) -> tuple[str, str, str, int]:
    return (
        transfer.group,
        f"{transfer.operation} {transfer.reduction}".strip(),
        transfer.dtype,
        transfer.size_bytes,
    )


def plan_lines(run: Run) -> Iterator[str]:
    first, phases = run.tasks[0], run.phases()
    rows = [
        _row(task, number if len(phases) > 1 else 0)
        for number, tasks in enumerate(phases, 1)
        for task in tasks
        if isinstance(task, StepTask)
        or not isinstance(run.tasks[-1], StepTask)  # A step lists its own calls.
    ]
    shapes = [
        (task.placement.nodes, len(task.placement.device_ids))
        for task in run.tasks
        if isinstance(task.placement, OnNodes)
    ]
    nodes, per_node = map(max, zip(*shapes, strict=True)) if shapes else (0, 0)
    ranks = f"{nodes * per_node} ranks ({nodes} nodes x {per_node})" if shapes else f"{run.ranks} ranks"
    target = f"{first.framework}, {' and '.join(first.backends)}, {first.device}"
    title = f"{len(rows)} task{'s' * (len(rows) > 1)} for {ranks}: {target}"
    header = [
        "task",
        "operation",
        "dtype",
        "groups",
        "variables",
        "size",
        "iterations",
        "memory\nper rank",
        "check",
        "process",
    ]
    yield from table_lines(Table(title, header, rows, 5))
    for task in run.tasks:
        if isinstance(task, StepTask):
            yield from table_lines(_calls_table(task))
