"""Notes how the ranks that this process has started came to an end. Only a parent learns of a signal."""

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

from shoal.trace.record._last_words import reserve_the_last_word


def note_exit(folder: str, pid: int, code: int, place: tuple[int, int] | None = None) -> None:
    """`place` is the rank and the restart count, for a rank that may have ended before it began its trace."""
    process, note = f"-{socket.gethostname()}-{pid}", {"code": code, "time_ns": time.time_ns()}
    with suppress(OSError):
        if found := glob.glob(os.path.join(glob.escape(folder), f"rank*{glob.escape(process)}.*.calls")):
            stem = found[0].rsplit(".", 2)[0]
        elif place:
            os.makedirs(folder, exist_ok=True)
            stem, note["restart"] = os.path.join(folder, f"rank{place[0]}{process}"), place[1]
        else:
            return
        with open(f"{stem}.exit", "w") as file:
            json.dump(note, file)


def _remember_ranks() -> None:
    original = subprocess.Popen.__init__

    @functools.wraps(original)
    def start(process: Any, *arguments: Any, **named: Any) -> None:
        with suppress(Exception):
            if (given := named["env"])["RANK"] != os.environ.get("RANK"):
                process._shoal_place = int(given["RANK"]), int(given.get("TORCHELASTIC_RESTART_COUNT", 0))
        original(process, *arguments, **named)

    subprocess.Popen.__init__ = start  # type: ignore[assignment, method-assign]


@functools.cache
def follow_children(folder: str) -> None:
    def noting(original: Any) -> Any:
        def method(process: Any, *arguments: Any, **named: Any) -> Any:
            was_running = process.returncode is None
            result = original(process, *arguments, **named)
            if was_running and process.returncode is not None:
                with suppress(Exception):
                    note_exit(folder, process.pid, process.returncode, getattr(process, "_shoal_place", None))
            return result

        return method

    reserve_the_last_word()  # Nothing else of the recorder runs as early as torch's import.
    _remember_ranks()
    for owner, name in ((subprocess.Popen, "_handle_exitstatus"), (popen_fork.Popen, "poll")):
        if hasattr(owner, name):
            setattr(owner, name, noting(getattr(owner, name)))
