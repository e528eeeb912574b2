"""Shoal beside gloo, under torchrun: `all_reduce`, `collectives`, `crowded` (4 ranks) or `tcp`."""

import sys

import torch
import torch.distributed as dist
from cases import OPERATIONS, Case
from harness import heading, race, ratio, row

from shoal.units import KIB, MIB, format_seconds, format_size

SWEEP = (8, KIB, 32 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 128 * MIB)
# Each suite's title, and its operations with a size and a target.
SUITES = {
    "all_reduce": (
        "all_reduce",
        [
            ("all_reduce", nbytes, 25 if nbytes <= 32 * KIB else 10 if nbytes <= MIB else 5)
            for nbytes in SWEEP
        ],
    ),
    "collectives": (
        "The other operations",
        [
            (operation, nbytes, target)
            for operation in OPERATIONS
            for nbytes, target in ((KIB, 3), (16 * MIB, 2))
            if operation != "barrier" or nbytes == KIB
        ],
    ),
    "crowded": ("More ranks than cores", [("all_reduce", nbytes, 2) for nbytes in SWEEP]),
    "tcp": ("Over TCP on loopback", [("all_reduce", nbytes, 1) for nbytes in SWEEP]),
}


def main(suite: str) -> None:
    dist.init_process_group("shoal")
    gloo = dist.new_group(backend="gloo")
    title, rows = SUITES[suite]
    columns = ["operation", "size", "Shoal", "gloo", "float32", "bfloat16"]
    heading(f"{title}, {dist.get_world_size()} ranks (times for float32)", columns)
    for operation, nbytes, target in rows:
        results = []
        for dtype in (torch.float32, torch.bfloat16):
            case = Case(operation, nbytes, dtype)
            results.append(race({"shoal": case.on(dist.group.WORLD), "gloo": case.on(gloo)}, seconds=1.0))
        row(
            [
                operation,
                "" if operation == "barrier" else format_size(nbytes),
                *map(format_seconds, results[0].values()),
                *(ratio(seconds["gloo"] / seconds["shoal"], target) for seconds in results),
            ]
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
