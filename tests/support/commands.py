"""Runs whole programs, for what depends on how a process starts or ends."""

import os
import shutil
import socket
import subprocess
import sys
import textwrap
from contextlib import suppress

import psutil
import pytest

SHOAL = [sys.executable, "-m", "shoal"]


def torchrun(ranks):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return [*launcher, f"--nproc-per-node={ranks}"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run_together(commands, environments, timeout=120, cwd=None):
    processes = [
        subprocess.Popen(
            command,
            env=os.environ | environment,
            cwd=cwd,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        for command, environment in zip(commands, environments, strict=True)
    ]
    try:
        outputs = [process.communicate(timeout=timeout) for process in processes]
    finally:
        for process in processes:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
                process.kill()
                process.wait()
    return [
        subprocess.CompletedProcess(process.args, process.returncode, *output)
        for process, output in zip(processes, outputs, strict=True)
    ]


def run(command, timeout=120, cwd=None, **environment):
    return run_together([command], [environment], timeout, cwd)[0]


def python(code):
    return [sys.executable, "-c", textwrap.dedent(code)]


def launched(command, ranks, prefixes=None, each=None, **environment):
    """As a launcher would start them, but one rank's end does not end the others."""
    shared = {
        "WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    } | environment
    return run_together(
        [[*(prefixes[rank] if prefixes else []), *command] for rank in range(ranks)],
        [shared | {"RANK": str(rank)} | (each[rank] if each else {}) for rank in range(ranks)],
    )


def need_namespaces(*programs):
    if (
        not all(map(shutil.which, programs))
        or run(["unshare", "--net", "--mount", "ip", "link"]).returncode != 0
    ):
        reason = f"making namespaces takes root, and {' and '.join(['iproute2', *programs])}"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
