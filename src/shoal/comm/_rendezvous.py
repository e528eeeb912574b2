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
from shoal.comm._cores import Cores, is_oversubscribed
from shoal.comm._exchange import RankInfo, StoreExchange
from shoal.comm._interface import Interface, choose_interface, further_addresses, is_loopback, subnet_of
from shoal.comm._links import choose_network_link, network_links
from shoal.comm._store import GroupStore, Store, rendezvous_host
from shoal.errors import MismatchError, UsageError
from shoal.settings import Settings
from shoal.units import format_ranks


@dataclass(frozen=True)
class Paths:
    """How one rank reaches the others, and why."""

    links: dict[tuple[str, str], list[int]]  # the ranks of each link and reason
    interface: Interface | None
    hosts: int
    host: int  # the id of this rank's host
    local_ranks: list[int]  # the ranks on that host
    oversubscribed: bool  # whether this host's ranks outnumber their cores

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


def _own_info(rendezvous: str | None) -> RankInfo:
    settings = usable_settings()
    info: RankInfo = {
        "protocol": _core.PROTOCOL_VERSION,
        "transport": settings.transport,
        "algorithms": "; ".join(
            ", ".join(map("=".join, level.items())) or "default"
            for level in (settings.scale_up, settings.scale_out)
        ),
        "threads": settings.threads,
        "device path": f"direct, with {settings.device_sms} SMs and {settings.device_buffer_mib} MiB"
        if settings.device_path == "direct"
        else "staged",
        "host_id": settings.host_id,
        "where": f"{socket.gethostname()}, pid {os.getpid()}",
        "cores": Cores.of_this_process(),
        "shm": _core.listen("shm", settings.link_options([], settings.threads)).hex(),
    }
    # The address is only a hint for other hosts. A job on one host needs no interface at all.
    with suppress(UsageError, OSError):
        info["ip"] = choose_interface(settings, rendezvous, ()).ip
    return info


def _check_agreement(infos: list[RankInfo], global_ranks: Sequence[int]) -> None:
    remedies = {
        "protocol": "install the same version of Shoal everywhere",
        "transport": "set SHOAL_TRANSPORT alike on all ranks",
        "algorithms": "set SHOAL_SCALE_UP and SHOAL_SCALE_OUT alike on all ranks",
        "threads": "set SHOAL_THREADS alike on all ranks",
        "device path": "set SHOAL_DEVICE_PATH, SHOAL_DEVICE_SMS and SHOAL_DEVICE_BUFFER_MIB alike on all ranks",
    }
    for field, remedy in remedies.items():
        for global_rank, info in zip(global_ranks, infos, strict=True):
            if info[field] != infos[0][field]:
                raise MismatchError(
                    f"rank {global_ranks[0]} ({infos[0]['where']}) uses {field} {infos[0][field]}, but "
                    f"rank {global_rank} ({info['where']}) uses {info[field]}; {remedy}"
                )


def _link_between(own: RankInfo, other: RankInfo) -> tuple[str, str]:
    """The link between two ranks, and why. Both ranks decide from the same data, so they agree."""
    if own is not other and own["transport"] != "auto":
        return own["transport"], f"SHOAL_TRANSPORT={own['transport']}"
    if own["machine"] != other["machine"]:
        is_routed = "spray" in own and "spray" in other and own["subnet"] != other["subnet"]
        return choose_network_link(is_routed, min(own["interfaces"], other["interfaces"]))
    if own["host_id"] != other["host_id"]:
        return "tcp", "SHOAL_HOST_ID differs"
    return "shm", "on the same host"


def _host_ids(infos: list[RankInfo]) -> list[int]:
    """A host's id is its lowest rank. If SHOAL_TRANSPORT forces a link, each rank counts as its own host."""
    if infos[0]["transport"] != "auto":
        return list(range(len(infos)))
    first: dict[tuple[int, str], int] = {}
    return [first.setdefault((info["machine"], info["host_id"]), rank) for rank, info in enumerate(infos)]


def _listen(
    exchange: StoreExchange, infos: list[RankInfo], own: RankInfo, rendezvous: str | None
) -> Interface:
    """Listens for other hosts, and adds all ranks' addresses to `infos`.

    This takes a second round of the exchange, because the best interface depends on where the other hosts are.
    """
    settings = Settings.from_environment()
    remote = [info for info in infos if info["machine"] != own["machine"]]
    hints = [info["ip"] for info in remote if "ip" in info and not is_loopback(info["ip"])]
    chosen = []

    def listening_info() -> RankInfo:
        interface = choose_interface(settings, rendezvous, hints if remote else None)
        if remote and is_loopback(interface.ip):
            raise UsageError(f"{interface.why}={interface.name} is loopback, which other hosts cannot reach")
        chosen.append(interface)
        ips, subnet = [interface.ip, *further_addresses(settings, interface)], subnet_of(interface.ip)
        info: RankInfo = {"subnet": subnet, "interfaces": len(ips)}
        network = ip_network(subnet)
        may_spray = bool(remote and ips[1:]) or any(ip_address(hint) not in network for hint in hints)
        for link in network_links(settings.transport, may_spray):
            info[link] = _core.listen(link, settings.link_options(ips, settings.threads)).hex()
        return info

    for info, addition in zip(infos, exchange.next_round(listening_info), strict=True):
        info.update(addition)
    return chosen[0]


def join(
    group: _core.Group,
    store: Store,
    name: str,
    rank: int,
    global_ranks: Sequence[int],
    timeout: float,
    *,
    raw: bool,
) -> Paths:
    """Initialises `group` once all its members have joined. `global_ranks` are their ranks in the whole job.

    If `raw`, the group takes tuples of address, count and dtype (`shoal.torch.as_raw`) instead of arrays.
    """
    rendezvous = rendezvous_host(store)
    exchange = StoreExchange(GroupStore(store, f"shoal/{name}/"), name, rank, global_ranks, timeout)
    infos = exchange.first_round(lambda: _own_info(rendezvous))
    _check_agreement(infos, global_ranks)
    own = infos[rank]
    hosts = _host_ids(infos)
    interface = _listen(exchange, infos, own, rendezvous) if len(set(hosts)) > 1 else None

    members = []
    links = defaultdict(list)
    for global_rank, host, info in zip(global_ranks, hosts, infos, strict=True):
        link, why = _link_between(own, info)
        members.append((link, bytes.fromhex(info[link]), host, global_rank, info["where"]))
        if info is not own:
            links[link, why].append(global_rank)
    oversubscribed = is_oversubscribed(Cores(*own["cores"]), [Cores(*info["cores"]) for info in infos])
    if oversubscribed:
        _core.stop_spinning()
    local_ranks = [other for other, host in enumerate(hosts) if host == hosts[rank]]
    paths = Paths(dict(links), interface, len(set(hosts)), hosts[rank], local_ranks, oversubscribed)
    settings = Settings.from_environment()
    if settings.debug:
        prefix = f'shoal: rank {global_ranks[rank]}, group "{name}"'
        sys.stderr.write("".join(f"{prefix}: {line}\n" for line in paths.describe()))

    _core.Group.__init__(group, int(exchange.epoch, 16), name, rank, members, timeout, raw)
    group._use_threads(own["threads"])
    for operation in settings.scale_up | settings.scale_out:
        up, out = settings.scale_up.get(operation, "default"), settings.scale_out.get(operation, "default")
        group._request_algorithms(operation, up, out)
    # The barrier opens the connections over which ranks report failures. It also keeps the process that serves
    # the store from exiting until all ranks have read the store.
    try:
        group.barrier()
    except BaseException:
        group.close()
        raise
    return paths
