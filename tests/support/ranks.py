"""Runs a function as the ranks of a job, each a real process."""

import ctypes.util
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shoal
from shoal import _core
from shoal.torch._backend import backend_of
from shoal.torch._versions import HAS_PYTHON_BACKENDS

FORK = multiprocessing.get_context("fork")
PLAIN_LINKS = tuple(name for name, link in _core.LINKS.items() if not link.is_rdma)
LAYOUTS = (*PLAIN_LINKS, "mixed")
FABRICS = ("fabric tcp", "fabric shm")  # with libfabric's provider
DIED = "died"
needs_backends = pytest.mark.skipif(not HAS_PYTHON_BACKENDS, reason="needs torch 2.14")
needs_adapter = pytest.mark.skipif(HAS_PYTHON_BACKENDS, reason="concerns torch 2.13 and older")


def layout_environment(layout, rank):
    """`mixed` is two hosts, whose ranks are interleaved and may differ in number."""
    if layout.startswith("fabric"):
        return {"SHOAL_TRANSPORT": "fabric", "FI_PROVIDER": layout.removeprefix("fabric ")}
    return {
        "shm": {},
        "two copies": {"SHOAL_SINGLE_COPY": "0"},
        "mixed": {"SHOAL_HOST_ID": str(rank % 2)},
    }.get(layout, {"SHOAL_TRANSPORT": layout})


def bytes_sent(group=None):
    """By Shoal on that group, or None if Shoal has no part in it."""
    backend = backend_of(group or dist.group.WORLD, None)
    return backend and backend._native._counters()[1]


class Place:
    """What a rank's function gets: its place in the job, and ways to join it."""

    def __init__(self, rank, size, folder, meeting):
        self.rank, self.size, self.folder = rank, size, folder
        self._meeting = meeting

    def store(self):
        return dist.FileStore(f"{self.folder}/store", -1)

    def communicator(self, timeout=60, **options):
        return shoal.Communicator(self.store(), self.rank, self.size, timeout=timeout, **options)

    def init(self, backend="shoal", timeout=60):
        dist.init_process_group(
            backend,
            store=self.store(),
            rank=self.rank,
            world_size=self.size,
            timeout=timedelta(seconds=timeout),
        )
        return dist.group.WORLD

    def meet(self):
        """A barrier that does not go through Shoal."""
        self._meeting.wait(60)

    def post(self, key, value=""):
        self.store().set(key, str(value))

    def read(self, key):
        return self.store().get(key).decode()

    def die(self):
        self.post("death", time.monotonic())
        os.kill(os.getpid(), signal.SIGKILL)

    def seconds_since_death(self):
        return time.monotonic() - float(self.read("death"))


def _serve(function, place, environment, pipe):
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    while (arguments := pipe.recv()) is not None:
        try:
            pipe.send((True, function(place, *arguments)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Job:
    """Ranks that stay alive between calls, and so also until the slowest has answered."""

    def __init__(self, function, size, folder, layout, environment):
        meeting = FORK.Barrier(size)
        self.pipes, self.processes = [], []
        for rank in range(size):
            near, far = FORK.Pipe()
            own = layout_environment(layout, rank) | environment
            process = FORK.Process(
                target=_serve, args=(function, Place(rank, size, folder, meeting), own, far)
            )
            process.start()
            far.close()
            self.pipes.append(near)
            self.processes.append(process)

    def call(self, *arguments, timeout=120, may_die=()):
        for pipe in self.pipes:
            pipe.send(arguments)
        results, deadline = {}, time.monotonic() + timeout
        while waiting := [pipe for rank, pipe in enumerate(self.pipes) if rank not in results]:
            ready = wait(waiting, deadline - time.monotonic())
            assert ready, f"ranks {[self.pipes.index(pipe) for pipe in waiting]} hang"
            for pipe in ready:
                rank = self.pipes.index(pipe)
                try:
                    succeeded, results[rank] = pipe.recv()
                except (EOFError, ConnectionResetError):
                    succeeded, results[rank] = rank in may_die, DIED
                assert succeeded, f"rank {rank}: {results[rank]}"
        return [results[rank] for rank in sorted(results)]

    def finish(self):
        """Lets the ranks end by themselves, and gives their exit codes."""
        for pipe in self.pipes:
            pipe.send(None)
        for process in self.processes:
            process.join(20)
        return [process.exitcode for process in self.processes]


@cache
def _has_libfabric():
    return bool(ctypes.util.find_library("fabric")) and Path("/usr/include/rdma/fabric.h").exists()


@contextmanager
def job(function, size, layout="shm", environment=None):
    if layout in FABRICS and not _has_libfabric():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs libfabric")
    with tempfile.TemporaryDirectory() as folder:
        ranks = Job(function, size, folder, layout, environment or {})
        try:
            yield ranks
        finally:
            for process in ranks.processes:
                process.kill()
            for process in ranks.processes:
                process.join()
                # libfabric's shm provider leaves these behind when it is killed.
                for file in Path("/dev/shm").glob(f"{process.pid}:*") if layout == "fabric shm" else ():
                    file.unlink()


def run_ranks(function, size, layout="shm", environment=None, **options):
    """Each rank's result. A rank's exception, death or hang fails the test."""
    with job(function, size, layout, environment) as ranks:
        return ranks.call(**options)
