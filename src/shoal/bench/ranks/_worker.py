"""The main function of a rank's process. One process runs one phase: the tasks that need the same environment."""

import ctypes
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

import shoal.torch  # noqa: F401  (This registers the backend, in case torch has not.)
from shoal.bench._backends import logging_variables
from shoal.bench._memory import check_device_memory, check_host_memory
from shoal.bench._task import Outcome, Run, Task
from shoal.bench.ranks import _environment
from shoal.bench.ranks._context import RankContext, device_choice
from shoal.bench.ranks._control_plane import ControlPlane
from shoal.bench.ranks._driver import Driver
from shoal.bench.ranks._measurer import measure
from shoal.bench.ranks._samples import max_by_key
from shoal.bench.ranks._torch_driver import TorchDriver
from shoal.errors import UsageError
from shoal.results import Environment

Report = Callable[[Environment | list[Outcome]], None]


@dataclass(frozen=True)
class Phase:
    run: Run
    tasks: list[Task]
    open_store: Callable[[], dist.Store]
    master_host: str
    backend_log: Path
    heartbeat: Callable[[], None]


def _capture_backend_log(phase: Phase, rank: int) -> Callable[[], str]:
    """Sends standard output to a file, and returns its reader. Only rank 0 logs, as all use the same algorithm."""
    variables = logging_variables([name for task in phase.tasks for name in task.backends])
    if not (variables and phase.run.extended_logging and rank == 0):
        return lambda: ""
    os.environ.update(variables)
    os.environ.pop("NCCL_DEBUG_FILE", None)
    with phase.backend_log.open("ab") as log:
        os.dup2(log.fileno(), 1)
    reader = phase.backend_log.open(errors="replace")
    reader.seek(0, os.SEEK_END)

    def read() -> str:
        ctypes.CDLL(None).fflush(None)  # NCCL leaves its lines in the C library's buffer.
        return reader.read()

    return read


def _set_variables(phase: Phase, rank: int) -> None:
    os.environ.pop("SHOAL_REPLACE", None)  # Otherwise Shoal would be measured under the name of gloo.
    os.environ.update(phase.tasks[0].variables)
    if per_node := phase.run.ranks_per_node:
        os.environ["SHOAL_HOST_ID"] = f"node{rank // per_node}"
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)


def _check_devices(context: RankContext, run: Run, ranks_on_host: int) -> list[str]:
    """Raises UsageError if a task lacks its GPU or memory on this rank. Returns the names of the rank's devices."""
    where = f"on {context.host_of(context.rank)}"
    tasks = [task for task in run.tasks if not task.placement.skip_reason(context.topology)]
    names = {_environment.processor_name()} if any(task.device == "cpu" for task in tasks) else set()
    check_host_memory(tasks, ranks_on_host, where)
    for task in tasks:
        if task.device == "gpu" and task.placement.members(context.rank, context.topology):
            device = context.device(task)
            names.add(context.driver.device_name(device))
            if device.type != "cpu":
                free, _ = torch.get_device_module(device).mem_get_info(device)
                check_device_memory(task, free, f"on {device} {where}")
    return sorted(names)


def _check_and_describe_job(
    context: RankContext, run: Run, ranks_on_host: int, seconds: float
) -> Environment:
    control, devices, problem = context.control, [], ""
    try:
        devices = _check_devices(context, run, ranks_on_host)
    except UsageError as error:
        problem = str(error)
    if problem := control.all_reduce(problem, lambda one, other: one or other):
        raise UsageError(problem)
    return Environment(
        ranks=control.size,
        nodes=len(context.topology.nodes),
        hosts=context.topology.names,
        devices=control.reduce(devices, lambda one, other: sorted({*one, *other})),
        versions=_environment.versions() if control.rank == 0 else {},
        setup_seconds=control.reduce({"meeting": seconds}, max_by_key),
    )


def run_phase(phase: Phase, rank: int, report: Report) -> None:
    """Rank 0 reports the environment once, and then the outcomes of each task. The others wait while it does."""
    run, first, start = phase.run, phase.tasks[0], time.perf_counter()
    os.dup2(2, 1)  # Sends stdout to stderr, so that what the backends print does not mix with the tables.
    _set_variables(phase, rank)
    read_log, store = _capture_backend_log(phase, rank), phase.open_store()
    control = ControlPlane(store, rank, run.ranks, run.timeout)
    control.set_timeout(2 * run.timeout + 2)  # A backend's own timeout should expire first.
    topology, host_ranks = _environment.find_nodes(control)
    index_on_host = host_ranks.index(rank) if run.ranks_per_node else None
    driver: Driver
    if first.framework == "jax":
        from shoal.bench.ranks._jax_driver import JaxDriver

        device_id, local_index = device_choice(first.placement, rank, topology, index_on_host)
        device_id = local_index if device_id is None else device_id
        driver = JaxDriver(control, first, device_id, phase.master_host, run.timeout)
    else:
        driver = TorchDriver(store, rank, run.ranks, run.timeout)
    context = RankContext(
        control, topology, driver, store, run.timeout, read_log, phase.heartbeat, index_on_host
    )
    if first is run.tasks[0]:
        report(_check_and_describe_job(context, run, len(host_ranks), time.perf_counter() - start))
    for context.task_index, task in enumerate(phase.tasks):
        report(measure(context, task))
        phase.heartbeat()
        control.barrier()
    if paths := _environment.used_paths(control):
        report(Environment(paths=paths))
    driver.close()
    read_log()  # Flushes the log.
    control.barrier()
    control.close()
    if "mpi" in first.backends:
        ctypes.CDLL(None).exit(0)  # An exit handler finalizes MPI, and a forked child would skip it.
