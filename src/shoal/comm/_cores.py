"""How many cores a process may use, and whether a host's ranks outnumber their cores."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from operator import or_
from pathlib import Path
from typing import NamedTuple


class Cores(NamedTuple):
    kernel: str  # identifies the running OS kernel, whose processes compete for the same cores
    mask: int  # the CPU affinity, with a bit for each core
    cgroup: str  # the id of the cgroup that sets the quota
    quota: float  # in cores, or infinite

    @classmethod
    def of_this_process(cls) -> "Cores":
        mask = sum(1 << core for core in os.sched_getaffinity(0))
        cgroup, quota = cgroup_quota(_read(Path("/proc/self/cgroup")), Path("/sys/fs/cgroup"))
        boot_id = _read(Path("/proc/sys/kernel/random/boot_id"))
        return cls(boot_id[:8] or os.uname().nodename, mask, cgroup, quota)

    @property
    def usable(self) -> float:
        return min(self.mask.bit_count(), self.quota)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def cgroup_quota(membership: str, root: Path) -> tuple[str, float]:
    """The id and the CPU quota of the most limited among this process's cgroups and their ancestors."""
    tightest = ("", math.inf)
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / controllers / group
            limit = _read(folder / "cpu.max") or " ".join(
                _read(folder / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
            )
            with suppress(ValueError, OSError):  # "max", or no such file
                allowed, period = map(int, limit.split())
                if 0 < allowed / period < tightest[1]:
                    tightest = (str(folder.stat().st_ino), allowed / period)
    return tightest


def is_oversubscribed(own: Cores, everyone: Sequence[Cores]) -> bool:
    """Launchers often pin each rank to its own core, so only ranks that share cores with this one count."""
    neighbours = [cores for cores in everyone if cores.kernel == own.kernel]
    sharing = [cores for cores in neighbours if cores.mask & own.mask]
    shared_mask = reduce(or_, (cores.mask for cores in sharing), 0)
    in_cgroup = sum(cores.cgroup == own.cgroup for cores in neighbours)
    return len(sharing) > shared_mask.bit_count() or in_cgroup > own.quota
