"""Measures how long `shoal bench --dry-run` takes, start-up included, on a config for 8192 nodes x 12."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

CONFIG = Path(__file__).parents[1] / "examples/bench/two_nodes.yaml"
SCALE = {"num_compute_nodes": 8192, "num_devices_per_node": 12, "device_ids_per_node": list(range(12))}


def once() -> float:
    overrides = [f"{task}.{key}={value}" for task in ("weights", "gradients") for key, value in SCALE.items()]
    start = time.perf_counter()
    plan = subprocess.check_output(
        [sys.executable, "-m", "shoal", "bench", "config", CONFIG, "--dry-run", *overrides], text=True
    )
    if "98304 ranks" not in plan:
        raise SystemExit("the plan was wrong")
    return time.perf_counter() - start


if __name__ == "__main__":
    print(f"\nA dry run for 8192 x 12: {statistics.median(once() for _ in range(9)):.2f} s")
