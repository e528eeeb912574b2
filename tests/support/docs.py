"""Runs the shell commands that the manual shows."""

import os
import sys
from pathlib import Path

from support.commands import run


def in_a_shell(commands, folder, code=0):
    """Runs them in bash, with this Python's programs on PATH, and checks the exit code.

    torchrun is told to pick a free port on loopback, so that several tests can launch jobs at once.
    """
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    on_any_port = {"PET_STANDALONE": "1", "PET_LOCAL_ADDR": "127.0.0.1"}
    end_background_jobs = "trap 'kill $(jobs -p) 2>/dev/null || true' EXIT"
    script = f"{end_background_jobs}\n{commands}"
    result = run(["bash", "-euc", script], timeout=200, cwd=folder, PATH=path, **on_any_port)
    assert result.returncode == code, f"{commands}\n{result.stdout}{result.stderr}"
    return result
