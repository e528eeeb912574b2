"""Tensors that are not in host memory. The CUDA tests skip without a GPU."""

import pytest
import torch
import torch.distributed as dist

from shoal.device import copy_stream
from shoal.torch import backend_of
from support.devices import GPUS, Remote, needs_gpu
from support.ranks import run_ranks


def check_collectives(rank, to_device, to_host, async_op):
    """On the backend itself, since torch's dispatcher would unwrap the made-up device's tensors."""
    backend = dist.group.WORLD._get_backend(torch.device("cuda"))
    own, pair = torch.tensor([rank + 1.0]), torch.tensor([1.0, 2.0])

    def gives(expected, start, call):
        result = to_device(start.clone())
        work = call(result)
        assert async_op or work.is_completed() or call is message
        work.get_future().wait()
        assert torch.equal(to_host(result), expected)

    def options(kind, **fields):
        made = getattr(torch._C._distributed_c10d, f"{kind}Options")()
        for name, value in (fields | {"asyncOp": async_op}).items():
            setattr(made, name, value)
        return made

    def message(out):
        return backend.recv([out], 0) if rank else backend.send([out], 1)

    gives(torch.tensor([3.0]), own, lambda out: backend.allreduce([out], options("Allreduce")))
    gives(pair[1:], own, lambda out: backend.broadcast([out], options("Broadcast", rootRank=1)))
    gives(pair, 0 * pair, lambda out: backend.all_gather_single(out, to_device(own), options("Allgather")))
    gives(
        2 * own,
        own,
        lambda out: backend.reduce_scatter_single(out, to_device(pair), options("ReduceScatter")),
    )
    twice = to_device(own.repeat(2))
    gives(pair, 0 * pair, lambda out: backend.all_to_all_single(out, twice, [], [], options("AllToAll")))
    gives(pair[:1], own, message)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("device", ["made up", pytest.param("cuda", marks=needs_gpu)])
def test_device_tensors_go_through_host_memory(device, async_op):
    def body(place):
        place.init()
        moves = (
            (torch.Tensor.cuda, torch.Tensor.cpu)
            if device == "cuda"
            else (Remote, lambda tensor: tensor.held)
        )
        check_collectives(place.rank, *moves, async_op)

    run_ranks(body, 2)


@needs_gpu
def test_cuda_streams_stay_in_order():
    def body(place):
        place.init()
        producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
        with torch.cuda.stream(producer):
            tensor = torch.zeros(1 << 24, device="cuda")
            torch.cuda._sleep(500_000_000)
            tensor += place.rank + 1
            work = dist.all_reduce(tensor, async_op=True)
        with torch.cuda.stream(consumer):
            work.wait()
            assert tensor.eq(3).all()

    run_ranks(body, 2)


@needs_gpu
@pytest.mark.parametrize("path", ["staged", "direct"])
def test_ddp_on_cuda_gives_gloos_gradients(path):
    def body(place, backend):
        place.init(backend)
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64).cuda())
        model(torch.full((64,), place.rank + 1.0, device="cuda")).square().sum().backward()
        if backend == "shoal" and path == "direct":
            assert backend_of(dist.group.WORLD, None)._direct.description.startswith("direct")
        return model.module.weight.grad.tolist()

    ours = run_ranks(lambda place: body(place, "shoal"), 2, environment={"SHOAL_DEVICE_PATH": path})
    assert ours == run_ranks(lambda place: body(place, "gloo"), 2)


@needs_gpu
def test_staging_on_cuda_keeps_off_torchs_streams_and_other_gpus():
    def body(place):
        place.init()
        device = torch.device("cuda", GPUS - 1)
        torch.cuda.set_device(device)
        dist.all_reduce(tensor := torch.ones(4, device=device), async_op=True).get_future().wait()
        for stream in [torch.cuda.Stream() for _ in range(32)]:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(4_000_000_000)
        assert copy_stream(device).query()
        assert tensor.eq(2).all()
        assert torch._C._cuda_hasPrimaryContext(0) == (GPUS == 1)

    run_ranks(body, 2)


@needs_gpu
def test_nccl_is_carried_beside_shoal():
    ranks = min(GPUS, 2)

    def body(place):
        device = torch.device("cuda", place.rank)
        torch.cuda.set_device(device)
        dist.init_process_group(
            "cpu:shoal,cuda:nccl", store=place.store(), rank=place.rank, world_size=ranks, device_id=device
        )
        for group in (dist.group.WORLD, dist.split_group(split_ranks=[list(range(ranks))])):
            assert isinstance(group._get_backend(device), dist.ProcessGroupNCCL)
            for tensor in (torch.ones(4), torch.ones(4, device=device)):
                dist.all_reduce(tensor, group=group)
                assert tensor.eq(ranks).all()
        other, got = (place.rank + 1) % ranks, torch.zeros(4, device=device)
        for work in dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, got + 7, other), dist.P2POp(dist.irecv, got, other)]
        ):
            work.wait()
        assert got.eq(7).all()
        dist.destroy_process_group()

    run_ranks(body, ranks)
