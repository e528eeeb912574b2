"""Chooses the addresses of this host that the links listen on."""

import socket
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import NamedTuple

import psutil

from shoal.errors import UsageError
from shoal.settings import Settings


class Interface(NamedTuple):
    name: str
    ip: str
    why: str  # how it was chosen, for error messages and SHOAL_DEBUG


def is_loopback(ip: str) -> bool:
    return ip_address(ip).is_loopback


def _addresses() -> list[tuple[str, str]]:
    """Interface names with their usable addresses, IPv4 first."""
    is_up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    found = [
        (name, entry.address)
        for name, entries in psutil.net_if_addrs().items()
        if name.partition(":")[0] in is_up  # An alias such as eth0:1 is up if eth0 is.
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
    ]
    return sorted(found, key=lambda pair: ":" in pair[1])


def subnet_of(ip: str) -> str:
    entries = (entry for own in psutil.net_if_addrs().values() for entry in own if entry.address == ip)
    bits = next((int(ip_address(entry.netmask)).bit_count() for entry in entries if entry.netmask), None)
    return str(ip_network(ip if bits is None else (ip, bits), strict=False))


def further_addresses(settings: Settings, first: Interface) -> list[str]:
    """The addresses of the interfaces that the user has listed, other than `first`."""
    addresses = {name: ip for name, ip in reversed(_addresses()) if (":" in ip) == (":" in first.ip)}
    others = dict.fromkeys(name for name in settings.interfaces if name != first.name)
    return [addresses[name] for name in others if name in addresses]


def source_towards(host: str | None) -> str | None:
    """The address that the kernel would use to reach `host`. The probe connects a UDP socket, and sends nothing."""
    sources = []
    with suppress(OSError, UnicodeError):
        for family, kind, _, _, target in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM) if host else ():
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                sources.append(str(probe.getsockname()[0]))
    usable = [ip for ip in sources if ":" not in ip or not ip_address(ip).is_link_local]
    return min(usable, key=lambda ip: (is_loopback(ip), ":" in ip), default=None)


def _default_route_names() -> set[str]:
    with suppress(OSError):
        rows = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
        return {row[0] for row in rows if row[1] == row[7] == "00000000"}  # the destination and the mask
    return set()


def choose_interface(settings: Settings, rendezvous: str | None, others: Iterable[str] | None) -> Interface:
    """`rendezvous` is the store's host, if known. `others` are known addresses of the job's other hosts.

    `others` is None if the job has only this host, and empty if there may be hosts whose addresses are unknown.
    """
    addresses = _addresses()

    def named(ip: str, why: str) -> Interface:
        return Interface(next((name for name, own in addresses if own == ip), "?"), ip, why)

    routed = source_towards(rendezvous)
    for wanted in settings.interfaces:
        if ips := [ip for name, ip in addresses if name == wanted]:
            return Interface(wanted, routed if routed in ips else ips[0], settings.interface_variable)
    if settings.interfaces:
        raise UsageError(
            f"{settings.interface_variable}={','.join(settings.interfaces)}, but {socket.gethostname()} has no "
            f"such interface that is up and has an address; it has {', '.join(sorted(dict(addresses)))}"
        )
    if routed and (others is None or not is_loopback(routed)):
        return named(routed, f"the route to the rendezvous at {rendezvous}")
    if others is None:
        return named("127.0.0.1", "all ranks are on this host")
    # On the store's own host, its name often resolves to a loopback address, which other hosts cannot reach.
    for other in others:
        if (ip := source_towards(other)) and not is_loopback(ip):
            return named(ip, f"the route to {other}, another host of the job")
    outward = [(name, ip) for name, ip in addresses if not is_loopback(ip)]
    if not outward:
        raise UsageError(
            f"{socket.gethostname()} has no interface but loopback, so other hosts cannot reach it"
        )
    default = _default_route_names()
    name, ip = min(outward, key=lambda pair: pair[0] not in default)
    return Interface(name, ip, "the default route" if name in default else "the first interface")
