"""Device tensors, staged through host buffers. The CUDA tests skip without a GPU."""

import numpy as np
import pytest
import torch

import shoal
from shoal.p2p import Agent, Blocks, _staging
from shoal.units import KIB, MIB
from support.agents import add, collect, noise, publish, serving
from support.devices import GPUS, Remote, needs_gpu
from support.ranks import run_ranks

DEVICES = ["made up", *(pytest.param(name, marks=needs_gpu) for name in ("cuda", "cuda direct"))]


def on(device, values):
    """The tensor, and how to see its bytes."""
    tensor = torch.from_numpy(values).view(torch.float16)
    if device.startswith("cuda"):
        return (tensor := tensor.cuda()), lambda: tensor.view(torch.uint8).cpu().numpy()
    return Remote(tensor) if device == "made up" else tensor, lambda: values


@pytest.mark.parametrize("link", ["shm", "tcp", "fabric tcp"])
@pytest.mark.parametrize("device", DEVICES)
def test_blocks_move_between_any_mix_of_host_and_device(device, link):
    size = 6 * MIB
    shapes = [
        lambda region, side: region,
        lambda region, side: region.blocks(11 + side, 100),
        lambda region, side: region.split(8 * KIB)[np.random.default_rng(side).permutation(768)[:500]],
        lambda region, side: region.blocks(np.arange(300) * (9001 + side), np.arange(300) * 17),
    ]
    offsets = [
        lambda side: np.arange(size),
        lambda side: np.arange(100) + 11 + side,
        lambda side: (
            np.arange(size).reshape(768, -1)[np.random.default_rng(side).permutation(768)[:500]].ravel()
        ),
        lambda side: np.concatenate([np.arange(n * 17) + n * (9001 + side) for n in range(300)]),
    ]

    def body(place):
        if device.startswith("cuda"):
            torch.cuda.set_device(place.rank % GPUS)
        agent = Agent(f"agent{place.rank}", timeout=30)
        expected = [[noise(size, 3 * rank + index) for index in range(3)] for rank in range(2)]
        tensors = [
            on(kind, values.copy())
            for kind, values in zip([device, device, "cpu"], expected[place.rank], strict=True)
        ]
        regions = [agent.register(tensor, writable=True) for tensor, _ in tensors]
        publish(place, agent)
        theirs = list(add(place, agent, 1 - place.rank).regions.values())
        for step in range(8):
            shape, writes, order = step % 4, step < 4, np.roll(range(3), step)
            for index, far in enumerate(order):
                here, there = offsets[shape](0), offsets[shape](1)
                if writes:
                    expected[1][far][there] = expected[0][index][here]
                else:
                    expected[0][index][here] = expected[1][far][there]
            if place.rank == 0:
                local = Blocks.join(shapes[shape](region, 0) for region in regions)
                remote = Blocks.join(shapes[shape](theirs[far], 1) for far in order)
                (agent.write if writes else agent.read)(local, remote, notify="").wait()
            else:
                collect(agent, 1)
            for (_, see), values in zip(tensors, expected[place.rank], strict=True):
                assert np.array_equal(see(), values), step
            place.meet()
        agent.deregister(*regions)

    run_ranks(body, 2, link, {"SHOAL_DEVICE_PATH": "direct" if "direct" in device else "staged"})


@pytest.mark.parametrize("broken", [0, 1])
def test_a_devices_failure_reaches_the_initiator_and_staging_stays_bounded(broken):
    def body(place):
        agent, region = serving(
            place, Remote(own := torch.full((96 * MIB,), place.rank + 1, dtype=torch.uint8)), threads=1
        )
        working = _staging._copy
        if place.rank == broken:
            _staging._copy = lambda *_: (_ for _ in ()).throw(RuntimeError("the device fell off the bus"))
        remote = add(place, agent, 1 - place.rank)["memory"]
        place.meet()
        for start in (agent.write, agent.read) if place.rank == 0 else ():
            for size in (100, 3 * MIB):
                with pytest.raises(
                    shoal.ShoalError, match="could not be copied: the device fell off the bus"
                ):
                    start(region.blocks(0, size), remote.blocks(0, size), notify="never").wait()
        place.meet()
        _staging._copy = working
        place.meet()
        agent.write(region, remote, notify="done").wait() if place.rank == 0 else collect(agent, 1)
        assert own.eq(1).all()
        return len(agent._registry._staging._buffers)

    assert all(1 < buffers <= 20 for buffers in run_ranks(body, 2))


@needs_gpu
def test_a_write_follows_the_current_stream_and_raw_device_ranges_work():
    def body(place):
        tensor, agent = torch.zeros(1 << 22, device="cuda"), Agent(f"agent{place.rank}")
        region = agent.register_range(
            tensor.data_ptr(), tensor.nbytes, "memory", writable=True, on_device=True
        )
        torch.cuda.synchronize()
        publish(place, agent)
        if place.rank == 0:
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(500_000_000)
                tensor += 7
                agent.write(region, add(place, agent, 1)["memory"], notify="").wait()
        else:
            collect(agent, 1)
        assert tensor.eq(7).all()

    run_ranks(body, 2)
