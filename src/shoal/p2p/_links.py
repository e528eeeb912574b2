"""The links that an agent listens on, and which of them leads to a peer."""

import errno
import os
import socket
from typing import NamedTuple

from shoal import _core
from shoal.comm import Cores, choose_interface, further_addresses, is_loopback, network_link, subnet_of
from shoal.errors import PeerError, UsageError
from shoal.p2p._metadata import Card
from shoal.settings import Settings

MAX_THREADS = 32
_USUAL_THREADS = 4


class Listening(NamedTuple):
    agent: _core.Agent
    card: Card
    fabric: str  # the provider and its device


class Route(NamedTuple):
    link: str
    why: str
    copies_directly: bool = False


def _own_ips(settings: Settings) -> list[str]:
    try:
        interface = choose_interface(settings, None, ())
    except UsageError:
        if settings.interfaces:
            raise
        return ["127.0.0.1"]
    return [interface.ip, *further_addresses(settings, interface)]


def listen(name: str, threads: int | None, settings: Settings) -> Listening:
    """An agent does not know its peers yet, so it opens every link that one may need."""
    cores, ips = Cores.of_this_process().usable, _own_ips(settings)
    kinds = [settings.transport]
    if settings.transport == "auto":
        kinds = ["tcp"] if is_loopback(ips[0]) else ["tcp", "spray"]
    # On a fabric the card does the copying, and each lane would pin all memory again.
    count = 1 if "fabric" in kinds else threads or int(min(max(cores, 1), _USUAL_THREADS))
    lanes = [_core.LaneLinks() for _ in range(count)]
    links, fabric = {"shm": [lane.shm_address().hex() for lane in lanes]}, ""
    if "tcp" in kinds:
        links["tcp"] = [lane.tcp_address(ips[0], *settings.ports).hex() for lane in lanes]
    if "spray" in kinds:
        links["spray"] = [lane.spray_address(ips, *settings.spray_options).hex() for lane in lanes]
    if "fabric" in kinds:
        address, fabric = lanes[0].fabric_address(ips[0], *settings.ports)
        links["fabric"] = [address.hex()]
    agent = _core.Agent(name, lanes, cores < 2)
    card = Card(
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
    return Listening(agent, card, fabric)


def _on_this_host(other: Card, settings: Settings) -> Route:
    if not settings.single_copy:
        return Route("shm", "on the same host, through shared memory: SHOAL_SINGLE_COPY=0")
    if not (error := _core.probe_cross_memory(other.mark)):
        return Route("shm", "on the same host, in one copy", True)
    why = (
        "its process is in another PID namespace"
        if error == errno.ESRCH
        else f"the kernel refuses process_vm_readv ({os.strerror(error)})"
    )
    return Route("shm", f"on the same host, through shared memory: {why}")


def _asked_for(own: Listening, other: Card) -> Route:
    link = own.card.transport if own.card.transport != "auto" else other.transport
    if link not in own.card.links or link not in other.links:
        raise UsageError(
            f"{other.label} has SHOAL_TRANSPORT={other.transport} and this agent "
            f"{own.card.transport}; set it alike on both"
        )
    if link != "fabric":
        return Route(link, f"SHOAL_TRANSPORT={link}")
    if own.fabric.startswith("shm ") and other.where == own.card.where:
        raise UsageError(
            "libfabric's shm provider cannot join two agents of one process; use its tcp provider"
        )
    return Route(link, f"SHOAL_TRANSPORT=fabric, with {own.fabric}")


def choose_route(own: Listening, other: Card, settings: Settings) -> Route:
    if "shm" not in other.links:
        raise UsageError("the metadata is damaged: it has no address")
    is_here = _core.is_on_this_host(bytes.fromhex(other.links["shm"][0]))
    if not is_here and other.subnet.startswith(("127.", "::1/")):
        raise PeerError(
            f"{other.label} has exited, or is on another host and listens on loopback only; set "
            "its SHOAL_SOCKET_IFNAME"
        )
    if not is_here and is_loopback(own.card.ip):
        raise PeerError(
            f"{other.label} has exited, or is on another host while this agent listens on "
            "loopback only; set SHOAL_SOCKET_IFNAME"
        )
    if other.id != own.card.id and {own.card.transport, other.transport} != {"auto"}:
        return _asked_for(own, other)
    if is_here:
        return (
            _on_this_host(other, settings)
            if other.host_id == own.card.host_id
            else Route("tcp", "SHOAL_HOST_ID differs")
        )
    is_routed = "spray" in other.links and other.subnet != own.card.subnet
    return Route(*network_link(is_routed, min(own.card.interfaces, other.interfaces)))
