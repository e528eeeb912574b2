"""Collectives on the fabric link, with libfabric's software providers."""

import ctypes
import os
import re
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import shoal
from shoal.p2p import Agent
from shoal.units import MIB
from support.agents import add, noise, serving
from support.commands import python, run
from support.ranks import DIED, FABRICS, run_ranks

RXM = {"FI_PROVIDER": "tcp;ofi_rxm"}


@pytest.fixture(scope="module")
def mock_library(tmp_path_factory):
    """A process that has loaded this file finds it as libfabric.so.1."""

    def find(place):
        ctypes.CDLL("libfabric.so.1")
        return next(
            region.path for region in psutil.Process().memory_maps() if "/libfabric.so" in region.path
        )

    (real,) = run_ranks(find, 1, "fabric tcp")
    path = str(tmp_path_factory.mktemp("mock") / "libfabric.so.1")
    options = ["-std=c++20", "-shared", "-fPIC", "-Wl,-soname,libfabric.so.1", f'-DREAL_LIBRARY="{real}"']
    result = run(["c++", *options, Path(__file__).with_name("mock_libfabric.cpp"), "-o", path, "-ldl"])
    assert result.returncode == 0, result.stderr
    return path


@pytest.mark.parametrize("layout", FABRICS)
def test_collectives_are_right_and_an_exit_is_named(layout):
    def body(place):
        group = place.communicator()
        assert {link for link, _ in group._paths.links} == {"fabric"}
        for count in (0, 1, 1000, 700_001):
            pattern = np.arange(3 * count, dtype=np.int64)
            group.all_reduce(values := pattern + place.rank)
            assert np.array_equal(values, 3 * pattern + 3)
            group.all_to_all(values, pattern + place.rank)
            block = pattern[place.rank * count :][:count]
            assert np.array_equal(values, np.concatenate([block + rank for rank in range(3)]))
        place.meet()
        if place.rank == 2:
            time.sleep(
                0.3
            )  # In libfabric 1.17, a process that is killed at work leaves a lock of shm's taken.
            place.die()
        time.sleep(0.4)
        with pytest.raises(shoal.PeerError, match=r"rank 2 .* exited"):
            group.all_reduce(values)
        return place.seconds_since_death() < 2

    assert run_ranks(body, 3, layout, may_die=[2]) == [True, True, DIED]


def test_loading_libfabric_leaves_ctrl_c_to_python():
    def body(place):
        place.communicator().barrier()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)

    run_ranks(body, 2, "fabric tcp")


def test_a_missing_provider_is_named():
    def body(place):
        with pytest.raises(shoal.UsageError, match=r"no provider .* under FI_PROVIDER=absent"):
            place.communicator()

    run_ranks(body, 2, "fabric tcp", {"FI_PROVIDER": "absent"}, timeout=30)


def test_all_else_works_where_libfabric_cannot_be_loaded(tmp_path):
    (tmp_path / "libfabric.so.1").write_text("no library")
    code = """
        import os, shoal
        from shoal.p2p import Agent
        agent = Agent()
        agent.notify(agent.add_peer(agent.metadata()), "").wait()
        os.environ["SHOAL_TRANSPORT"] = "fabric"
        try:
            Agent()
        except shoal.UsageError as error:
            print(error)
    """
    result = run(python(code), LD_LIBRARY_PATH=str(tmp_path))
    assert result.returncode == 0, result.stderr
    assert "libfabric" in result.stdout


@pytest.mark.parametrize("card", [{"MOCK_EFA": "1"}, {"MOCK_MAX_SIZE": "40000"}], ids=["efa-direct", "limit"])
def test_long_messages_and_reads_arrive_on_a_card_with_a_size_limit(mock_library, card):
    def body(place):
        ctypes.CDLL(mock_library)
        place.communicator(timeout=10).all_reduce(values := np.arange(100_000))
        assert np.array_equal(values, 2 * np.arange(100_000))
        agent, region = serving(place, memory := noise(200_000, place.rank))
        if place.rank == 0:
            agent.read(
                region.blocks([0], [200_000]), add(place, agent, 1)["memory"].blocks([0], [200_000])
            ).wait()
        place.meet()
        assert np.array_equal(memory, noise(200_000, 1))

    run_ranks(body, 2, "fabric tcp", card, timeout=30)


def test_a_size_limit_that_is_too_low_is_named(mock_library):
    def body(place):
        ctypes.CDLL(mock_library)
        with pytest.raises(shoal.PeerError) as caught:
            place.communicator(timeout=10).barrier()
        return str(caught.value)

    errors = run_ranks(body, 2, "fabric tcp", {"MOCK_MAX_SIZE": "8192"}, timeout=30)
    assert any("sends at most 8192 bytes" in error for error in errors)


@pytest.mark.parametrize("library_is_older", [False, True])
def test_the_api_version_is_the_lower_of_the_headers_and_the_librarys(mock_library, library_is_older):
    def body(place):
        mock = ctypes.CDLL(mock_library)
        Agent()
        return divmod(ctypes.c_uint32.in_dll(mock, "asked_version").value, 1 << 16)

    header = Path("/usr/include/rdma/fabric.h").read_text()
    headers = tuple(map(int, re.findall(r"#define FI_M(?:AJ|IN)OR_VERSION (\d+)", header)))
    environment, expected = ({"MOCK_VERSION": "10"}, (1, 10)) if library_is_older else ({}, headers)
    assert run_ranks(body, 1, "fabric tcp", environment) == [expected]


@pytest.mark.parametrize(("environment", "expected"), [({}, b"0"), ({"FI_MR_CACHE_MAX_COUNT": "7"}, b"7")])
def test_the_registration_cache_is_off_unless_the_user_has_set_it(mock_library, environment, expected):
    def body(place):
        mock = ctypes.CDLL(mock_library)
        Agent()
        return (ctypes.c_char * 32).in_dll(mock, "cache_count").value

    assert run_ranks(body, 1, "fabric tcp", environment) == [expected]


def test_a_peer_takes_little_memory_under_rxm():
    def body(place):
        hub, *others = (Agent() for _ in range(4))
        before = psutil.Process().memory_info().rss
        for other in others:
            hub.notify(hub.add_peer(other.metadata()), "x" * 20_000).wait()
        return (psutil.Process().memory_info().rss - before) / (2 * len(others))

    assert run_ranks(body, 1, "fabric tcp", RXM)[0] < 20 * MIB


def test_peers_with_different_rxm_buffers_are_told_so():
    def body(place):
        os.environ.update({"FI_OFI_RXM_BUFFER_SIZE": "2048"} if place.rank else {})
        agent, _ = serving(place, np.zeros(1))
        with pytest.raises(shoal.PeerError) as caught:
            agent.notify(add(place, agent, 1 - place.rank), "").wait()
        place.meet()
        return str(caught.value)

    errors = run_ranks(body, 2, "fabric tcp", RXM, timeout=20)
    assert all("set FI_OFI_RXM_BUFFER_SIZE alike" in error for error in errors), errors
