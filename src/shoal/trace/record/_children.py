"""Records how the ranks that this process started have ended, since only a parent learns of a fatal signal."""

import functools
import glob
import json
import os
import socket
import subprocess
import time
from contextlib import suppress
from multiprocessing import popen_fork
from typing import Any

from shoal.trace.record._at_exit import reserve_last_exit_handler


def note_exit(folder: str, pid: int, code: int, rank_and_restart: tuple[int, int] | None = None) -> None:
    """`rank_and_restart` identifies a rank that may have ended before it started its trace."""
    process, note = f"-{socket.gethostname()}-{pid}", {"code": code, "time_ns": time.time_ns()}
    with suppress(OSError):
        if found := glob.glob(os.path.join(glob.escape(folder), f"rank*{glob.escape(process)}.*.calls")):
            stem = found[0].rsplit(".", 2)[0]
        elif rank_and_restart:
            os.makedirs(folder, exist_ok=True)
            rank, note["restart"] = rank_and_restart
            stem = os.path.join(folder, f"rank{rank}{process}")
        else:
            return
        with open(f"{stem}.exit", "w") as file:
            json.dump(note, file)


def _tag_processes_with_ranks() -> None:
    original = subprocess.Popen.__init__

    @functools.wraps(original)
    def start(process: Any, *arguments: Any, **named: Any) -> None:
        with suppress(Exception):
            if (given := named["env"])["RANK"] != os.environ.get("RANK"):
                process._shoal_rank = int(given["RANK"]), int(given.get("TORCHELASTIC_RESTART_COUNT", 0))
        original(process, *arguments, **named)

    subprocess.Popen.__init__ = start  # type: ignore[assignment, method-assign]


@functools.cache
def trace_child_exits(folder: str) -> None:
    def noting_exits(original: Any) -> Any:
        def method(process: Any, *arguments: Any, **named: Any) -> Any:
            was_running = process.returncode is None
            result = original(process, *arguments, **named)
            if was_running and process.returncode is not None:
                with suppress(Exception):
                    note_exit(folder, process.pid, process.returncode, getattr(process, "_shoal_rank", None))
            return result

        return method

    reserve_last_exit_handler()  # No other part of the recorder runs as early as `import torch`.
    _tag_processes_with_ranks()
    for owner, name in ((subprocess.Popen, "_handle_exitstatus"), (popen_fork.Popen, "poll")):
        if hasattr(owner, name):
            setattr(owner, name, noting_exits(getattr(owner, name)))
