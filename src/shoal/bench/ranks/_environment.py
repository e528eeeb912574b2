"""Finds out the job's nodes, versions, environment variables and network paths, for the results."""

import os
import platform
import re
import socket
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from shoal import __version__, _core
from shoal.bench._placement import Topology
from shoal.bench.ranks._control_plane import ControlPlane
from shoal.results import PathUse

_RELEVANT = re.compile(
    r"(SHOAL|NCCL|RCCL|CCL|GLOO|TORCH_NCCL|UCX|FI|OFI|MPICH|I_MPI|XLA|JAX|OMPI_MCA_(btl|pml|mtl|coll))(_.*)?"
    r"|OMP_NUM_THREADS|.*_VISIBLE_DEVICES|ZE_AFFINITY_MASK|CPU_BINDING|SLURM_JOB_ID|PBS_JOBID"
)
_MAX_PATHS = 1024
SECRET = re.compile(r"key|token|secret|passw|pwd|auth|cred|cookie|private|comm_id|://[^/\s]*@", re.IGNORECASE)


def _host_label() -> str:
    """Three lines that identify the node. Virtual machines can share a host name, and containers a boot id."""
    boot_id = ""
    with suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    return "\n".join((socket.gethostname(), boot_id, os.environ.get("SHOAL_HOST_ID", "").strip()))


def merge_hosts(one: dict[str, list[int]], other: dict[str, list[int]]) -> dict[str, list[int]]:
    for label, ranks in other.items():
        one.setdefault(label, []).extend(ranks)
    return one


def topology_of(hosts: dict[str, list[int]]) -> Topology:
    labels = sorted(hosts, key=lambda label: min(hosts[label]))
    names = ["/".join(filter(None, label.split("\n")[::2])) for label in labels]
    return Topology([sorted(hosts[label]) for label in labels], names)


def find_nodes(control: ControlPlane) -> tuple[Topology, list[int]]:
    """Returns the job's nodes, which may be simulated, and the ranks that share this rank's physical host."""
    own = _host_label()
    hosts = control.all_reduce({own: [control.rank]}, merge_hosts)
    here = (ranks for label, ranks in hosts.items() if label.split("\n")[:2] == own.split("\n")[:2])
    return topology_of(hosts), sorted(rank for ranks in here for rank in ranks)


def processor_name() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return platform.machine()


def versions() -> dict[str, str]:
    found = {"shoal": __version__, "python": platform.python_version(), "linux": platform.release()}
    found["torch"] = str(torch.__version__)
    for package in ("numpy", "jax", "jaxlib", "oneccl_bind_pt", "oneccl"):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    for name in ("cuda", "hip", "xpu"):
        if number := getattr(torch.version, name, None):
            found[name] = str(number)
    if torch.distributed.is_nccl_available():
        found["rccl" if torch.version.hip else "nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found


def relevant_variables() -> dict[str, str]:
    relevant = [(name, value) for name, value in sorted(os.environ.items()) if _RELEVANT.fullmatch(name)]
    return {name: "(hidden)" if SECRET.search(f"{name}={value}") else value for name, value in relevant}


def used_paths(control: ControlPlane) -> list[PathUse]:
    """Returns, on rank 0, the spray transport's paths that have carried data or have failed, up to a limit."""

    def health(row: list[Any]) -> tuple[bool, int, float]:
        _, source, _, alive, _, resent_packets, delay = row  # the fields of PathUse
        return alive or source == "tcp", -resent_packets, -delay

    def worst_first(one: list[Any], other: list[Any]) -> list[Any]:
        return sorted(one + other, key=health)[:_MAX_PATHS]

    own = [
        [control.rank, source, destination, alive, sent_bytes, *rest]
        for source, destination, alive, sent_bytes, *rest in _core.path_counters()
        if sent_bytes or not (alive or source == "tcp")
    ]
    rows = control.reduce(worst_first(own, []), worst_first)
    return [PathUse(**dict(zip(PathUse.model_fields, row, strict=True))) for row in rows if control.rank == 0]
