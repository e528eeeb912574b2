"""Turns a model and its plan into tasks: each kind of call by itself, and then the whole step."""

from collections.abc import Mapping
from dataclasses import astuple, replace
from functools import lru_cache

from shoal.bench._libraries import check_target
from shoal.bench._options import Options
from shoal.bench._placement import AllRanks
from shoal.bench._shrink import shrink_target, shrink_workload
from shoal.bench._tasks import MAX_RANKS, CallTask, Run, StepTask, Task, Traffic
from shoal.errors import UsageError
from shoal.workloads import Action, Transfer, Workload, derive_step, find_model, make_workload, transfers_in

MATMUL_COLUMNS = 1024


@lru_cache(maxsize=1)
def steps_of(workload: Workload) -> list[list[Action]]:
    """By pipeline stage."""
    return [derive_step(workload, stage) for stage in range(workload.plan.pp)]


def traffic_of(transfer: Transfer) -> Traffic:
    return Traffic(
        transfer.operation,
        transfer.dtype,
        transfer.size_bytes,
        transfer.reduction,
        transfer.root,
        tag=transfer.tag,
        send_to=transfer.send_to,
        receive_from=transfer.receive_from,
    )


def by_itself(transfer: Transfer) -> Traffic:
    """A send is measured as a shift round its group, in which every rank takes part."""
    return replace(traffic_of(transfer), send_to=(1,), receive_from=(-1,))


def plan_workload(model: str, settings: Mapping[str, str], options: Options, compute: bool) -> Run:
    framework, backends, device = options.target()
    if framework != "pytorch":
        raise UsageError("a workload runs on pytorch only")
    notes: list[str] = []
    workload = make_workload(find_model(model, notes), settings, None if options.shrink else options.ranks)
    if options.shrink:
        framework, backends, device = shrink_target(framework, backends, device, notes)
        workload = shrink_workload(workload, options.ranks, notes)
    check_target(framework, backends, device)
    plan = workload.plan
    if not 2 <= plan.ranks <= MAX_RANKS:
        raise UsageError(
            f"a workload needs from 2 to {MAX_RANKS} ranks, and dp x tp x pp x cp is {plan.ranks}"
        )
    placements = {
        name: AllRanks(name, plan.ranks // group.size, group) for name, group in plan.groups().items()
    }
    transfers = dict.fromkeys(transfer for step in steps_of(workload) for transfer in transfers_in(step))
    if not transfers:
        raise UsageError(f"{workload} has no communication; give it tp, pp or ep")
    common = Task(
        name=str(workload),
        backends=backends,
        device=device,
        placement=AllRanks.together(plan.ranks),
        **options.timing,
    )
    kinds = dict.fromkeys((transfer.group, by_itself(transfer)) for transfer in transfers)
    tasks: list[Task] = []
    for group, traffic in sorted(kinds, key=lambda kind: (kind[0], astuple(kind[1]))):
        of_group = replace(common, name=group, placement=placements[group])
        tasks.append(CallTask(**vars(of_group), traffic=traffic, barrier=bool(options.barrier)))
    tasks.append(StepTask(**vars(common), workload=workload, compute=compute))
    return Run(tasks, plan.ranks, options.ranks_per_node, notes=notes)
