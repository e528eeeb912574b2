"""Networks made of namespaces, for benchmarks and tests. They need root, iproute2 and nftables."""

import ctypes
import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

DEEP = "burst 128kb limit 1mb"
_CLONE_NEWNET = 0x40000000


class Network:
    def __init__(self) -> None:
        self.names: list[str] = []
        self._prefix = f"shoal-{os.getpid()}"

    def inside(self, node: str) -> list[str]:
        """What to put before a command."""
        return ["ip", "netns", "exec", f"{self._prefix}-{node}"]

    def enter(self, node: str) -> None:
        """Moves the calling thread there."""
        with open(f"/run/netns/{self.inside(node)[-1]}") as namespace:
            if ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) != 0:
                raise OSError(f"could not enter {node}")

    def run(self, node: str, script: str) -> str:
        command = [*self.inside(node), "sh", "-ec", script]
        return subprocess.run(command, check=True, timeout=30, text=True, stdout=subprocess.PIPE).stdout

    def add(self, *nodes: str) -> None:
        for node in nodes:
            subprocess.run(["ip", "netns", "add", name := self.inside(node)[-1]], check=True, timeout=30)
            self.names.append(name)
            settings = {
                "ip_forward": 1,
                "fib_multipath_hash_policy": 1,
                "conf/all/rp_filter": 0,
                "conf/default/rp_filter": 0,
            }
            writes = (f"echo {value} > /proc/sys/net/ipv4/{key}" for key, value in settings.items())
            self.run(node, "; ".join(["ip link set lo up", *writes]))

    def join(self, one: str, other: str, device: str, subnet: str) -> None:
        """The device has one name at both ends. `one` gets the address .1, and `other` .2."""
        self.run(one, f"ip link add {device} type veth peer name {device} netns {self.inside(other)[-1]}")
        for number, node in enumerate((one, other), 1):
            self.run(node, f"ip address add {subnet}.{number}/24 dev {device}; ip link set {device} up")
        for node in (one, other):
            self.run(node, f"until ip link show {device} | grep -q 'state UP'; do sleep 0.05; done")

    def shape(self, nodes: str, device: str, megabits: int, queue: str = DEEP) -> None:
        for node in nodes.split():
            self.run(node, f"tc qdisc replace dev {device} root tbf rate {megabits}mbit {queue}")

    def drop(self, rule: str) -> None:
        """On both routers, what fits an nftables rule."""
        chain = "add table ip t; add chain ip t c { type filter hook forward priority 0; }"
        for node in ("left", "right"):
            self.run(node, f"nft '{chain}; add rule ip t c {rule} drop'")

    def drops(self, node: str, device: str) -> int:
        return int(json.loads(self.run(node, f"tc -s -j qdisc show dev {device}"))[0]["drops"])


@contextmanager
def empty() -> Iterator[Network]:
    network = Network()
    try:
        yield network
    finally:
        for name in network.names:
            subprocess.run(["ip", "netns", "delete", name], timeout=30)


@contextmanager
def routed(paths: int = 4, megabits: int | None = 500) -> Iterator[Network]:
    """host0 (10.0.0.1), the routers left and right with `paths` between them, and host1 (10.0.1.1)."""
    with empty() as network:
        network.add("host0", "left", "right", "host1")
        for path in range(paths):
            network.join("left", "right", f"path{path}", f"10.1.{path}")
            if megabits:
                network.shape("left right", f"path{path}", megabits)
        for side, router in enumerate(("left", "right")):
            network.join(f"host{side}", router, "edge", f"10.0.{side}")
            network.run(f"host{side}", f"ip route add default via 10.0.{side}.2")
            hops = " ".join(f"nexthop via 10.1.{path}.{2 - side}" for path in range(paths))
            network.run(router, f"ip route add 10.0.{1 - side}.0/24 {hops}")
        yield network


@contextmanager
def star(hosts: int) -> Iterator[Network]:
    """hostN (10.0.N.1) on the device edgeN of one `hub`."""
    with empty() as network:
        network.add("hub", *(f"host{number}" for number in range(hosts)))
        for number in range(hosts):
            network.join(f"host{number}", "hub", f"edge{number}", f"10.0.{number}")
            network.run(f"host{number}", f"ip route add default via 10.0.{number}.2")
        yield network
