"""The direct path's results, through torch.distributed. The fake GPU runs the kernels in Triton's interpreter."""

import itertools
import os
import time
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist

import shoal
from shoal import _core
from shoal.torch._staging import DTYPES
from shoal.units import KIB, MIB
from support.fake_gpu import view
from support.ranks import bytes_sent, run_ranks

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:ComplexHalf")
REDUCTIONS = ("sum", "product", "min", "max", "avg", "band", "bor", "bxor")


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


def noise(seed, count, dtype):
    """Half of it is any bits, with NaNs and denormals. The rest are numbers whose sums must be rounded."""
    generator = torch.Generator().manual_seed(seed)
    bits = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator)
    tensor = (bits % 2 if dtype is torch.bool else bits).view(dtype)
    if dtype.is_floating_point and dtype.itemsize > 1:
        tensor[::2] = torch.randn(len(tensor[::2]), generator=generator).to(dtype)
    return tensor


def shifted(gpu, tensor, elements):
    """A copy on the GPU that starts `elements` after an aligned address."""
    padding = torch.zeros(elements * tensor.itemsize, dtype=torch.uint8)
    return gpu.put(torch.cat([padding, as_bytes(tensor)])).view(tensor.dtype)[elements:]


def reduced_on_the_cpu(place, tensor, reduction):
    """The result of a second group of the same ranks, which takes raw host memory."""
    if not hasattr(place, "cpu_group"):
        place.cpu_group = _core.Group.__new__(_core.Group)
        shoal.comm.join(place.cpu_group, place.store(), "cpu", place.rank, range(place.size), 60, raw=True)
    result = as_bytes(tensor).clone()
    place.cpu_group.all_reduce((result.data_ptr(), len(tensor), DTYPES[tensor.dtype], result), reduction)
    return result


def all_reduce(gpu, tensor, reduction):
    """On the backend itself, since torch's functions refuse some dtypes and reinterpret others."""
    options = dist.AllreduceOptions()
    options.reduceOp, options.asyncOp = getattr(dist.ReduceOp, reduction.upper()), False
    gpu.backend.allreduce([tensor], options)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_every_dtype_and_reduction_has_the_cpus_bits(gpus, ranks):
    def body(place):
        gpu, checked = gpus.join(place), 0
        # A real GPU compiles each pair, so there only the sums have all dtypes.
        others = DTYPES if gpus.driver and ranks == 3 else (torch.bfloat16, torch.int32)
        pairs = [*itertools.product(DTYPES, ["sum"]), *itertools.product(others, REDUCTIONS[1:])]
        for index, (dtype, reduction) in enumerate(pairs):
            own = noise(100 * index + place.rank, 3001 + index, dtype)
            tensor = shifted(gpu, own, (index + place.rank) % 3)
            try:
                right = reduced_on_the_cpu(place, own, reduction)
            except shoal.UsageError:
                with pytest.raises(shoal.UsageError, match="cannot reduce"):
                    all_reduce(gpu, tensor, reduction)
                continue
            all_reduce(gpu, tensor, reduction)
            assert as_bytes(gpu.get(tensor)).equal(right), (dtype, reduction)
            checked += 1
        assert gpu.backend._direct.description == "direct, through GPU memory"
        return checked

    assert min(run_ranks(body, ranks, timeout=200)) >= 28


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_all_reduce_of_any_size_and_alignment(gpus, ranks):
    def body(place):
        gpu = gpus.join(place)
        # These end around a tile, a round and the switch from one shot to two.
        for count in (0, 1, 8, 16 * KIB - 1, 16 * KIB + 8, 128 * KIB, 128 * KIB + 1, 300_007):
            own = noise(count + place.rank, count, torch.bfloat16)
            tensor = shifted(gpu, own, count % 2 * (1 + place.rank))
            dist.all_reduce(tensor)
            assert as_bytes(gpu.get(tensor)).equal(reduced_on_the_cpu(place, own, "sum")), count

    run_ranks(body, ranks)


def check_every_operation(place, gpu, count, async_op=False):
    rank, ranks = place.rank, place.size
    everyone = [torch.arange(ranks * count, dtype=torch.int32) * (other + 2) % 1009 for other in range(ranks)]
    own, total, last = everyone[rank], sum(everyone), ranks - 1
    blocks = [tensor.view(ranks, count)[rank] for tensor in everyone]

    def gives(right, start, call):
        result = gpu.put(start)
        work = call(result, async_op=async_op)
        assert work.wait() if async_op else work is None
        assert gpu.get(result).equal(right)

    whole, zeros = gpu.put(own), torch.zeros_like(own)
    parts = list(whole.view(ranks, count))
    gives(total, own, dist.all_reduce)
    gives(total // ranks, own, lambda out, **more: dist.all_reduce(out, dist.ReduceOp.AVG, **more))
    gives(total if rank == last else own, own, lambda out, **more: dist.reduce(out, last, **more))
    gives(everyone[last], own, lambda out, **more: dist.broadcast(out, last, **more))
    gives(sum(blocks), zeros[:count], lambda out, **more: dist.reduce_scatter_tensor(out, whole, **more))
    gives(torch.cat(blocks), zeros, lambda out, **more: dist.all_to_all_single(out, whole, **more))
    gives(torch.cat(blocks), own, lambda out, **more: dist.all_to_all_single(out, out, **more))
    firsts = torch.cat([tensor[:count] for tensor in everyone])
    gives(firsts, zeros, lambda out, **more: dist.all_gather_into_tensor(out, parts[0], **more))
    diagonal = torch.cat([tensor.view(ranks, count)[other] for other, tensor in enumerate(everyone)])
    gives(
        diagonal,
        own,
        lambda out, **more: dist.all_gather_into_tensor(out, out.view(ranks, count)[rank], **more),
    )
    gives(
        zeros if rank else firsts,
        zeros,
        lambda out, **more: dist.gather(parts[0], None if rank else list(out.view(ranks, count)), **more),
    )
    gives(blocks[0], zeros[:count], lambda out, **more: dist.scatter(out, None if rank else parts, **more))

    # Rank 0 sends far more than the others know of.
    def split(source, to):
        return count if (source, to) == (0, last) else (source + 2 * to) % 3

    sent, received = (
        [split(rank, to) for to in range(ranks)],
        [split(source, rank) for source in range(ranks)],
    )
    right = torch.cat(
        [
            everyone[source][sum(split(source, to) for to in range(rank)) :][: received[source]]
            for source in range(ranks)
        ]
    )
    gives(
        right,
        0 * right,
        lambda out, **more: dist.all_to_all_single(out, whole[: sum(sent)], received, sent, **more),
    )
    assert gpu.get(whole).equal(own)


@pytest.mark.parametrize(("ranks", "count"), [(1, 5), (2, 70_001), (3, 35_000), (4, 7)])
def test_every_operation_within_a_host(gpus, ranks, count):
    def body(place):
        gpu = gpus.join(place)
        dist.all_reduce(gpu.put(torch.ones(1)))
        before = bytes_sent()
        check_every_operation(place, gpu, count, async_op=ranks % 2 == 1)
        assert bytes_sent() == before

    run_ranks(body, ranks)


@pytest.mark.parametrize(
    ("layout", "ranks", "count"), [("tcp", 2, 5 * MIB // 2 + 3), ("mixed", 3, 1001), ("mixed", 4, 9001)]
)
def test_every_operation_across_hosts(gpus, layout, ranks, count):
    def body(place):
        gpu = gpus.join(place)
        check_every_operation(place, gpu, count, async_op=ranks > 2)
        before = bytes_sent()
        dist.all_reduce(gpu.put(torch.ones(10_000)))
        return bytes_sent() - before

    sent = run_ranks(body, ranks, layout)
    # With two ranks on each host, only the reduced shards reach the links.
    assert ranks != 4 or sum(sent) == 2 * 40_000


def test_calls_return_at_once_and_keep_their_order_across_streams(gpus):
    def body(place):
        gpu = gpus.join(place)
        tensor = gpu.put(torch.full((9000,), place.rank + 1.0))
        dist.all_reduce(tensor)
        gpu.get(tensor)
        gpu.sleep(1)
        start = time.monotonic()
        first = dist.all_reduce(tensor, async_op=True)
        with gpu.other_stream():
            second = dist.all_reduce(tensor, async_op=True)
        second.wait()
        assert time.monotonic() - start < 0.9
        assert not first.is_completed()
        with pytest.raises(shoal.WaitTimeoutError, match=r"has not ended after 0\.01 s"):
            first.wait(timedelta(milliseconds=10))
        assert first.get_future().wait()[0].data_ptr() == tensor.data_ptr()
        assert gpu.get(tensor).eq(12).all()
        assert (first.is_completed(), second.is_completed(), second.exception()) == (True, True, None)

    run_ranks(body, 2)


def test_a_call_waits_only_for_earlier_calls(gpus):
    def body(place):
        gpu = gpus.join(place)
        dist.all_reduce(tensor := gpu.put(torch.ones(3)))
        gpu.get(tensor)
        gpu.sleep(3)
        with gpu.other_stream():
            dist.all_reduce(tensor, async_op=True).wait(timedelta(seconds=2))
            assert gpu.get(tensor).eq(4).all()

    run_ranks(body, 2)


def test_asynchronous_calls_of_two_groups_may_come_in_either_order(gpus):
    def body(place):
        gpu = gpus.join(place, timeout=20)
        calls = [(group, gpu.put(torch.ones(3))) for group in (dist.group.WORLD, dist.new_group())]
        for group, tensor in calls:
            dist.all_reduce(tensor, group=group)
        order = calls[::-1] if place.rank else calls
        for work in [dist.all_reduce(tensor, group=group, async_op=True) for group, tensor in order]:
            work.wait()
        assert all(gpu.get(tensor).eq(4).all() for _, tensor in calls)

    run_ranks(body, 2)


def test_buffers_in_host_memory(gpus):
    def body(place):
        from shoal.device import _arenas

        del _arenas.PLACES["GPU"]
        gpu = gpus.join(place)
        check_every_operation(place, gpu, 20_001, async_op=False)
        assert gpu.backend._direct.description == "direct, through host memory"

    run_ranks(body, 2)


@pytest.mark.parametrize("queues", ["", "1"])
def test_a_receives_future_blocks_no_send_and_its_tensor_may_outlive_the_group(gpus, queues):
    def body(place):
        os.environ.update({"CUDA_DEVICE_MAX_CONNECTIONS": queues} if queues else {})
        gpu, other = gpus.join(place, is_bound=True, timeout=20), 1 - place.rank
        own, got, before = gpu.put(torch.full((3,), place.rank)), gpu.put(torch.full((3,), 7)), bytes_sent()
        future = (receive := dist.irecv(got, other)).get_future()
        dist.send(own, other)
        future.wait()
        receive.wait()
        assert gpu.get(got).eq(other).all()
        assert (bytes_sent() > before) == bool(queues)
        dist.destroy_process_group()
        del own, got, future, receive
        assert gpu.get(gpu.put(torch.ones(3))).eq(1).all()

    run_ranks(body, 2)


def test_a_split_keeps_direct_messages(fakes):
    def body(place):
        gpu = fakes.join(place, is_bound=True)
        part = gpu.backend.split(dist.PrefixStore("part", place.store()), [0, 1], gpu.backend.options)
        tensor, before = gpu.put(torch.full((3,), place.rank + 1)), part._native._counters()[1]
        (part.recv([tensor], 0) if place.rank else part.send([tensor], 1)).wait()
        assert gpu.get(tensor).eq(1).all()
        assert part._native._counters()[1] == before

    run_ranks(body, 2)


def test_a_graph_replays_collectives_and_messages(gpus):
    def body(place):
        gpu = gpus.join(place, is_bound=True)
        tensor, other = gpu.put(torch.ones(50_000)), gpu.put(torch.zeros(50_000))

        def step():
            dist.all_reduce(tensor, async_op=True).wait()
            dist.recv(other, 0) if place.rank else dist.send(tensor, 1)

        replay = gpu.capture(step)
        assert gpu.get(tensor).eq(1).all()
        for _ in range(3):
            replay()
        dist.all_reduce(tensor)
        assert gpu.get(tensor).eq(16).all()
        assert gpu.get(other).eq(8 * place.rank).all()

    run_ranks(body, 2)


def test_a_ring_of_sends_before_their_receives(gpus):
    def body(place):
        gpu = gpus.join(place, is_bound=True)
        following, previous, before = (place.rank + 1) % 3, (place.rank - 1) % 3, bytes_sent()
        for count in (0, 3, MIB + 77):
            own, got = (
                gpu.put(noise(place.rank, count, torch.uint8)),
                gpu.put(torch.zeros(count, dtype=torch.uint8)),
            )
            batch = [
                dist.P2POp(dist.isend, own, following, tag=5),
                dist.P2POp(dist.irecv, got, previous, tag=5),
            ]
            for work in dist.batch_isend_irecv(batch):
                work.wait()
            assert gpu.get(got).equal(noise(previous, count, torch.uint8))
        assert bytes_sent() == before
        with pytest.raises(shoal.UsageError, match="must name its source"):
            dist.recv(got)

    run_ranks(body, 3)


def test_messages_are_staged_unless_the_group_has_a_device_id(gpus):
    def body(place):
        gpu = gpus.join(place)
        dist.all_reduce(tensor := gpu.put(torch.full((5,), place.rank + 1.0)))
        own = gpu.put(gpu.get(tensor) + place.rank)
        dist.recv(own) if place.rank else dist.send(own, 1)
        assert gpu.get(own).eq(3).all()

    run_ranks(body, 2)


def test_strided_and_coalesced_tensors(gpus, monkeypatch):
    def body(place):
        gpu = gpus.join(place, is_bound=True)
        if gpus.driver:  # torch's copies of CPU tensors do not wait for the fake GPU's streams.
            copy = torch.Tensor.copy_
            monkeypatch.setattr(torch.Tensor, "copy_", lambda to, source: copy(to, gpu.get(source)))
        matrix, pair = gpu.put(torch.ones(4, 6)), [gpu.put(torch.ones(3)), gpu.put(torch.full((2,), 2.0))]
        dist.all_reduce(matrix[:, ::2])
        dist.all_reduce_coalesced(pair)
        dist.recv(matrix[:, 1], 0) if place.rank else dist.send(matrix[:, 0], 1)
        assert gpu.get(matrix)[3].tolist() == [2, 1 + place.rank, 2, 1, 2, 1]
        assert [gpu.get(each).tolist() for each in pair] == [[2, 2, 2], [4, 4]]

    run_ranks(body, 2)


def test_the_steps_wrap_around(fakes):
    def body(place):
        gpu = fakes.join(place)
        dist.all_reduce(tensor := gpu.put(torch.ones(20_000)))
        gpu.get(tensor)
        steps = view(gpu.last_argument("steps"), 8).view(np.int32)
        assert steps.all()
        steps[:] = 2**31 - 8 + steps % 4  # The mailbox that comes next stays the same.
        place.meet()
        for _ in range(6):
            dist.all_reduce(tensor)
        assert gpu.get(tensor).eq(128).all()
        assert (steps < 0).all()

    run_ranks(body, 2)
