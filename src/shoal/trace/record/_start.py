"""Starts recording when the process makes its first group, if SHOAL_TRACE names a folder by then."""

import functools
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shoal.torch import HAS_PYTHON_BACKENDS, arguments_of, observe_fast_paths, patch_function
from shoal.trace._format import FORMAT, VERSION
from shoal.trace.record._fast_paths import fast_path_recorder
from shoal.trace.record._groups import Groups, trace_store
from shoal.trace.record._heartbeat import Heartbeat
from shoal.trace.record._hooks import trace_dispatcher
from shoal.trace.record._recorder import Recorder
from shoal.trace.record._threads import trace_thread_order
from shoal.trace.record._waits import trace_waits
from shoal.trace.record._writer import warn_tracing_stopped

_RUN_IDS = ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "PBS_JOBID", "MASTER_PORT")


def _header(rank: int, size: int) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "rank": rank,
        "size": size,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "parent": os.getppid(),
        "started_ns": time.time_ns(),
        "run": "/".join(os.environ.get(name, "") for name in _RUN_IDS),
        "restart": int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)),
    }


def _start(folder: str, rank: int, size: int) -> Groups:
    Path(folder).mkdir(parents=True, exist_ok=True)
    stem = Path(folder, f"rank{rank}-{socket.gethostname()}-{os.getpid()}").absolute()
    recorder = Recorder(stem, _header(rank, size))
    # A forked child must not write to the mapped file that it shares with its parent.
    os.register_at_fork(after_in_child=lambda: setattr(recorder, "is_on", False))
    groups = Groups(recorder, rank, size)
    Heartbeat(recorder)
    trace_thread_order()
    trace_store(recorder)
    if HAS_PYTHON_BACKENDS:  # These versions also have hooks on groups.
        trace_dispatcher(recorder)
    else:
        from shoal.trace.record.legacy import trace_groups

        trace_groups(recorder)
    observe_fast_paths(fast_path_recorder(recorder))
    trace_waits(recorder)
    patch_function("destroy_process_group", groups.destroy)
    patch_function("monitored_barrier", groups.monitored_barrier)
    patch_function("batch_isend_irecv", groups.batch)
    patch_function("split_group", groups.split)
    return groups


# This gets its only entry when the first group is created. The entry is None if the recorder failed to start.
_groups: list[Groups | None] = []


def create_group(folder: str, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Calls `original`, which is torch's `_new_process_group_helper`, and records the new group."""
    given, create = arguments_of(original, arguments, named), functools.partial(original, *arguments, **named)
    if "fake" in str(given.get("backend")):
        return create()
    if not _groups:
        try:
            _groups.append(_start(folder, given["group_rank"], given["group_size"]))
        except Exception as error:
            _groups.append(None)
            warn_tracing_stopped(error)
    return _groups[0].create(given, create) if _groups[0] else create()
