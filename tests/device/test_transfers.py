"""One-sided transfers on the direct path, on the fake GPU. tests/p2p has those on a real one."""

import os
import sys
import time

import numpy as np
import pytest

import shoal
from shoal.p2p import Agent
from shoal.units import KIB, MIB
from support.agents import add, collect, noise, publish
from support.fake_gpu import FakeGpu
from support.ranks import run_ranks

SIZE = 4 * MIB


def start(place, driver, *, vendor="cuda", is_shareable=True, size=SIZE):
    """The region starts inside its allocation, as a tensor does in a segment of torch's allocator."""
    os.environ["SHOAL_DEVICE_PATH"] = "direct"
    gpu, agent = FakeGpu(driver, vendor, place.rank), Agent(f"agent{place.rank}", timeout=30, threads=2)
    gpu.address, seen = gpu.allocate(noise(size + 512, place.rank), is_shareable=is_shareable)
    region = agent.register_range(gpu.address + 512, size, "memory", writable=True, on_device=True)
    publish(place, agent)
    return gpu, agent, region, seen[512:], add(place, agent, 1 - place.rank)["memory"]


def shapes(side):
    pages = np.random.default_rng(side).permutation(SIZE // (32 * KIB))[:48]
    return [
        ([0], [SIZE]),
        ([11 + side], [100]),
        (pages * 32 * KIB, np.full(48, 32 * KIB)),
        (np.arange(30) * (90_001 + side), np.arange(30) * 1700),
    ]


@pytest.mark.parametrize(
    ("how", "layout"),
    [("mapped", "shm"), ("hip", "shm"), ("unshareable", "shm"), ("refused", "shm"), ("far", "tcp")],
)
def test_blocks_move_between_gpus_and_nothing_is_left(fake_driver, how, layout):
    def body(place):
        vendor = "hip" if how == "hip" else "cuda"
        gpu, agent, region, seen, remote = start(
            place, fake_driver, vendor=vendor, is_shareable=how != "unshareable"
        )
        gpu["has no peer access"] = how == "refused"
        right = [noise(SIZE + 512, rank)[512:] for rank in range(2)]
        for step in range(8):
            (here, sizes), (there, _), writes = shapes(0)[3 - step % 4], shapes(1)[3 - step % 4], step % 3 > 0
            for local, far, size in zip(here, there, sizes, strict=True):
                ours, theirs = right[0][local : local + size], right[1][far : far + size]
                (theirs if writes else ours)[:] = ours if writes else theirs
            if place.rank == 0:
                move = agent.write if writes else agent.read
                move(region.blocks(here, sizes), remote.blocks(there, sizes), notify="").wait()
            else:
                collect(agent, 1)
            assert np.array_equal(seen, right[place.rank]), step
            place.meet()
        work = gpu["copies"], gpu["launches"]
        agent.deregister(region)
        gpu.free(gpu.address)
        place.meet()
        agent.close()
        gpu.assert_nothing_is_left()
        return work

    initiator, target = run_ranks(body, 2, layout)
    if how in ("mapped", "hip"):
        # The target's GPU does nothing, and the initiator's runs one kernel for each scattered transfer.
        assert target == (0, 0)
        assert initiator[0] == 4
        assert 4 <= initiator[1] <= 6
    else:
        assert min(*initiator, *target) > 0


def test_host_memory_on_either_side_and_no_triton(fake_driver):
    def body(place):
        os.environ["SHOAL_DEVICE_PATH"] = "direct"
        gpu, agent, values = FakeGpu(fake_driver), Agent(f"agent{place.rank}"), noise(SIZE, place.rank)
        del sys.modules["shoal.device._compile"], sys.modules["shoal.device"]._compile
        sys.modules["triton"] = None
        if place.rank == 0:
            address, values = gpu.allocate(values)
            with pytest.warns(UserWarning, match="one by one: Triton cannot be imported"):
                region = agent.register_range(address, SIZE, "memory", writable=True, on_device=True)
        else:
            region = agent.register(values, "memory", writable=True)
        publish(place, agent)
        remote = add(place, agent, 1 - place.rank)["memory"]
        own, other = slice(place.rank, None, 2), slice(1 - place.rank, None, 2)
        agent.write(region.split(64 * KIB)[own], remote.split(64 * KIB)[own], notify="").wait()
        collect(agent, 1)
        assert np.array_equal(
            values.reshape(64, -1)[other], noise(SIZE, 1 - place.rank).reshape(64, -1)[other]
        )
        place.meet()

    run_ranks(body, 2)


@pytest.mark.parametrize("layout", ["shm", "tcp"])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_kill_in_the_middle_of_a_copy(fake_driver, layout, victim):
    def body(place):
        gpu, agent, region, seen, remote = start(place, fake_driver, size=32 * MIB)
        gpu["delay us"] = 30_000
        transfer = agent.read(region, remote) if place.rank == 0 else None
        while place.rank == 0 and gpu["copies"] == 0:
            time.sleep(0.001)
        place.meet()
        if place.rank == victim:
            place.die()
        if transfer:
            with pytest.raises(shoal.PeerError, match="agent1"):
                transfer.wait()
        agent.deregister(region)
        assert place.seconds_since_death() < 2
        seen[:] = 0
        time.sleep(0.2)
        assert not seen.any()
        gpu.free(gpu.address)
        agent.close()
        gpu.assert_nothing_is_left()

    run_ranks(body, 2, layout, may_die=[victim])


@pytest.mark.parametrize(("layout", "broken"), [("shm", 0), ("tcp", 0), ("tcp", 1)])
def test_a_gpus_failure_reaches_the_initiator(fake_driver, layout, broken):
    def body(place):
        gpu, agent, region, _, remote = start(place, fake_driver)
        gpu["crashes"] = place.rank == broken
        place.meet()
        if place.rank == 0:
            with pytest.raises(shoal.ShoalError, match=r"could not be copied: .*unspecified launch failure"):
                agent.write(region, remote, notify="never").wait()
        place.meet()
        assert agent.notifications() == []

    run_ranks(body, 2, layout)


def test_a_range_must_be_a_gpus_memory(fake_driver):
    def body(_):
        os.environ["SHOAL_DEVICE_PATH"] = "direct"
        gpu, values = FakeGpu(fake_driver), noise(KIB, 0)
        for address, size in ((values.ctypes.data, KIB), (gpu.allocate(values)[0], KIB + 1)):
            with pytest.raises(shoal.UsageError, match="not memory of a GPU"):
                Agent().register_range(address, size, on_device=True)

    run_ranks(body, 1)
