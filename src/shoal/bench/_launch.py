"""Runs the sweep on ranks of this machine, or on those that a launcher has started."""

import logging
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException, start_processes

import shoal.torch  # noqa: F401  (in case torch does not load it)
from shoal.bench._sweep import SIZES, TIMEOUT, Measurement, sweep
from shoal.comm._store import launcher_store
from shoal.errors import ShoalError, UsageError
from shoal.settings import Launch
from shoal.units import MIB, format_size

_MEMORY_PER_RANK = 4 * max(SIZES) + 256 * MIB


def check_backends(backends: Sequence[str]) -> None:
    known = [name for name in dist.Backend.backend_list if name not in ("undefined", "fake", "mpi")]
    usable = [
        name
        for name in known
        if dist.is_backend_available(name) and "cpu" in dist.Backend.backend_capability[name]
    ]
    for name in backends:
        if name not in usable:
            raise UsageError(
                f'"{name}" is not a backend for CPU tensors here; choose from {", ".join(usable)}'
            )


def run_as_launched(launch: Launch, backends: Sequence[str]) -> list[Measurement]:
    os.environ.pop("SHOAL_REPLACE", None)  # gloo must be gloo
    store = launcher_store(launch, TIMEOUT.total_seconds())
    return list(sweep(store, launch.rank, launch.size, backends))


def _local_rank(store_path: str, rank: int, ranks: int, backends: Sequence[str]) -> list[Measurement] | str:
    """An error comes back as its text, which torch would otherwise print with a traceback."""
    try:
        return list(sweep(dist.FileStore(store_path, ranks), rank, ranks, backends))
    except RuntimeError as error:
        return f"rank {rank}: {error}"
    except KeyboardInterrupt:
        return "interrupted"


def run_locally(ranks: int, backends: Sequence[str]) -> list[Measurement]:
    if (needed := ranks * _MEMORY_PER_RANK) > (free := psutil.virtual_memory().available):
        raise UsageError(
            f"{ranks} ranks need {format_size(needed)} of memory, and {format_size(free)} is free"
        )
    os.environ.pop("SHOAL_REPLACE", None)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="shoal-bench-") as folder:
        processes = start_processes(
            name="bench",
            entrypoint=_local_rank,
            args={rank: (str(Path(folder, "store")), rank, ranks, backends) for rank in range(ranks)},
            envs={rank: {} for rank in range(ranks)},
            logs_specs=DefaultLogsSpecs(log_dir=folder),
        )
        try:
            outcome = processes.wait(period=0.1)
        except SignalException:
            raise KeyboardInterrupt from None
        finally:
            processes.close()
    assert outcome is not None
    for rank, failure in outcome.failures.items():
        raise ShoalError(f"rank {rank} ended with exit code {failure.exitcode} ({failure.signal_name()})")
    for result in outcome.return_values.values():
        if isinstance(result, str):
            raise ShoalError(result)
    return list(outcome.return_values[0])
