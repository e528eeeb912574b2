"""Collectives read the tensors of the backend's allocator where they are, with the same results."""

import os
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import shoal
from shoal.torch import backend_of
from shoal.torch._versions import TORCH
from support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
CPU = torch.device("cpu")


def shared(values):
    return (
        backend_of(dist.group.WORLD)
        .allocate_tensor(len(values), dtype=values.dtype, device=CPU)
        .copy_(values)
    )


def is_zero_copy(operation):
    return backend_of(dist.group.WORLD)._native._taken(operation)[0] == "zero_copy"


def results(place, allocate, count, dtype):
    torch.manual_seed(place.rank)
    values, own = (
        torch.randn(count * place.size).to(dtype),
        slice(place.rank * count, (place.rank + 1) * count),
    )
    dist.all_reduce(total := allocate(values), dist.ReduceOp.AVG)
    dist.reduce_scatter_tensor(part := torch.empty(count, dtype=dtype), allocate(values))
    dist.reduce_scatter_tensor((in_place := allocate(values))[own], in_place, async_op=True).wait()
    dist.all_gather_into_tensor(whole := allocate(values), whole[own])
    return total, part, in_place[own], whole


@pytest.mark.parametrize(("size", "threads"), [(2, "1"), (3, "1"), (3, "2")])
def test_results_have_the_bits_of_ordinary_tensors(size, threads):
    def body(place):
        place.init()
        for count, dtype in ((300_001, torch.bfloat16), (131_072, torch.float32), (1_000_003, torch.float32)):
            right = results(place, torch.clone, count, dtype)
            for is_shared in (True, place.rank != 1):
                assert all(
                    map(
                        torch.equal, results(place, shared if is_shared else torch.clone, count, dtype), right
                    )
                )
                yield [is_zero_copy(name) for name in ("all_reduce", "reduce_scatter", "all_gather")]

    taken = run_ranks(lambda place: list(body(place)), size, "shm", {"SHOAL_THREADS": threads})
    assert taken == [[[True] * 3, [False] * 3] * 3] * size


def test_an_output_inside_another_ranks_block_is_right():
    def body(place):
        place.init()
        values = shared(torch.arange(600_000.0))
        dist.reduce_scatter_tensor(output := values[:300_000], values)
        assert output.equal(2 * torch.arange(600_000.0).chunk(2)[place.rank])

    run_ranks(body, 2)


def test_ranks_that_disagree_on_the_size_fail():
    def body(place):
        place.init()
        with pytest.raises(shoal.MismatchError, match="ranks disagree"):
            dist.all_reduce(shared(torch.ones(300_000 + 300_000 * place.rank)))

    run_ranks(body, 2)


def test_no_rank_returns_what_it_read_from_an_aborted_rank():
    def body(place):
        for delay in range(8):
            group = shoal.torch.create_process_group(place.store(), place.rank, 2, name=str(delay))
            backend = backend_of(group)
            values = backend.allocate_tensor(1 << 23, dtype=torch.float32, device=CPU).fill_(1)
            output = torch.zeros(1 << 22)
            place.meet()
            work = dist.reduce_scatter_tensor(output, values, group=group, async_op=True)
            if place.rank:
                time.sleep(delay * 0.002)
                backend.abort()
                values.fill_(7)
            try:
                work.wait()
            except shoal.AbortedError:
                continue
            assert output.eq(2).all()

    run_ranks(body, 2)


def test_blocks_are_reused_and_their_memory_is_given_back():
    def arena_bytes():
        files = [path for path in Path("/proc/self/fd").iterdir() if "shoal-arena" in os.path.realpath(path)]
        return sum(file.stat().st_blocks * 512 for file in files)

    def body(place):
        place.init()
        assert len({shared(torch.ones(1 << 18)).data_ptr() for _ in range(5)}) == 1
        many = [shared(torch.full((1 << 18,), float(index))) for index in range(40)]
        assert arena_bytes() == 40 << 20
        if (child := os.fork()) == 0:
            many.clear()
            os._exit(0)
        os.waitpid(child, 0)
        assert [tensor.unique().tolist() for tensor in many] == [[index] for index in range(40)]
        many.clear()
        assert arena_bytes() == 16 << 20
        dist.all_reduce(shared(torch.ones(1 << 18)))
        dist.destroy_process_group()
        while "shoal-arena" in Path("/proc/self/maps").read_text():
            time.sleep(0.2)
        assert arena_bytes() == 0

    run_ranks(body, 2, timeout=60)


def test_impossible_sizes_are_refused():
    def body(place):
        allocate = partial(backend_of(place.init()).allocate_tensor, dtype=torch.float32, device=CPU)
        with pytest.raises(shoal.UsageError, match="a number of elements"):
            allocate((1024, 1024))
        with pytest.raises(RuntimeError, match="allocate"):
            allocate(1 << 50)

    run_ranks(body, 2)


def test_a_group_on_several_hosts_allocates_ordinary_tensors():
    def body(place):
        assert not backend_of(place.init()).supports_tensor_alloc(CPU)
        dist.all_reduce(tensor := shared(torch.ones(1 << 19)))
        assert tensor.eq(3).all()

    run_ranks(body, 3, "mixed")


def gradients(wrap):
    torch.manual_seed(0)
    model = wrap(torch.nn.Sequential(torch.nn.Linear(8, 1024), torch.nn.Linear(1024, 512)))
    for step in range(3):
        model(torch.full((8,), step + dist.get_rank() + 1.0)).square().mean().backward()
    return [getattr(each.grad, "_local_tensor", each.grad).clone() for each in model.parameters()]


def test_ddp_uses_the_allocator_on_request():
    def body(place):
        place.init()
        wrap = torch.nn.parallel.DistributedDataParallel
        right = gradients(wrap)
        os.environ["DDP_DISABLE_COMM_MEM"] = "0"
        assert all(map(torch.equal, gradients(wrap), right))
        assert ("shoal-arena" in Path("/proc/self/maps").read_text()) == (TORCH >= (2, 16))

    run_ranks(body, 2)


def test_fsdp_uses_the_allocator_on_request():
    def body(place):
        place.init()
        mesh = dist.init_device_mesh("cpu", (2,))

        def with_allocator(model):
            fully_shard(model, mesh=mesh).set_allocate_memory_from_process_group_for_comm(True)
            return model

        right = gradients(lambda model: fully_shard(model, mesh=mesh))
        assert all(map(torch.equal, gradients(with_allocator), right))
        assert is_zero_copy("all_gather")
        assert is_zero_copy("reduce_scatter")

    run_ranks(body, 2)
