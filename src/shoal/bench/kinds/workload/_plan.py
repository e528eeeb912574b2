"""Turns a model and its parallel plan into tasks: each distinct call by itself, and then the whole step."""

from collections import Counter
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Annotated

from shoal._names import parse_assignments
from shoal.bench._call_task import CallTask
from shoal.bench._options import Options, argument, option
from shoal.bench._placement import AllRanks
from shoal.bench._step_task import MATMUL_COLUMNS, StepTask, standalone_spec, step_buffer_bytes
from shoal.bench._task import MAX_RANKS, Run
from shoal.bench.kinds.workload._scale_down import scale_down
from shoal.errors import UsageError
from shoal.report import Table
from shoal.units import format_size
from shoal.workloads import Action, Compute, Workload, derive_step, find_model, make_workload, transfers_in


@dataclass(frozen=True, kw_only=True)
class WorkloadTask(StepTask):
    memory_advice = "fewer layers="

    workload: Workload
    stages: list[list[Action]]  # the actions of each pipeline stage

    def actions_of(self, rank: int) -> list[Action]:
        actions = self.stages[rank * len(self.stages) // self.placement.size]
        return [action for action in actions if self.compute or not isinstance(action, Compute)]

    def groups_of(self, rank: int) -> dict[str, list[int]]:
        return {name: group.members(rank) for name, group in self.workload.plan.groups().items()}

    def bytes_per_rank(self) -> int:
        sizes = {name: group.size for name, group in self.workload.plan.groups().items()}
        buffers = max(step_buffer_bytes(actions, sizes, self.device) for actions in self.stages)
        tokens, hidden = self.workload.plan.tokens, self.workload.model.hidden
        matmul_elements = (tokens + MATMUL_COLUMNS) * hidden + tokens * MATMUL_COLUMNS
        return buffers + (4 * matmul_elements if self.compute else 0)

    def dry_run_cells(self) -> tuple[str, str, str, str]:
        return "the whole step", "", "", ""

    def dry_run_tables(self) -> list[Table]:
        """Lists each distinct call, with its count in the pipeline stage that makes it most often."""
        groups = self.workload.plan.groups()
        counts: Counter[tuple[str, str, str, int]] = Counter()
        for actions in self.stages:
            counts |= Counter(
                (call.group, f"{call.operation} {call.reduction}".strip(), call.dtype, call.size_bytes)
                for call in transfers_in(actions)
            )
        rows = [
            [group, name, dtype, groups[group].size, format_size(size), count, format_size(size * count)]
            for (group, name, dtype, size), count in sorted(counts.items())
        ]
        parameters = f"{self.workload.model.parameters / 1e9:.4g} billion parameters"
        title = f"A rank's calls in a step of {self.name} ({parameters})"
        header = ["group", "operation", "dtype", "ranks", "size", "calls", "total"]
        return [Table(title, header, rows, text_columns=3)]


def plan(
    options: Options,
    model: Annotated[
        str, option("--model", "MODEL", "Use a preset such as llama3-8b, or a Hugging Face config.json.")
    ],
    settings: Annotated[
        list[str] | None, argument("[KEY=VALUE]...", "The parallel plan, such as tp=2 dp=4 seq=4096.")
    ] = None,
    compute: Annotated[bool, option("--compute", None, "Run the model's matmuls between the calls.")] = False,
) -> Run:
    """Run the communication of one training or inference step of a model."""
    notes: list[str] = []
    full_size_ranks = None if options.shrink else options.ranks
    workload = make_workload(find_model(model, notes), parse_assignments(settings or []), full_size_ranks)
    fields = options.task_fields(notes, "a workload runs on pytorch only")
    workload = scale_down(workload, options.ranks, notes) if options.shrink else workload
    ranks, groups = workload.plan.ranks, workload.plan.groups()
    if not 2 <= ranks <= MAX_RANKS:
        raise UsageError(f"a workload needs from 2 to {MAX_RANKS} ranks, and dp x tp x pp x cp is {ranks}")
    stages = [derive_step(workload, stage) for stage in range(workload.plan.pp)]
    transfers = tuple(dict.fromkeys(transfer for actions in stages for transfer in transfers_in(actions)))
    if not transfers:
        raise UsageError(f"{workload} has no communication; give it tp, pp or ep")
    run = Run(ranks, options.ranks_per_node, notes=notes, inputs=[Path(model), Path(model, "config.json")])
    calls = {(transfer.group, standalone_spec(transfer)) for transfer in transfers}
    for name, call in sorted(calls, key=lambda pair: (pair[0], astuple(pair[1]))):
        placement = AllRanks(name, ranks // groups[name].size, groups[name])
        run.tasks.append(CallTask(**fields, name=name, placement=placement, call=call, in_dry_run=False))
    fields |= {"name": str(workload), "placement": AllRanks.one_group(ranks), "standalone": transfers}
    matmuls = (workload.plan.tokens, workload.model.hidden, workload.plan.dtype) if compute else None
    run.tasks.append(
        WorkloadTask(**fields, compute=compute, matmuls=matmuls, workload=workload, stages=stages)
    )
    return run
