"""PyTorch's parallel training, unchanged, must give gloo's results."""

import pytest
import torch
import torch._dynamo  # Imported once here, and not by every rank.
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from support.ranks import bytes_sent, run_ranks


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 300), nn.ReLU(), nn.Linear(300, 300), nn.ReLU(), nn.Linear(300, 16))


def batches(seed, count=4):
    return torch.randn(count, 8, 16, generator=torch.Generator().manual_seed(seed))


def train(model, data, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in data:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


def weights(model):
    return [part.full_tensor() if hasattr(part, "full_tensor") else part for part in model.parameters()]


def mesh():
    return dist.init_device_mesh("cpu", (dist.get_world_size(),))


def ddp(place, hook=None, state=None, **options):
    model = DistributedDataParallel(network(), **{"bucket_cap_mb": 0.01} | options)
    if hook:
        model.register_comm_hook(state, hook)
    train(model, batches(place.rank))
    return weights(model)


def ddp_with_unused_parameters(place):
    return ddp(place, find_unused_parameters=True, gradient_as_bucket_view=True)


def ddp_with_fp16_hook(place):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    return ddp(place, fp16_compress_hook)


def ddp_with_builtin_fp16_hook(place):
    model = DistributedDataParallel(network())
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    train(model, batches(place.rank))
    return weights(model)


def ddp_with_power_sgd_hook(place):
    from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

    # In one bucket: with more, its callbacks race for the order of collectives, on gloo too.
    return ddp(place, powerSGD_hook, PowerSGDState(None, start_powerSGD_iter=2), bucket_cap_mb=100)


def ddp_join(place):
    model = DistributedDataParallel(network(), find_unused_parameters=True)
    with model.join():
        train(model, batches(place.rank, 2 + 3 * place.rank))
    return weights(model)


def ddp_sparse_gradients(place):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Embedding(50, 4, sparse=True))
    train(model, torch.arange(12).view(3, 4) * (place.rank + 1))
    return weights(model)


def zero(place):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    train(model, batches(place.rank), optimizer)
    optimizer.consolidate_state_dict(0)
    return weights(model)


def sharded():
    from torch.distributed.fsdp import fully_shard

    model, devices = network(), mesh()
    for module in (*model[::2], model):
        fully_shard(module, mesh=devices)
    return model


def fsdp2(place):
    model = sharded()
    train(model, batches(place.rank))
    return weights(model)


def tensor_parallel(place):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model = parallelize_module(network(), mesh(), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    train(model, batches(0))
    return weights(model)


def pipeline(place):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    part = network()[:2] if place.rank == 0 else network()[2:]
    stage = PipelineStage(part, place.rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    for batch in batches(0):
        schedule.step(batch) if place.rank == 0 else schedule.step(target=batch)
    return [parameter.grad for parameter in part.parameters()]


def async_checkpoint(place):
    import torch.distributed.checkpoint as checkpoint

    model, restored = sharded(), sharded()
    train(model, batches(place.rank))
    saved = [weight.clone() for weight in weights(model)]
    saving = checkpoint.async_save(
        model.state_dict(), checkpoint_id=f"{place.folder}/saved", process_group=dist.new_group()
    )
    train(model, batches(place.rank))
    saving.result()
    checkpoint.load(restored.state_dict(), checkpoint_id=f"{place.folder}/saved")
    assert all(map(torch.equal, weights(restored), saved))
    return saved + weights(model)


def functional_collectives(place, compile=lambda function: function):
    import torch.distributed._functional_collectives as functional

    world = dist.group.WORLD

    def step(x):
        y = functional.all_gather_tensor(functional.all_reduce(x.sin(), "avg", world), 0, world)
        y = functional.reduce_scatter_tensor(y * x.sum(), "sum", 0, world)
        y = functional.broadcast(functional.all_to_all_single(y, None, None, world) + 1, 1, world) + x
        dist.all_reduce(y)
        return y * 2

    whole = torch.empty(16, 16)
    torch.ops._c10d_functional.all_gather_into_tensor_out(
        batches(0)[0], 2, dist.new_group(backend="gloo").group_name, out=whole
    )
    assert torch.equal(torch.ops._c10d_functional.wait_tensor(whole), batches(0)[0].repeat(2, 1))
    torch.ops._c10d_functional.all_gather_into_tensor_out(
        batches(place.rank)[0], 2, world.group_name, out=whole
    )
    return [compile(step)(batches(place.rank)[0]), torch.ops._c10d_functional.wait_tensor(whole)]


def compiled_functional_collectives(place):
    return functional_collectives(place, torch.compile(fullgraph=True))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "job",
    [
        ddp,
        ddp_with_unused_parameters,
        ddp_with_fp16_hook,
        ddp_with_builtin_fp16_hook,
        ddp_with_power_sgd_hook,
        ddp_join,
        ddp_sparse_gradients,
        zero,
        fsdp2,
        tensor_parallel,
        pipeline,
        async_checkpoint,
        functional_collectives,
        compiled_functional_collectives,
    ],
)
def test_gives_gloos_results(job):
    def on(backend):
        def body(place):
            world = place.init(backend)
            results = [tensor.detach().numpy().tobytes() for tensor in job(place)]
            assert backend == "gloo" or bytes_sent(world) > 0
            dist.barrier()
            return results

        return run_ranks(body, 2, "shm", {"TORCHINDUCTOR_COMPILE_THREADS": "1"}, timeout=200)

    # A sum of two has only one order, so the bits must be equal.
    are_equal = on("shoal") == on("gloo")
    assert are_equal
