"""Hosts made of network namespaces, which share a host name and a boot id."""

import os
import subprocess

import pytest

from support.commands import launched, need_namespaces, python

JOB = python("""
    import torch, torch.distributed as dist
    dist.init_process_group("shoal")
    for count in (3, 3_000_000):
        values = torch.full((count,), dist.get_rank() + 1.0)
        dist.all_reduce(values)
        assert values.eq(sum(range(dist.get_world_size() + 1))).all()
    dist.barrier()
""")


@pytest.fixture(scope="module")
def hosts():
    """Each one's first interface is a `decoy` that leads nowhere."""
    need_namespaces()
    names = [f"shoal-test-{os.getpid()}-{index}" for index in range(2)]

    def ip(arguments):
        subprocess.run(["ip", *arguments.split()], check=True, timeout=20)

    try:
        for name in names:
            ip(f"netns add {name}")
            ip(f"-n {name} link add decoy type veth peer name dead-end")
        ip(f"-n {names[0]} link add cluster type veth peer name cluster netns {names[1]}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.{number}.0.1/24 dev decoy")
            ip(f"-n {name} address add 10.77.0.{number}/24 dev cluster")
            ip(f"-n {name} address add fd77::{number}/64 dev cluster nodad")
            for device in ("lo", "decoy", "dead-end", "cluster"):
                ip(f"-n {name} link set {device} up")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], timeout=20)


@pytest.mark.parametrize(
    ("first_host_calls_it", "rendezvous", "second_listens_on"),
    [
        ("10.77.0.1", "10.77.0.1", "10.77.0.2"),
        ("fd77::1", "fd77::1", "fd77::2"),
        ("127.0.1.1", "10.77.0.1", "10.77.0.2"),  # as Debian resolves a host's own name
    ],
)
def test_the_interface_follows_the_route_to_the_rendezvous(
    hosts, first_host_calls_it, rendezvous, second_listens_on
):
    each = [{"MASTER_ADDR": address} for address in (first_host_calls_it, rendezvous, first_host_calls_it)]
    results = launched(JOB, 3, [hosts[0], hosts[1], hosts[0]], each, SHOAL_DEBUG="1", GLOO_SOCKET_IFNAME="")
    assert [result.returncode for result in results] == [0, 0, 0], results
    assert "rank 2: shm (on the same host)" in results[0].stderr
    assert "rank 1: tcp (on another host" in results[0].stderr
    assert f"listens on {rendezvous} (cluster" in results[0].stderr
    assert f"listens on {second_listens_on} (cluster" in results[1].stderr


def test_loopback_is_refused_across_hosts(hosts):
    for result in launched(JOB, 2, hosts, MASTER_ADDR="10.77.0.1", GLOO_SOCKET_IFNAME="lo"):
        assert "GLOO_SOCKET_IFNAME=lo is loopback, which other hosts cannot reach" in result.stderr


def test_a_tiny_dev_shm_is_enough():
    need_namespaces()
    container = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64k none /dev/shm && exec "$@"',
        "-",
    ]
    results = launched(JOB, 2, [container] * 2, SHOAL_DEBUG="1")
    assert [result.returncode for result in results] == [0, 0], results
    assert "rank 1: shm" in results[0].stderr
