"""The MPI libraries that Shoal is compared with: how to install each, and how to start ranks with it."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

_PIP = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--prefix"]


@dataclass(frozen=True)
class Peer:
    """In every string, `{}` stands for the folder of the installation."""

    name: str
    install: list[str]
    library: str
    launcher: str
    # The variables that select shared memory or TCP, under the keys "shm" and "tcp".
    transports: dict[str, dict[str, str]]
    # What it needs when ranks outnumber cores, so that a waiting rank gives up its core.
    crowded: dict[str, str]

    @property
    def folder(self) -> Path:
        return Path(sys.prefix) / "mpi" / self.name.lower().replace(" ", "-")

    def run(self, ranks: int, transport: str, command: list[str]) -> str:
        """Installs the library if necessary, runs `command` on each rank, and returns what they print."""
        folder = self.folder
        if not (folder / self.library).exists():
            subprocess.run([part.format(folder) for part in self.install], check=True, stdout=sys.stderr)
        variables = self.transports[transport] | (
            self.crowded if ranks > len(os.sched_getaffinity(0)) else {}
        )
        environment = os.environ | {name: value.format(folder) for name, value in variables.items()}
        environment["MPI4PY_LIBMPI"] = str(folder / self.library)
        environment["SHOAL_TRANSPORT"] = "tcp" if transport == "tcp" else "auto"
        launcher = [*self.launcher.format(folder).split(), "-n", str(ranks)]
        return subprocess.run(
            [*launcher, *command], env=environment, check=True, stdout=subprocess.PIPE, text=True, timeout=900
        ).stdout


_INTEL = {"I_MPI_ROOT": "{}", "I_MPI_PIN": "0", "LD_LIBRARY_PATH": "{}/lib"}
_OFI_TCP = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}

# No rank is pinned, as under torchrun.
PEERS = [
    Peer(
        "Intel MPI",
        install=[*_PIP, "{}", "impi-rt"],
        library="lib/libmpi.so.12",
        launcher="{}/bin/mpiexec.hydra",
        transports={
            "shm": _INTEL | {"I_MPI_FABRICS": "shm"},
            # Its wheel has no libfabric, so it uses the system's.
            "tcp": _INTEL | _OFI_TCP | {"I_MPI_FABRICS": "ofi", "I_MPI_OFI_LIBRARY_INTERNAL": "0"},
        },
        crowded={"I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"},
    ),
    Peer(
        "MPICH",
        install=[*_PIP, "{}", "mpich>=5"],
        library="lib/libmpi.so.12",
        launcher="{}/bin/mpiexec",
        transports={"shm": {}, "tcp": _OFI_TCP | {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi"}},
        crowded={"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1"},
    ),
    Peer(
        "Open MPI",
        install=["micromamba", "create", "--quiet", "--yes", "-c", "conda-forge", "-p", "{}", "openmpi>=5"],
        library="lib/libmpi.so.40",
        launcher="{}/bin/mpirun --bind-to none --oversubscribe --allow-run-as-root --mca pml ob1",
        transports={
            "shm": {"OMPI_MCA_btl": "self,sm"},
            "tcp": {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"},
        },
        crowded={"OMPI_MCA_mpi_yield_when_idle": "1"},
    ),
]
