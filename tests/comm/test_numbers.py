import hashlib
import os
import time

import numpy as np
import psutil
import pytest
import torch

from support.ranks import LAYOUTS, run_ranks


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bits_are_the_same_on_every_rank_and_in_every_run(layout):
    def digest(place, disturbed):
        if disturbed and place.rank == 1 and os.uname().machine == "x86_64":
            os.environ["SHOAL_SIMD"] = "sse2"
        group, hashed = place.communicator(), hashlib.sha256()
        random = torch.Generator().manual_seed(place.rank)
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            for count in (5, 3001, 700_001):
                for op in ("sum", "avg", "product", "max"):
                    values = torch.randn(count, generator=random).to(dtype)
                    values[:3] = torch.tensor([float("nan") * (-1) ** place.rank, -0.0 * place.rank, 1e-39])
                    if disturbed:
                        time.sleep(0.001 * ((place.rank + count) % 3))
                        torch.set_flush_denormal(place.rank == 2)
                    if request := group.all_reduce(values, op, async_op=disturbed):
                        request.wait()
                    torch.set_flush_denormal(False)
                    hashed.update(values.view(torch.uint8).numpy())
        return hashed.hexdigest()

    calm = run_ranks(lambda place: digest(place, False), 5, layout)
    disturbed = run_ranks(lambda place: digest(place, True), 5, layout)
    assert len({*calm, *disturbed}) == 1


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_pair_of_float8_values_reduces_as_in_float32(dtype):
    def body(place):
        group = place.communicator()
        pairs = torch.cartesian_prod(*[torch.arange(256, dtype=torch.uint8)] * 2).T.contiguous().view(dtype)
        one, other = pairs.float()
        wide = {"sum": one + other, "avg": (one + other) / 2, "product": one * other}
        for op, expected in (wide | {"min": one.minimum(other), "max": one.maximum(other)}).items():
            values = pairs[place.rank].clone()
            group.all_reduce(values, op)
            if dtype == torch.float8_e4m3fn:
                expected = expected.clamp(-448, 448)
            torch.testing.assert_close(
                values.float(), expected.to(dtype).float(), rtol=0, atol=0, equal_nan=True
            )

    run_ranks(body, 2)


def test_half_types_round_once_within_each_of_two_hosts():
    def body(place):
        group = place.communicator()
        # Each host holds 256, 1 and 1, whose sum in bfloat16 steps would stay 256.
        for count in (1, 200_000):
            values = torch.full((6 * count,), 256 if place.rank < 2 else 1, dtype=torch.bfloat16)
            block = torch.empty(count, dtype=torch.bfloat16)
            group.reduce_scatter(block, values)
            group.all_reduce(values)
            assert block.eq(516).all()
            assert values.eq(516).all()

    run_ranks(body, 6, "mixed")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_long_buffers_take_many_chunks_and_no_more_memory(layout):
    def body(place):
        group, process = place.communicator(), psutil.Process()
        pattern = np.resize(np.arange(1009, dtype=np.int32), 3 * 8_000_001)
        values, part = pattern.copy(), pattern[: len(pattern) // 3].copy()
        group.all_reduce(np.zeros(1 << 18))
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")  # resets the peak
        before = process.memory_info().rss
        time.sleep(0.3 * place.rank)  # early ranks must not pile their data up
        group.all_reduce(values)
        group.reduce_scatter(part, values)
        group.all_gather(values, part)
        group.reduce(values, 2)
        group.broadcast(values, 2)
        with open("/proc/self/status") as file:
            peak = next(int(line.split()[1]) << 10 for line in file if line.startswith("VmHWM"))
        assert np.array_equal(values, pattern * 27)
        assert peak - before < values.nbytes / 3

    run_ranks(body, 3, layout)


@pytest.mark.skipif(psutil.virtual_memory().available < 8 << 30, reason="takes 5 GiB of memory")
@pytest.mark.parametrize("layout", ["shm", "tcp"])
def test_more_than_2_gib_and_2_to_the_31_elements(layout):
    def body(place):
        place.init()
        values = torch.empty((1 << 31) + 4099, dtype=torch.uint8)
        marks = [0, 1 << 30, (1 << 31) - 1, 1 << 31, len(values) - 1]

        def refill():
            values.fill_(place.rank + 1)
            values[marks] = torch.arange(10, 15, dtype=torch.uint8) * (place.rank + 1)

        def expect(factor):
            assert values[marks].tolist() == [mark * factor for mark in range(10, 15)]
            values[marks] = factor
            assert values.numpy().min() == values.numpy().max() == factor

        refill()
        torch.distributed.all_reduce(values)
        expect(3)
        refill()
        torch.distributed.broadcast(values, 1)
        expect(2)
        refill()
        torch.distributed.recv(values, 0) if place.rank else torch.distributed.send(values, 1)
        expect(1)

    run_ranks(body, 2, layout, timeout=200)
