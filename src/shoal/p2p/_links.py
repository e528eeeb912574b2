"""The links that an agent listens on, and which of them leads to a peer."""

import errno
import os
import socket
from itertools import product
from typing import NamedTuple

from shoal import _core
from shoal.comm import (
    Cores,
    choose_interface,
    choose_network_link,
    further_addresses,
    is_loopback,
    network_links,
    subnet_of,
)
from shoal.errors import PeerError, UsageError
from shoal.p2p._metadata import AgentInfo
from shoal.settings import Settings

MAX_THREADS = 32
_MAX_DEFAULT_THREADS = 4


class Listening(NamedTuple):
    agent: _core.Agent
    info: AgentInfo
    hardware: str  # what the network link has chosen, such as libfabric's provider and device


class Route(NamedTuple):
    link: str
    why: str
    copies_directly: bool = False  # whether this process can read and write the peer's memory by itself


def _own_ips(settings: Settings) -> list[str]:
    try:
        interface = choose_interface(settings, None, ())
    except UsageError:
        if settings.interfaces:
            raise
        return ["127.0.0.1"]
    return [interface.ip, *further_addresses(settings, interface)]


def listen(name: str, threads: int | None, settings: Settings) -> Listening:
    """An agent does not know its peers yet, so it listens on every link that a peer may need."""
    cores, ips = Cores.of_this_process().usable, _own_ips(settings)
    kinds = ["shm", *network_links(settings.transport, may_spray=not is_loopback(ips[0]))]
    # With RDMA the network card does the copying, and each further worker would pin all memory again.
    is_rdma = _core.LINKS[kinds[-1]].is_rdma
    count = 1 if is_rdma else threads or int(min(max(cores, 1), _MAX_DEFAULT_THREADS))
    workers = [_core.WorkerLinks() for _ in range(count)]
    links: dict[str, list[str]] = {kind: [] for kind in kinds}
    for kind, worker in product(kinds, workers):
        address, hardware = worker.listen(kind, settings.link_options(ips))
        links[kind].append(address.hex())
    agent = _core.Agent(name, workers, cores < 2)  # The last argument is `oversubscribed`.
    info = AgentInfo(
        name=name,
        id=agent.id,
        where=f"{socket.gethostname()}, pid {os.getpid()}",
        host_id=settings.host_id,
        mark=agent.mark,
        transport=settings.transport,
        ip=ips[0],
        subnet=subnet_of(ips[0]),
        interfaces=len(ips),
        links=links,
    )
    return Listening(agent, info, hardware)


def _route_on_this_host(other: AgentInfo, settings: Settings) -> Route:
    if not settings.single_copy:
        return Route("shm", "on the same host, through shared memory: SHOAL_SINGLE_COPY=0")
    if not (error := _core.probe_cross_memory(other.mark)):
        return Route("shm", "on the same host, in one copy", copies_directly=True)
    why = (
        "its process is in another PID namespace"
        if error == errno.ESRCH
        else f"the kernel refuses process_vm_readv ({os.strerror(error)})"
    )
    return Route("shm", f"on the same host, through shared memory: {why}")


def _forced_route(own: Listening, other: AgentInfo) -> Route:
    link = own.info.transport if own.info.transport != "auto" else other.transport
    if link not in own.info.links or link not in other.links:
        raise UsageError(
            f"{other.label} has SHOAL_TRANSPORT={other.transport} and this agent "
            f"{own.info.transport}; set it alike on both"
        )
    if link == "fabric" and own.hardware.startswith("shm ") and other.where == own.info.where:
        raise UsageError(
            "libfabric's shm provider cannot join two agents of one process; use its tcp provider"
        )
    return Route(link, f"SHOAL_TRANSPORT={link}" + (f", with {own.hardware}" if own.hardware else ""))


def choose_route(own: Listening, other: AgentInfo, settings: Settings) -> Route:
    if "shm" not in other.links:
        raise UsageError("the metadata is damaged: it has no address")
    is_same_host = _core.is_on_this_host(bytes.fromhex(other.links["shm"][0]))
    if not is_same_host and other.subnet.startswith(("127.", "::1/")):
        raise PeerError(
            f"{other.label} has exited, or is on another host and listens on loopback only; set "
            "its SHOAL_SOCKET_IFNAME"
        )
    if not is_same_host and is_loopback(own.info.ip):
        raise PeerError(
            f"{other.label} has exited, or is on another host while this agent listens on "
            "loopback only; set SHOAL_SOCKET_IFNAME"
        )
    if other.id != own.info.id and {own.info.transport, other.transport} != {"auto"}:
        return _forced_route(own, other)
    if is_same_host and other.host_id != own.info.host_id:
        return Route("tcp", "SHOAL_HOST_ID differs")
    if is_same_host:
        return _route_on_this_host(other, settings)
    is_routed = "spray" in other.links and other.subnet != own.info.subnet
    return Route(*choose_network_link(is_routed, min(own.info.interfaces, other.interfaces)))
