"""One-sided transfers beside NIXL and Mooncake. Name tables to print only those.

Each contender is two processes, which are stopped while it is not its turn, since NIXL's never stop spinning.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from harness import ratio
from multipath import iperf, rate
from network import routed

from shoal.units import KIB, MIB, format_seconds

ROUNDS = 7
# Block length, blocks, transfers in a round, and the pause before each.
CASES = {
    "one 256 MiB block": (256 * MIB, 1, 3, 0),
    "4096 scattered 32 KiB blocks": (32 * KIB, 4096, 3, 0),
    "one 4 KiB block": (4 * KIB, 1, 1000, 0),
    "one 4 KiB block, after 2 ms of rest": (4 * KIB, 1, 30, 0.002),
}
QUIET = {"NIXL_LOG_LEVEL": "ERROR", "MC_LOG_LEVEL": "ERROR", "GLOG_minloglevel": "2", "OMP_NUM_THREADS": "1"}
LOOPBACK = {"SHOAL_SOCKET_IFNAME": "lo", "UCX_NET_DEVICES": "lo", "MC_TCP_BIND_ADDRESS": "127.0.0.1"}
# With its default queue, Mooncake fails the scattered case.
ROOMY = {"MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "16384"}


class Processes:
    """An initiator and a target, which run `script` and answer calls."""

    def __init__(
        self,
        stack: ExitStack,
        script: str,
        engine: str,
        environment: dict[str, str],
        prefixes: Sequence[list[str]] = ([], []),
    ) -> None:
        self.engine, self.processes = engine, []
        for prefix, role in zip(prefixes, ("initiator", "target"), strict=True):
            command = [
                *prefix,
                sys.executable,
                str(Path(__file__).with_name(script)),
                engine,
                role,
            ]
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = stack.enter_context(
                subprocess.Popen(command, env=os.environ | QUIET | LOOPBACK | environment, **pipes)
            )
            stack.callback(process.kill)
            self.processes.append(process)

    def ask(self, side: int, *call: object) -> Any:
        process: Any = self.processes[side]
        with suppress(BrokenPipeError):
            os.write(process.stdin.fileno(), json.dumps(call).encode() + b"\n")
        if not (answer := process.stdout.readline()):
            sys.exit(f"{self.engine} ended with status {process.wait()}")
        return json.loads(answer)

    @contextmanager
    def turn(self) -> Iterator[None]:
        for process in self.processes:
            process.send_signal(signal.SIGCONT)
        yield
        for process in self.processes:
            process.send_signal(signal.SIGSTOP)


class Pair(Processes):
    def __init__(self, stack: ExitStack, engine: str, *how: Any) -> None:
        super().__init__(stack, "transfer_engines.py", engine, *how)
        self.rounds = 0
        with self.turn():
            self.ask(0, "connect", *self.ask(1, "metadata"))

    def time(self, operation: str, length: int, count: int, repeats: int, pause: float = 0) -> float:
        self.rounds += 1
        source = int(operation == "read")
        with self.turn():
            for side in (0, 1):
                self.ask(side, "fill", 2 * self.rounds + side)
            expected = self.ask(source, "checksum", length, count, source)
            seconds = float(self.ask(0, "time", operation, length, count, repeats, pause))
            if self.ask(1 - source, "checksum", length, count, 1 - source) != expected:
                sys.exit(f"{self.engine} moved wrong bytes")
        return seconds


def race(pairs: dict[str, Pair], *case: Any) -> dict[str, float]:
    rounds = [[pair.time(*case) for pair in pairs.values()] for _ in range(1 + ROUNDS)][1:]
    return dict(zip(pairs, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def table(title: str, columns: Sequence[str]) -> None:
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def compare(
    title: str, contenders: dict[str, list[tuple[str, dict[str, str]]]], targets: Sequence[float | None]
) -> None:
    """An engine with several settings counts with its best in each row."""
    table(title, ["", "", *contenders, "Shoal vs the better peer"])
    with ExitStack() as stack:
        pairs = {
            f"{name}/{index}": Pair(stack, *way)
            for name, ways in contenders.items()
            for index, way in enumerate(ways)
        }
        for (case, (length, count, *timing)), target in zip(CASES.items(), targets, strict=True):
            for operation in ("write", "read"):
                times = race(pairs, operation, length, count, *timing)
                best = {
                    name: min(times[f"{name}/{index}"] for index in range(len(ways)))
                    for name, ways in contenders.items()
                }
                cells = [
                    f"{length * count / time / 1e9:.3g} GB/s"
                    if length * count > MIB
                    else format_seconds(time)
                    for time in best.values()
                ]
                peer = min(time for name, time in best.items() if name in ("NIXL", "Mooncake"))
                print(
                    f"| {' | '.join([case, operation, *cells, ratio(peer / best['Shoal'], target)])} |",
                    flush=True,
                )


def same_host() -> None:
    contenders = {
        "Shoal": [("Shoal", {})],
        "through NIXL's API": [("ShoalAsNixl", {})],
        "without the single copy": [("Shoal", {"SHOAL_SINGLE_COPY": "0"})],
        "NIXL": [("Nixl", {}), ("Nixl", {"NIXL_DEFAULTS": "1"})],
    }
    compare("On one host", contenders, (1, 1.5, 1, None))


def tcp() -> None:
    contenders = {
        "Shoal": [("Shoal", {"SHOAL_TRANSPORT": "tcp"})],
        "through NIXL's API": [("ShoalAsNixl", {"SHOAL_TRANSPORT": "tcp"})],
        "NIXL": [("Nixl", {"UCX_TLS": "tcp"}), ("Nixl", {"UCX_TLS": "tcp", "NIXL_DEFAULTS": "1"})],
        "Mooncake": [("Mooncake", ROOMY), ("Mooncake", ROOMY | {"MC_TCP_SLICE_SIZE": str(MIB)})],
    }
    compare("Over TCP on loopback", contenders, (1.2, 2, 1, None))


def descriptors() -> None:
    counts = (1000, 10_000, 100_000)
    table("Time per block of a write of scattered 1 KiB blocks", ["link", *map(str, counts)])
    for link in ("auto", "tcp"):
        with ExitStack() as stack:
            pair = {"": Pair(stack, "Shoal", {"SHOAL_TRANSPORT": link})}
            cells = [format_seconds(race(pair, "write", KIB, count, 3)[""] / count) for count in counts]
        print(f"| {' | '.join([link.replace('auto', 'shm'), *cells])} |", flush=True)


def idle() -> None:
    table("CPU use of an idle target with a peer", ["", "share of a core"])
    for engine in ("Shoal", "Nixl", "Mooncake"):
        with ExitStack() as stack:
            pair = Pair(stack, engine, {})
            pair.time("write", MIB, 16, 1)
            with pair.turn():
                print(f"| {engine} | {pair.ask(1, 'cpu_share', 5):.3%} |", flush=True)


def four_paths() -> None:
    table("On four paths of 500 Mbit/s", ["", "", "Mbit/s", "of 32 TCP streams"])
    with routed() as network, ExitStack() as stack:
        pair = Pair(
            stack, "Shoal", {"SHOAL_SOCKET_IFNAME": ""}, [network.inside(f"host{side}") for side in (0, 1)]
        )
        ceiling = iperf(network, "-P", "32")
        for case, (length, count, *_) in list(CASES.items())[:2]:
            for operation in ("write", "read"):
                reached = rate(race({"": pair}, operation, length, count, 1)[""], length * count)
                print(
                    f"| {case} | {operation} | {reached:.0f} | {reached / ceiling:.0%} of {ceiling:.0f} |",
                    flush=True,
                )


TABLES = {each.__name__: each for each in (same_host, tcp, descriptors, idle, four_paths)}

if __name__ == "__main__":
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    for name in sys.argv[1:] or TABLES:
        TABLES[name]()
