"""The spray link on networks made of namespaces. The protocol's own tests are native, in virtual time."""

import os
import subprocess
import time

import numpy as np
import pytest
from network import empty, routed

import shoal
from shoal import _core
from shoal.settings import Settings
from support.bench import shoal as command
from support.commands import need_namespaces
from support.ranks import DIED, run_ranks


@pytest.fixture
def network():
    need_namespaces("nft")
    with routed(megabits=None) as network:
        yield network


def enter(place, network, interfaces=""):
    network.enter(f"host{place.rank}")
    os.environ["GLOO_SOCKET_IFNAME"] = interfaces


def join(place, network, interfaces=""):
    enter(place, network, interfaces)
    return place.communicator()


def reduce_for(seconds, group):
    end, goes_on = time.monotonic() + seconds, np.ones(1)
    while goes_on[0]:
        for count in (1, 1_000_003):
            pattern = np.arange(count, dtype=np.int32) + int(goes_on[0])
            group.all_reduce(values := pattern * (group.rank + 1))
            assert np.array_equal(values, 3 * pattern)
        goes_on[0] = (goes_on[0] + 1) * (time.monotonic() < end)
        group.broadcast(goes_on, 0)


def paths(place):
    """The UDP paths, and the bytes that went through TCP."""
    tcp, *udp = [
        dict(zip(("from", "to", "alive", "bytes", "resends"), row, strict=False))
        for row in _core.path_counters()
    ]
    place.meet()
    return udp, tcp["bytes"]


def total(rows, field):
    return sum(row[field] for row in rows)


def run(network, seconds=0.5, meanwhile=None, **environment):
    def body(place):
        group = join(place, network)
        reduce_for(seconds, group)
        if meanwhile:
            meanwhile() if place.rank == 0 else None
            reduce_for(2 * seconds, group)
        return paths(place)

    return run_ranks(body, 2, environment=environment)[0]


@pytest.mark.parametrize(
    "environment",
    [{}, {"SHOAL_CONGESTION": "credits"}, {"SHOAL_CONGESTION": "cubic", "SHOAL_UDP_OFFLOAD": "0"}],
)
def test_it_is_chosen_beyond_a_router_and_repairs_loss(network, environment, capfd):
    network.drop("ip protocol udp numgen random mod 20 == 0")
    udp, through_tcp = run(network, **environment)
    assert total(udp, "bytes") > 4_000_000 > through_tcp
    assert total(udp, "resends") > 0
    assert capfd.readouterr().err == ""


def test_a_path_that_is_cut_in_mid_run_is_left(network):
    udp, _ = run(network, meanwhile=lambda: network.drop('oifname "path0"'))
    assert 0 < total(udp, "alive") < len(udp) == 64


@pytest.mark.parametrize("from_the_start", [True, False])
def test_where_udp_is_blocked_tcp_takes_over_and_says_so_once(network, from_the_start, capfd):
    def block():
        network.drop("ip protocol udp")

    block() if from_the_start else None
    udp, through_tcp = run(network, 1, None if from_the_start else block)
    assert (total(udp, "alive"), through_tcp > 4_000_000) == (0, True)
    assert capfd.readouterr().err.count("UDP does not get through") == 2


@pytest.mark.parametrize("routers_say_so", [True, False])
def test_a_smaller_mtu_on_the_way_is_respected(network, routers_say_so):
    for router in ("left", "right"):
        network.run(router, "for path in 0 1 2 3; do ip link set path$path mtu 1300; done")
    if not routers_say_so:
        network.drop("ip protocol udp ip length > 1300")
    udp, _ = run(network, 1.5, SHOAL_UDP_OFFLOAD="0")
    assert total(udp, "bytes") > 4_000_000


def test_a_range_of_ports_is_all_that_must_be_open(network):
    for protocol in ("tcp", "udp"):
        network.drop(f"{protocol} dport != 40000-40001" + " tcp sport != 40000-40001" * (protocol == "tcp"))
    udp, _ = run(network, SHOAL_PORT_RANGE="40000-40001", SHOAL_PATHS="8")
    assert total(udp, "alive") == len(udp) == 8


def test_a_cut_tcp_path_does_not_end_the_job(network):
    def body(place):
        reduce_for(0.2, group := join(place, network))
        if place.rank == 0:
            network.drop("ip protocol tcp")
        place.meet()
        # A peer that pauses is probed over TCP too.
        if place.rank:
            subprocess.run(
                ["sh", "-c", "kill -STOP $PPID; sleep 0.5; kill -CONT $PPID"], check=True, timeout=10
            )
        reduce_for(3, group)

    for host in ("host0", "host1"):
        network.run(host, "echo 1 > /proc/sys/net/ipv4/tcp_retries2")
    run_ranks(body, 2)


def test_a_first_group_on_loopback_does_not_keep_udp_there(network):
    def body(place):
        enter(place, network)
        _core.listen("spray", Settings.from_environment().link_options(["127.0.0.1"]))
        reduce_for(0.5, place.communicator())
        return total(paths(place)[0], "bytes")

    assert min(run_ranks(body, 2)) > 4_000_000


def test_several_interfaces_share_the_load():
    def body(place):
        reduce_for(0.5, join(place, network, "one,two"))
        return paths(place)[0]

    need_namespaces()
    with empty() as network:
        network.add("host0", "host1")
        network.join("host0", "host1", "one", "10.0.1")
        network.join("host0", "host1", "two", "10.0.2")
        used = {(path["from"][:8], path["to"][:8]) for path in run_ranks(body, 2)[0] if path["bytes"]}
    assert used == {("10.0.1.1", "10.0.1.2"), ("10.0.2.1", "10.0.2.2")}


def test_an_exit_is_an_error_within_two_seconds(network):
    def body(place):
        reduce_for(0.2, group := join(place, network))
        place.die() if place.rank else None
        with pytest.raises(shoal.PeerError, match="rank 1"):
            group.all_reduce(np.ones(1_000_000))
        return place.seconds_since_death()

    seconds, end = run_ranks(body, 2, may_die=[1])
    assert (seconds < 2, end) == (True, DIED)


def test_the_benchmark_shows_the_paths():
    result = command(
        "bench",
        "-n",
        2,
        "--backend",
        "shoal",
        "-b",
        "4M",
        "-e",
        "4M",
        SHOAL_TRANSPORT="spray",
        SHOAL_PATHS="4",
    )
    assert result.code == 0
    assert result.out.partition("Paths of the spray link")[2].count("127.0.0.1") >= 8
