"""Shoal beside Intel MPI, MPICH and Open MPI: `mpi`, `mpi_tcp` or `mpi_crowded` (4 ranks)."""

import json
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

from harness import heading, ratio, row, say
from mpi_peers import PEERS

from shoal.units import KIB, MIB, format_seconds, format_size

OPERATIONS = [
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "gather",
    "ping_pong",
]
SHORT, LONG = (8, KIB), (32 * KIB, MIB, 16 * MIB, 128 * MIB)

Cell = tuple[str, int]
Times = dict[str, dict[str, float]]  # by MPI, the seconds of each contender in that MPI's processes


def measure(ranks: int, transport: str, cells: list[Cell], contenders: list[str]) -> dict[Cell, Times]:
    times: dict[Cell, Times] = {cell: {} for cell in cells}
    for peer in PEERS:
        with tempfile.TemporaryDirectory() as folder:
            script = str(Path(__file__).with_name("mpi_rank.py"))
            command = [sys.executable, script, f"{folder}/store", json.dumps([cells, ["mpi", *contenders]])]
            lines = [
                line for line in peer.run(ranks, transport, command).splitlines() if line.startswith("{")
            ]
        for cell, line in zip(cells, lines, strict=True):
            times[cell][peer.name] = json.loads(line)
    return times


def speed_up(times: Times, contender: str) -> tuple[float, str]:
    """The lowest speed-up over an MPI, and that MPI. Only times from the same processes are compared."""
    return min((seconds["mpi"] / seconds[contender], peer) for peer, seconds in times.items())


def report(
    title: str, times: dict[Cell, Times], contender: str, sizes: tuple[int, ...], target: float
) -> None:
    def cell(by_peer: Times) -> str:
        value, peer = speed_up(by_peer, contender)
        return f"{format_seconds(by_peer[peer][contender])}, {ratio(value)} {peer}"

    heading(f"{title}, beside the fastest MPI", ["operation", *map(format_size, sizes)])
    for operation in OPERATIONS:
        row([operation, *(cell(times[operation, size]) for size in sizes)])
    values = [speed_up(by_peer, contender)[0] for by_peer in times.values()]
    say(
        f"\nThe geometric mean is {ratio(geometric_mean(values), target)}, and the lowest is {ratio(min(values))}."
    )


def cells_of(sizes: tuple[int, ...]) -> list[Cell]:
    return [(operation, size) for operation in OPERATIONS for size in sizes]


def on_one_host() -> None:
    short = measure(2, "shm", cells_of(SHORT), ["torch", "communicator"])
    report("Short calls through torch", short, "torch", SHORT, target=0.65)
    report("Short calls through a Communicator", short, "communicator", SHORT, target=1.2)
    report(
        "Long calls through torch", measure(2, "shm", cells_of(LONG), ["torch"]), "torch", LONG, target=1.35
    )


def over_tcp() -> None:
    times = measure(2, "tcp", cells_of(LONG), ["torch"])
    report("Long calls through torch, over TCP on loopback", times, "torch", LONG, target=1.3)


def crowded() -> None:
    [times] = measure(4, "shm", [("all_reduce", 16 * MIB)], ["torch", "gloo"]).values()
    heading(
        "all_reduce of 16 MiB, 4 ranks on 2 cores", ["MPI", "its time", "Shoal", "gloo", "vs MPI", "vs gloo"]
    )
    for peer, seconds in times.items():
        speed_ups = ratio(seconds["mpi"] / seconds["torch"], 1), ratio(seconds["gloo"] / seconds["torch"], 4)
        row([peer, *map(format_seconds, seconds.values()), *speed_ups])


if __name__ == "__main__":
    {"mpi": on_one_host, "mpi_tcp": over_tcp, "mpi_crowded": crowded}[sys.argv[1]]()
