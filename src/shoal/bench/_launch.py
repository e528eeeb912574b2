"""Runs the tasks, either on local ranks that it starts, or as one of the ranks that a launcher has started."""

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
from shoal.bench._memory import check_host_memory
from shoal.bench._processes import Watchdog, forked, run_ranks
from shoal.bench._task import Run
from shoal.bench.ranks._torch_driver import torch_name
from shoal.bench.ranks._worker import Phase, Report, run_phase
from shoal.comm import did_not_meet, usable_settings
from shoal.errors import ShoalError, UsageError
from shoal.units import MIB

_LOOPBACK = "127.0.0.1"
_PROCESS_BYTES = 96 * MIB  # the memory of a rank's process that it does not share with the other ranks


def check_runnable(run: Run, launch: Launch | None) -> None:
    """Raises every error that can be found before a rank starts."""
    usable_settings()
    run.phases()
    if launch:
        launch.rendezvous_address()
    first = run.tasks[0]
    if first.framework == "jax" and not find_spec("jax"):
        raise UsageError("JAX is not installed; run `pip install jax`")
    if "mpi" in first.backends and not launch:
        raise UsageError("the mpi backend needs ranks that mpiexec or srun has started")
    for backend in first.backends if first.framework == "pytorch" else ():
        torch_name(backend)
    if launch:
        return
    reasons = run.local_skip_reasons()
    if all(reasons):
        raise ShoalError(f"no task can run; for {first.name}, {reasons[0]}")
    runnable = [task for task, reason in zip(run.tasks, reasons, strict=True) if not reason]
    check_host_memory(runnable, run.ranks, "here", _PROCESS_BYTES)


def _serve(listener: socket.socket, _: object) -> None:
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "localhost", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.fileno()
    )
    while store:  # The store serves for as long as this reference to it lives.
        signal.pause()


@contextmanager
def _serving_the_store(host: str, port: int) -> Iterator[None]:
    """Serves a TCPStore from a process of its own, because the ranks' processes change between phases."""
    is_dual_stack = host != _LOOPBACK and socket.has_dualstack_ipv6()
    try:
        listener = socket.create_server(
            (_LOOPBACK if host == _LOOPBACK else "", port),
            family=socket.AF_INET6 if is_dual_stack else socket.AF_INET,
            dualstack_ipv6=is_dual_stack,
            backlog=socket.SOMAXCONN,
        )
    except OSError as error:
        raise UsageError(
            f"rank 0 cannot listen on port {port}: {os.strerror(error.errno or 0)}; set MASTER_PORT to a free one"
        ) from None
    with forked({-1: partial(_serve, listener)}):  # -1, as this process is no rank
        listener.close()
        yield


def _connect(host: str, port: int, timeout: float, prefix: str) -> dist.Store:
    # A plain connection comes first, because torch prints a stack trace for each attempt that fails.
    deadline = time.monotonic() + timeout
    while True:
        try:
            socket.create_connection((host, port), max(deadline - time.monotonic(), 0.1)).close()
            return dist.PrefixStore(prefix, dist.TCPStore(host, port, timeout=timedelta(seconds=timeout)))
        except (OSError, RuntimeError) as error:
            if time.monotonic() > deadline:
                raise did_not_meet(host, port, error) from None
        time.sleep(0.2)


def execute(run: Run, launch: Launch | None, on_report: Report, log_folder: Path | None) -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shoal-bench-")))
        host, port = launch.rendezvous_address() if launch else (_LOOPBACK, 0)
        if host == _LOOPBACK:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        if launch and launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            stack.enter_context(_serving_the_store(host, port))
        for number, tasks in enumerate(run.phases()):
            prefix = f"shoal-bench/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{number}"
            open_store: Callable[[], dist.Store] = partial(dist.FileStore, str(folder / str(number)))
            if launch:
                open_store = partial(_connect, host, port, run.timeout, prefix)
            log = (log_folder or folder) / "terminal_output.rank0.log"
            watchdog = Watchdog(2 * run.timeout + 6)  # The ranks' own timeouts expire first, and say more.
            phase = Phase(run, tasks, open_store, host, log, watchdog.heartbeat)
            ranks = [launch.rank] if launch else range(run.ranks)
            run_ranks({rank: partial(run_phase, phase, rank) for rank in ranks}, on_report, watchdog)
