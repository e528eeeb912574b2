"""Forms a group: who its members are, which share a host, and by which link each is reached."""

import os
import socket
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address, ip_network

from shoal import _core
from shoal.comm._cores import Cores, is_crowded
from shoal.comm._interface import (
    Interface,
    choose_interface,
    further_addresses,
    is_loopback,
    network_link,
    subnet_of,
)
from shoal.comm._meeting import Card, Meeting
from shoal.comm._store import Board, Store, rendezvous_host
from shoal.errors import MismatchError, UsageError
from shoal.settings import Settings
from shoal.units import format_ranks


@dataclass(frozen=True)
class Paths:
    """How one rank reaches the others, and why."""

    links: dict[tuple[str, str], list[int]]  # the ranks of each link and reason
    interface: Interface | None
    hosts: int
    host: int  # the same for the ranks that share one
    crowded: bool

    def describe(self) -> list[str]:
        lines = [f"{format_ranks(ranks)}: {link} ({why})" for (link, why), ranks in self.links.items()]
        if self.interface:
            lines.append(f"listens on {self.interface.ip} ({self.interface.name}, from {self.interface.why})")
        return lines


def usable_settings() -> Settings:
    settings = Settings.from_environment()
    try:
        if settings.simd and settings.simd != _core.simd_level():
            _core.choose_simd_level(settings.simd)
    except UsageError as error:
        raise UsageError(f"SHOAL_SIMD: {error}") from None
    return settings


def _introduction(rendezvous: str | None) -> Card:
    settings = usable_settings()
    card: Card = {
        "protocol": _core.PROTOCOL_VERSION,
        "transport": settings.transport,
        "algorithms": "; ".join(
            ", ".join(map("=".join, level.items())) or "default"
            for level in (settings.scale_up, settings.scale_out)
        ),
        "host_id": settings.host_id,
        "where": f"{socket.gethostname()}, pid {os.getpid()}",
        "cores": Cores.of_this_process(),
        "shm": _core.shm_address().hex(),
    }
    # Only a hint for other hosts. A job on one host needs no interface at all.
    with suppress(UsageError, OSError):
        card["ip"] = choose_interface(settings, rendezvous, ()).ip
    return card


def _check_agreement(cards: list[Card], numbers: Sequence[int]) -> None:
    remedies = {
        "protocol": "install the same version of Shoal everywhere",
        "transport": "set SHOAL_TRANSPORT alike on all ranks",
        "algorithms": "set SHOAL_SCALE_UP and SHOAL_SCALE_OUT alike on all ranks",
    }
    for field, remedy in remedies.items():
        for number, card in zip(numbers, cards, strict=True):
            if card[field] != cards[0][field]:
                raise MismatchError(
                    f"rank {numbers[0]} ({cards[0]['where']}) uses {field} {cards[0][field]}, but "
                    f"rank {number} ({card['where']}) uses {card[field]}; {remedy}"
                )


def _link_between(own: Card, other: Card) -> tuple[str, str]:
    """Both ends read the same two cards."""
    if own is not other and own["transport"] != "auto":
        return own["transport"], f"SHOAL_TRANSPORT={own['transport']}"
    if own["machine"] != other["machine"]:
        is_routed = "spray" in own and "spray" in other and own["subnet"] != other["subnet"]
        return network_link(is_routed, min(own["interfaces"], other["interfaces"]))
    if own["host_id"] != other["host_id"]:
        return "tcp", "SHOAL_HOST_ID differs"
    return "shm", "on the same host"


def _host_labels(cards: list[Card]) -> list[int]:
    if cards[0]["transport"] != "auto":
        return list(range(len(cards)))
    first: dict[tuple[int, str], int] = {}
    return [first.setdefault((card["machine"], card["host_id"]), rank) for rank, card in enumerate(cards)]


def _listen(meeting: Meeting, cards: list[Card], own: Card, rendezvous: str | None) -> Interface:
    """A second round, so that the choice of interface can depend on where the others are."""
    settings = Settings.from_environment()
    remote = [card for card in cards if card["machine"] != own["machine"]]
    hints = [card["ip"] for card in remote if "ip" in card and not is_loopback(card["ip"])]
    chosen = []

    def listening_card() -> Card:
        interface = choose_interface(settings, rendezvous, hints if remote else None)
        if remote and is_loopback(interface.ip):
            raise UsageError(f"{interface.why}={interface.name} is loopback, which other hosts cannot reach")
        chosen.append(interface)
        ips, subnet = [interface.ip, *further_addresses(settings, interface)], subnet_of(interface.ip)
        card: Card = {"subnet": subnet, "interfaces": len(ips)}
        network = ip_network(subnet)
        may_spray = bool(remote and ips[1:]) or any(ip_address(hint) not in network for hint in hints)
        if settings.transport == "fabric":
            card["fabric"] = _core.fabric_address(interface.ip, *settings.ports)[0].hex()
        if settings.transport in ("auto", "tcp"):
            card["tcp"] = _core.tcp_address(interface.ip, *settings.ports).hex()
        if settings.transport == "spray" or (settings.transport == "auto" and may_spray):
            card["spray"] = _core.spray_address(ips, *settings.spray_options).hex()
        return card

    for card, addition in zip(cards, meeting.again(listening_card), strict=True):
        card.update(addition)
    return chosen[0]


def join(
    group: _core.Group,
    store: Store,
    name: str,
    rank: int,
    numbers: Sequence[int],
    timeout: float,
    *,
    raw: bool,
) -> Paths:
    """Initialises `group` once all its members have come. `numbers` are their ranks in the whole job."""
    rendezvous = rendezvous_host(store)
    meeting = Meeting(Board(store, f"shoal/{name}/"), name, rank, numbers, timeout)
    cards = meeting.open(lambda: _introduction(rendezvous))
    _check_agreement(cards, numbers)
    own = cards[rank]
    hosts = _host_labels(cards)
    interface = _listen(meeting, cards, own, rendezvous) if len(set(hosts)) > 1 else None

    members = []
    links = defaultdict(list)
    for number, host, card in zip(numbers, hosts, cards, strict=True):
        link, why = _link_between(own, card)
        members.append((link, bytes.fromhex(card[link]), host, number, card["where"]))
        if card is not own:
            links[link, why].append(number)
    crowded = is_crowded(Cores(*own["cores"]), [Cores(*card["cores"]) for card in cards])
    if crowded:
        _core.stop_spinning()
    paths = Paths(dict(links), interface, len(set(hosts)), hosts[rank], crowded)
    settings = Settings.from_environment()
    if settings.debug:
        sys.stderr.write(
            "".join(f'shoal: rank {numbers[rank]}, group "{name}": {line}\n' for line in paths.describe())
        )

    _core.Group.__init__(group, int(meeting.epoch, 16), name, rank, members, timeout, raw)
    for operation in settings.scale_up | settings.scale_out:
        group._wish(
            operation, *(level.get(operation, "default") for level in (settings.scale_up, settings.scale_out))
        )
    # Connects the neighbours that pass on word of trouble, and keeps the store's host until all have read it.
    try:
        group.barrier()
    except BaseException:
        group.close()
        raise
    return paths
