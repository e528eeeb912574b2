"""Runs the tasks on ranks of this machine, or as one rank of those that a launcher has started."""

import ctypes
import os
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch.distributed as dist

from shoal._launch import Launch
from shoal.bench._memory import PROCESS_BYTES, check_host_memory
from shoal.bench._processes import Watchdog, forked, run_ranks
from shoal.bench._tasks import Run
from shoal.bench.ranks import Assignment, Report, torch_name, work
from shoal.comm import did_not_meet, usable_settings
from shoal.errors import ShoalError, UsageError

_LOOPBACK = "127.0.0.1"


def check_runnable(run: Run, launch: Launch | None) -> None:
    """All that can be known before a rank starts."""
    usable_settings()
    run.phases()
    if launch:
        launch.meeting_point()
    first = run.tasks[0]
    if first.framework == "jax" and not find_spec("jax"):
        raise UsageError("JAX is not installed; run `pip install jax`")
    if "mpi" in first.backends and not launch:
        raise UsageError("the mpi backend needs ranks that mpiexec or srun has started")
    for backend in first.backends if first.framework == "pytorch" else ():
        torch_name(backend)
    if launch:
        return
    shortfalls = run.shortfalls_on_one_host()
    if all(shortfalls):
        raise ShoalError(f"no task can run; for {first.name}, {shortfalls[0]}")
    fitting = [task for task, shortfall in zip(run.tasks, shortfalls, strict=True) if not shortfall]
    check_host_memory(fitting, run.ranks, "here", PROCESS_BYTES)


def _serve(listener: socket.socket, _: object) -> None:
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "localhost", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.fileno()
    )
    while store:
        signal.pause()


@contextmanager
def _serving_the_store(host: str, port: int) -> Iterator[None]:
    """In a process of its own, which outlasts those of the tasks."""
    both = host != _LOOPBACK and socket.has_dualstack_ipv6()
    try:
        listener = socket.create_server(
            (_LOOPBACK if host == _LOOPBACK else "", port),
            family=socket.AF_INET6 if both else socket.AF_INET,
            dualstack_ipv6=both,
            backlog=socket.SOMAXCONN,
        )
    except OSError as error:
        raise UsageError(
            f"rank 0 cannot listen on port {port}: {os.strerror(error.errno or 0)}; set MASTER_PORT to a free one"
        ) from None
    with forked({-1: partial(_serve, listener)}):
        listener.close()
        yield


def _connect(host: str, port: int, timeout: float, prefix: str) -> dist.Store:
    # torch would report each failed try with a stack trace.
    deadline = time.monotonic() + timeout
    while True:
        try:
            socket.create_connection((host, port), max(deadline - time.monotonic(), 0.1)).close()
            return dist.PrefixStore(prefix, dist.TCPStore(host, port, timeout=timedelta(seconds=timeout)))
        except (OSError, RuntimeError) as error:
            if time.monotonic() > deadline:
                raise did_not_meet(host, port, error) from None
        time.sleep(0.2)


def _work(assignment: Assignment, report: Report) -> None:
    work(assignment, report)
    if "mpi" in assignment.tasks[0].backends:
        ctypes.CDLL(None).exit(0)  # MPI is finalised by an exit handler, which a forked child would skip.


def execute(run: Run, launch: Launch | None, on_news: Report, log_folder: Path | None) -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shoal-bench-")))
        host, port = launch.meeting_point() if launch else (_LOOPBACK, 0)
        if host == _LOOPBACK:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        if launch and launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            stack.enter_context(_serving_the_store(host, port))
        for number, tasks in enumerate(run.phases()):
            prefix = f"shoal-bench/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{number}"
            open_store: Callable[[], dist.Store] = (
                partial(_connect, host, port, run.timeout, prefix)
                if launch
                else partial(dist.FileStore, str(folder / str(number)))
            )
            log = (log_folder or folder) / "terminal_output.rank0.log"
            watchdog = Watchdog(2 * run.timeout + 6)  # The ranks' own timeouts tell more, and come first.
            assign = partial(
                Assignment,
                run,
                tasks,
                open_store=open_store,
                first_host=host,
                library_log=log,
                show_life=watchdog.show_life,
            )
            ranks = [launch.rank] if launch else range(run.ranks)
            run_ranks({rank: partial(_work, assign(rank)) for rank in ranks}, on_news, watchdog)
