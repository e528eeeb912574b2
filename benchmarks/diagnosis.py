"""How soon `shoal watch` reports a deadlock, and what `shoal diagnose` takes for a large job."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from shoal.trace._format import BLOCKS, DONE, FORMAT, VERSION, as_ranges
from shoal.trace.record._writer import TraceWriter

SHOAL = [sys.executable, "-m", "shoal"]
DEADLOCK = """
import sys, time, torch, torch.distributed as dist
dist.init_process_group(sys.argv[1])
for _ in range(int(sys.argv[2])):
    dist.all_reduce(torch.ones(1))
sys.stderr.write(f"formed {time.time()}\\n")
dist.send(torch.ones(1), (dist.get_rank() + 1) % dist.get_world_size())
"""
OPERATIONS, TENSOR_PARALLEL, KINDS = 1000, 8, 20


def seconds_to_report(folder: Path, backend: str, ranks: int, calls: int) -> float:
    (script := folder / "deadlock.py").write_text(DEADLOCK)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    command = [*SHOAL, "watch", "--kill", "--", *launcher, "--local-addr=127.0.0.1"]
    command += [str(script), backend, str(calls)]
    formed, seconds = 0.0, None
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr or ():
            if line.startswith("formed"):
                formed = max(formed, float(line.split()[1]))
            elif line.startswith("shoal: deadlock"):
                seconds = time.time() - formed
    if process.returncode != 3 or seconds is None:
        sys.exit("the deadlock was not reported")
    return seconds


def write_job(folder: Path, size: int, culprit: int) -> None:
    """Tensor- and data-parallel groups. One rank stops early, and the others end up waiting in both kinds."""
    for rank in range(size):
        header = {"format": FORMAT, "version": VERSION, "rank": rank, "size": size, "run": "", "restart": 0}
        writer = TraceWriter(
            folder / f"rank{rank}-host-1", header | {"host": "host", "pid": 1, "started_ns": 0}
        )
        first = rank - rank % TENSOR_PARALLEL
        members = range(first, first + TENSOR_PARALLEL), range(rank - first, size, TENSOR_PARALLEL)
        groups = f"tp{first}", f"dp{rank - first}"
        for name, ranks in zip(groups, members, strict=True):
            writer.add_group({"group": name, "name": name, "members": as_ranges(ranks), "backend": "gloo"})
        fields = {"operation": "all_reduce", "dtype": "float32"}
        kinds = [
            writer.define(
                fields | {"group": groups[kind % 2], "inputs": [[kind]], "site": ["job.py", kind, "step"]}
            )
            for kind in range(KINDS)
        ]
        count = OPERATIONS - (rank == culprit) - (culprit in members[0])
        for index in range(count):
            is_last = index == count - 1 and rank != culprit
            writer.append(kinds[index % KINDS], index // 2, -1, BLOCKS | DONE * (not is_last))
        writer.close()
        threads = [{"number": 0, "name": "MainThread", "frames": [["job.py", 99, "step"]]}]
        Path(f"{writer.stem}.status").write_text(json.dumps({"events": count, "threads": threads}))


def analyse(folder: Path, culprit: int) -> tuple[float, int]:
    start = time.perf_counter()
    command = [*SHOAL, "diagnose", folder, "--stall-after", "0.1", "--json", folder / "found.json"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    usage = os.wait4(process.pid, 0)[2]
    seconds = time.perf_counter() - start
    if json.loads((folder / "found.json").read_text())["culprit_ranks"] != [culprit]:
        sys.exit("the wrong ranks were blamed")
    return seconds, usage.ru_maxrss * 1024


def main() -> None:
    print("\nFrom a deadlock to its report\n")
    print("| backend | ranks | calls before | median | slowest |\n|---|---|---|---|---|")
    for backend, ranks, calls in (("gloo", 2, 10), ("gloo", 4, 10), ("shoal", 2, 10), ("shoal", 2, 500_000)):
        with tempfile.TemporaryDirectory() as folder:
            times = [seconds_to_report(Path(folder), backend, ranks, calls) for _ in range(5)]
        print(
            f"| {backend} | {ranks} | {calls} | {statistics.median(times):.2f} s | {max(times):.2f} s |",
            flush=True,
        )
    print(f"\n{OPERATIONS} operations a rank\n\n| ranks | time | peak memory |\n|---|---|---|")
    for size in (1000, 5000, 10_000):
        with tempfile.TemporaryDirectory() as folder:
            write_job(Path(folder), size, culprit := size // 3)
            seconds, memory = map(
                statistics.median, zip(*(analyse(Path(folder), culprit) for _ in range(3)), strict=True)
            )
        print(f"| {size} | {seconds:.1f} s | {memory / 1e6:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
