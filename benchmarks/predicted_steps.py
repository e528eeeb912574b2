"""Compares a step's predicted communication time with a real run, and measures the speed of the model."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from shoal.predict import LatencyModel
from shoal.predict._systems import EXAMPLE
from shoal.units import format_seconds

ROUNDS = 3
SWEEP = "--collective all_reduce,all_gather,reduce_scatter,all_to_all,send_recv -d bf16 -b 1K -e 16M -f 4"
WORKLOADS = [
    "tiny dp=2",
    "tiny dp=2 sharding=fsdp",
    "tiny tp=2",
    "tiny tp=2 sp=on",
    "tiny pp=2 microbatches=8",
    "tiny-moe dp=2 ep=2",
    "tiny tp=2 step=decode batch=16",
]


def shoal(arguments: str, saved: Path) -> Any:
    subprocess.run(
        [sys.executable, "-m", "shoal", *arguments.split(), "--json", saved], check=True, capture_output=True
    )
    return json.loads(saved.read_text())


def steps(folder: Path) -> None:
    """A round is one sweep and then every workload, so that a slow minute hits both."""
    rounds: dict[str, list[tuple[float, float]]] = {workload: [] for workload in WORKLOADS}
    for _ in range(ROUNDS):
        shoal(f"bench --backend shoal {SWEEP}", sweep := folder / "sweep.json")
        for workload, pairs in rounds.items():
            (ran,) = shoal(f"bench --backend shoal --model {workload}", folder / "ran.json")["steps"]
            predicted = shoal(f"predict --table {sweep} --model {workload}", folder / "predicted.json")[
                "step"
            ]
            pairs.append((predicted["seconds"], ran["time_seconds"]))
    print(
        "\nA step's communication on 2 ranks\n\n| workload | predicted | run | error | by round "
        "|\n|---|---|---|---|---|"
    )
    for workload, pairs in rounds.items():
        predicted, ran = map(statistics.median, zip(*pairs, strict=True))
        error = f"{predicted / ran - 1:+.0%}" + " (MISSES 25%)" * (abs(predicted / ran - 1) > 0.25)
        errors = [one / other - 1 for one, other in pairs]
        by_round = f"{min(errors):+.0%} to {max(errors):+.0%}"
        print(f"| {workload} | {format_seconds(predicted)} | {format_seconds(ran)} | {error} | {by_round} |")


def speed() -> None:
    model = LatencyModel.from_files(EXAMPLE, ranks_per_node=8, nics_per_node=1, nic_gbps=200)
    generator, times = np.random.default_rng(0), []
    sizes, ranks = 2 ** generator.uniform(3, 36, 10**6), (2 ** generator.uniform(1, 10, 10**6)).round()
    for _ in range(5):
        start = time.perf_counter()
        model.estimate("all_reduce", sizes, ranks)
        times.append(time.perf_counter() - start)
    print(
        f"\nA million estimates, of random sizes on 2 to 1024 ranks: {format_seconds(statistics.median(times))}"
    )


if __name__ == "__main__":
    speed()
    with tempfile.TemporaryDirectory() as scratch:
        steps(Path(scratch))
