"""The life of one rank's process, for tasks that can share one."""

import ctypes
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

import shoal.torch  # noqa: F401  (in case torch does not load it)
from shoal.bench._libraries import logging_variables
from shoal.bench._memory import check_device_memory, check_host_memory
from shoal.bench._tasks import CallTask, ExpertTask, Outcome, ProgramTask, Run, ScanTask, Task, TransferTask
from shoal.bench.ranks import _survey
from shoal.bench.ranks._calls import measure_calls
from shoal.bench.ranks._control import Control
from shoal.bench.ranks._driver import Driver
from shoal.bench.ranks._experts import measure_experts
from shoal.bench.ranks._scan import scan_pairs
from shoal.bench.ranks._session import Session, device_choice
from shoal.bench.ranks._steps import measure_step
from shoal.bench.ranks._tally import highest
from shoal.bench.ranks._torch_driver import TorchDriver
from shoal.bench.ranks._transfers import measure_transfers
from shoal.errors import UsageError
from shoal.results import Environment

Report = Callable[[Environment | list[Outcome]], None]


@dataclass(frozen=True)
class Assignment:
    run: Run
    tasks: list[Task]
    rank: int
    open_store: Callable[[], dist.Store]
    first_host: str
    library_log: Path
    show_life: Callable[[], None]


def _follow_library_log(assignment: Assignment) -> Callable[[], str]:
    """Only rank 0 logs: the libraries choose alike on all, and print to standard output."""
    variables = logging_variables([name for task in assignment.tasks for name in task.backends])
    if not (variables and assignment.run.extended_logging and assignment.rank == 0):
        return str
    os.environ.update(variables)
    os.environ.pop("NCCL_DEBUG_FILE", None)
    with assignment.library_log.open("ab") as log:
        os.dup2(log.fileno(), 1)
    reader = assignment.library_log.open(errors="replace")
    reader.seek(0, os.SEEK_END)

    def read() -> str:
        ctypes.CDLL(None).fflush(None)  # NCCL leaves its lines in C's buffer.
        return reader.read()

    return read


def _set_variables(assignment: Assignment) -> None:
    os.environ.pop("SHOAL_REPLACE", None)  # gloo must be gloo
    os.environ.update(assignment.tasks[0].variables)
    if per_node := assignment.run.ranks_per_node:
        os.environ["SHOAL_HOST_ID"] = f"node{assignment.rank // per_node}"
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)


def _refusal(session: Session, run: Run, neighbours: int) -> tuple[str, list[str]]:
    """Why the run cannot fit here, if so; and this rank's device."""
    where = f"on {session.host_of(session.rank)}"
    tasks = [task for task in run.tasks if not task.placement.shortfall(session.topology)]
    devices = {_survey.processor_name()} if any(task.device == "cpu" for task in tasks) else set()
    try:
        check_host_memory(tasks, neighbours, where)
        for task in tasks:
            if task.device == "gpu" and task.placement.members(session.rank, session.topology):
                device = session.device(task, task.placement)
                devices.add(session.driver.device_name(device))
                if device.type != "cpu":
                    check_device_memory(
                        task, torch.get_device_module(device).mem_get_info(device)[0], f"on {device} {where}"
                    )
    except UsageError as error:
        return str(error), []
    return "", sorted(devices)


def _survey_job(session: Session, run: Run, neighbours: int, seconds: dict[str, float]) -> Environment:
    control = session.control
    refusal, devices = _refusal(session, run, neighbours)
    if refusal := control.agree(refusal, lambda one, other: one or other):
        raise UsageError(refusal)
    return Environment(
        ranks=control.size,
        nodes=len(session.topology.nodes),
        hosts=session.topology.names,
        devices=control.gather(devices, lambda one, other: sorted({*one, *other})),
        versions=_survey.versions() if control.rank == 0 else {},
        setup_seconds=control.gather(seconds, highest),
    )


def _execute(session: Session, task: Task) -> list[Outcome]:
    if shortfall := task.placement.shortfall(session.topology):
        return [task.outcome(backend, "skipped", shortfall) for backend in task.backends]
    if isinstance(task, ProgramTask):
        return measure_step(session, task)
    if isinstance(task, ScanTask):
        return scan_pairs(session, task)
    if isinstance(task, ExpertTask):
        return measure_experts(session, task)
    if isinstance(task, TransferTask):
        return measure_transfers(session, task)
    assert isinstance(task, CallTask)
    return measure_calls(session, task)


def work(assignment: Assignment, report: Report) -> None:
    """Rank 0 reports the environment once, and then each task. The others wait meanwhile."""
    run, rank, first = assignment.run, assignment.rank, assignment.tasks[0]
    start = time.perf_counter()
    os.dup2(2, 1)  # What libraries print stays out of the tables.
    _set_variables(assignment)
    new_library_output = _follow_library_log(assignment)
    store = assignment.open_store()
    control = Control(store, rank, run.ranks, run.timeout)
    control.be_patient(2 * run.timeout + 2)  # A backend's own timeout should come first.
    topology, neighbours = _survey.find_nodes(control)
    index_on_host = neighbours.index(rank) if run.ranks_per_node else None
    driver: Driver
    if first.framework == "jax":
        from shoal.bench.ranks._jax_driver import JaxDriver

        device_id, place = device_choice(first.placement, rank, topology, index_on_host)
        device_id = place if device_id is None else device_id
        driver = JaxDriver(control, first, device_id, assignment.first_host, run.timeout)
    else:
        driver = TorchDriver(store, rank, run.ranks, run.timeout)
    session = Session(
        control, topology, driver, store, run.timeout, new_library_output, assignment.show_life, index_on_host
    )
    if first is run.tasks[0]:
        report(_survey_job(session, run, len(neighbours), {"meeting": time.perf_counter() - start}))
    for session.serial, task in enumerate(assignment.tasks):
        report(_execute(session, task))
        assignment.show_life()
        control.any(False)
    if paths := _survey.busy_paths(control):
        report(Environment(paths=paths))
    driver.close()
    new_library_output()
    control.any(False)
    control.close()
