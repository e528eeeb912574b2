"""How much memory a task takes on a rank, and how much there is."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from shoal.bench._tasks import CallTask, ExpertTask, ReplayTask, ScanTask, StepTask, Task, Traffic
from shoal.bench._workload import MATMUL_COLUMNS, steps_of, traffic_of
from shoal.errors import UsageError
from shoal.ops import TABLE
from shoal.units import MIB, format_size
from shoal.workloads import Action, Start, Transfer, Wait, transfers_in

MAX_CALLS_IN_A_ROUND = 32
# Of the process, besides what it shares with the others of its host.
PROCESS_BYTES = 96 * MIB
_ROUND_BYTES = {"cpu": 8 * MIB, "gpu": 256 * MIB}


def buffers_in_turn(size_bytes: int, device: str) -> int:
    return min(max(_ROUND_BYTES[device] // max(size_bytes, 1), 1), MAX_CALLS_IN_A_ROUND)


def calls_in_a_round(task: CallTask) -> int:
    """A checked call needs buffers of its own, so large ones cannot run back to back."""
    if task.barrier:
        return 1
    fitting = buffers_in_turn(task.traffic.size_bytes, task.device)
    if isinstance(task, ExpertTask):  # Their results are kept until they have been checked.
        fitting = min(fitting, 4)
    elif not task.verify:
        fitting = MAX_CALLS_IN_A_ROUND
    return min(fitting, task.iterations or fitting)


def buffer_bytes(traffic: Traffic, ranks: int) -> int:
    """On the rank that needs most."""
    size = traffic.size_bytes
    if traffic.operation == "send_recv":
        return size * (len(traffic.send_to) + len(traffic.receive_from))
    buffers = TABLE[traffic.operation].buffers if traffic.operation in TABLE else "in_place"
    if buffers in ("gather", "scatter"):
        return size + size // ranks
    # The last rank of an all_to_all_v receives twice as much as it sends.
    return size * (3 if traffic.operation == "all_to_all_v" else 2 if buffers == "exchange" else 1)


def _most_at_once(actions: list[Action]) -> Counter[Transfer]:
    running: Counter[Transfer] = Counter()
    most: Counter[Transfer] = Counter()
    for action in actions:
        if isinstance(action, Wait):
            running[action.start.transfer] -= 1
        elif isinstance(action, Start | Transfer):
            transfer = action.transfer if isinstance(action, Start) else action
            most[transfer] = max(most[transfer], running[transfer] + 1)
            running[transfer] += isinstance(action, Start)
    return most


def _program_bytes(actions: list[Action], ranks_of: Mapping[str, int], device: str) -> int:
    calls = Counter(transfers_in(actions))
    return sum(
        min(count + buffers_in_turn(transfer.size_bytes, device) - 1, calls[transfer])
        * buffer_bytes(traffic_of(transfer), ranks_of[transfer.group])
        for transfer, count in _most_at_once(actions).items()
    )


def _step_bytes(task: StepTask) -> int:
    plan, hidden = task.workload.plan, task.workload.model.hidden
    ranks_of = {name: group.size for name, group in plan.groups().items()}
    matmul = (
        4 * ((plan.tokens + MATMUL_COLUMNS) * hidden + plan.tokens * MATMUL_COLUMNS) if task.compute else 0
    )
    return matmul + max(_program_bytes(step, ranks_of, task.device) for step in steps_of(task.workload))


def _expert_bytes(task: ExpertTask) -> int:
    """The rows of a call on the busiest rank, of which several sets are alive, on every backend."""
    ranks = task.placement.size
    copies = min(task.top_k, ranks) if task.mode == "throughput" else task.top_k
    busiest = min(ranks, 4) if task.routing == "skewed" else 1
    return task.traffic.size_bytes * copies * busiest * (2 + calls_in_a_round(task)) * len(task.backends)


def bytes_per_rank(task: Task) -> int:
    """The buffers. A library's own scratch memory is not known."""
    if isinstance(task, StepTask):
        return _step_bytes(task)
    if isinstance(task, ReplayTask):
        ranks_of = {name: len(members) for name, members in task.groups.items()}
        return max(_program_bytes(program, ranks_of, task.device) for program in task.programs)
    if isinstance(task, ScanTask):
        return buffer_bytes(task.traffic, 2) * scan_calls(task)
    if isinstance(task, ExpertTask):
        return _expert_bytes(task)
    assert isinstance(task, CallTask)
    copies = calls_in_a_round(task) if task.verify else 1
    # JAX has arrays of its own, and its results are never in place.
    return buffer_bytes(task.traffic, task.placement.size) * copies * (4 if task.framework == "jax" else 1)


def scan_calls(task: ScanTask) -> int:
    return min(task.iterations or 5, MAX_CALLS_IN_A_ROUND)


def free_host_bytes() -> int:
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents) if controllers in ("", "memory") else ():
                with suppress(OSError, ValueError):  # "max", or no such file
                    name = "memory.limit_in_bytes" if controllers else "memory.max"
                    free = min(free, int(Path("/sys/fs/cgroup", controllers, group, name).read_text()))
    return int(free)


def _refusal(task: Task, need: str, free: int, where: str) -> UsageError:
    remedy = "fewer layers=, " if isinstance(task, StepTask) else "a smaller size, "
    return UsageError(
        f"{task} needs {need} of memory, and {format_size(free)} is free {where}; "
        f"try {remedy}fewer ranks or --shrink"
    )


def check_host_memory(tasks: Sequence[Task], ranks: int, where: str, process_bytes: int = 0) -> None:
    """For the `ranks` that share this host."""
    free = free_host_bytes()
    for task in tasks:
        on_host = task.device == "cpu" or task.framework == "jax" or getattr(task, "from_host", False)
        busy = min(ranks, task.placement.size * task.placement.groups)
        if (need := on_host * busy * bytes_per_rank(task) + ranks * process_bytes) > free:
            raise _refusal(task, f"{format_size(need)} ({ranks} ranks)", free, where)


def check_device_memory(task: Task, free: int, where: str) -> None:
    if (need := bytes_per_rank(task)) > free:
        raise _refusal(task, format_size(need), free, where)
