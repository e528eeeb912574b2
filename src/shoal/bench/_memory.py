"""Refuses tasks whose buffers would not fit into the free memory of a host or a GPU."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from shoal.bench._task import Task
from shoal.errors import UsageError
from shoal.units import format_size


def _free_host_bytes() -> int:
    """The host's available memory, or the limit of this process's cgroup if that is lower."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents) if controllers in ("", "memory") else ():
                with suppress(OSError, ValueError):  # The file may be absent, or say "max".
                    name = "memory.limit_in_bytes" if controllers else "memory.max"
                    free = min(free, int(Path("/sys/fs/cgroup", controllers, group, name).read_text()))
    return int(free)


def _too_large(task: Task, need: str, free: int, where: str) -> UsageError:
    return UsageError(
        f"{task} needs {need} of memory, and {format_size(free)} is free {where}; "
        f"try {task.memory_advice}, fewer ranks or --shrink"
    )


def check_host_memory(tasks: Sequence[Task], ranks: int, where: str, process_bytes: int = 0) -> None:
    """`ranks` is the number of ranks on this host, each of which needs `process_bytes` besides its buffers."""
    free = _free_host_bytes()
    for task in tasks:
        on_host = task.device == "cpu" or task.framework == "jax" or task.from_host
        busy = min(ranks, task.placement.size * task.placement.groups)
        if (need := on_host * busy * task.bytes_per_rank() + ranks * process_bytes) > free:
            raise _too_large(task, f"{format_size(need)} ({ranks} ranks)", free, where)


def check_device_memory(task: Task, free: int, where: str) -> None:
    if (need := task.bytes_per_rank()) > free:
        raise _too_large(task, format_size(need), free, where)
