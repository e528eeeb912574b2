"""A transformer's step under DDP, FSDP2, tensor and pipeline parallelism, beside gloo. Run it under torchrun."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from harness import Batch, heading, race, ratio, row
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from shoal.units import format_seconds

WIDTH, HEAD, LAYERS, BATCH, TOKENS = 256, 32, 4, 2, 64


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm1(x)
        heads = [
            part(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for part in (self.query, self.key, self.value)
        ]
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))


def ddp(model: nn.Sequential, mesh: DeviceMesh) -> nn.Module:
    return nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group())


def fsdp2(model: nn.Sequential, mesh: DeviceMesh) -> nn.Module:
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp2_on_shared_tensors(model: nn.Sequential, mesh: DeviceMesh) -> nn.Module:
    for module in (*fsdp2(model, mesh), model):
        module.set_allocate_memory_from_process_group_for_comm(True)
    return model


def tensor_parallel(model: nn.Sequential, mesh: DeviceMesh) -> nn.Module:
    for block in model:
        plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
        parallelize_module(block, mesh, plan | {name: RowwiseParallel() for name in ("out", "down")})
    return model


def steps(wrap: Callable[..., nn.Module], group: dist.ProcessGroup, losses: list[float]) -> Batch:
    torch.manual_seed(0)
    model = wrap(nn.Sequential(*(Block() for _ in range(LAYERS))), DeviceMesh.from_group(group, "cpu"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(0 if wrap is tensor_parallel else dist.get_rank())
    inputs = torch.randn(BATCH, TOKENS, WIDTH)

    def step() -> None:
        optimizer.zero_grad()
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    # The losses are compared between the backends afterwards.
    return Batch([step], lambda: None, lambda: True, lambda: dist.barrier(group))


def pipeline_steps(group: dist.ProcessGroup, losses: list[float]) -> Batch:
    """Each step has 4 microbatches of one sequence."""
    rank, ranks = group.rank(), group.size()
    torch.manual_seed(rank)
    model = nn.Sequential(*(Block() for _ in range(LAYERS // ranks)))
    stage = PipelineStage(model, rank, ranks, torch.device("cpu"), group=group)
    schedule = Schedule1F1B(stage, 4, nn.functional.mse_loss)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = torch.randn(4, TOKENS, WIDTH)

    def step() -> None:
        optimizer.zero_grad()
        parts: list[Tensor] = []
        schedule.step(data) if rank == 0 else schedule.step(target=data, losses=parts)
        optimizer.step()
        losses.append(sum(part.item() for part in parts))

    return Batch([step], lambda: None, lambda: True, lambda: dist.barrier(group))


PLANS = {
    "DDP": partial(steps, ddp),
    "FSDP2": partial(steps, fsdp2),
    "FSDP2 with shared tensors": partial(steps, fsdp2_on_shared_tensors),
    "tensor parallel": partial(steps, tensor_parallel),
    "pipeline": pipeline_steps,
}


def main() -> None:
    dist.init_process_group("shoal")
    groups = {name: dist.new_group(backend=name) for name in ("shoal", "gloo")}
    heading(f"One training step, {dist.get_world_size()} ranks", ["plan", "Shoal", "gloo", "speed-up"])
    for title, plan in PLANS.items():
        losses: dict[str, list[float]] = {name: [] for name in groups}
        seconds = race({name: plan(group, losses[name]) for name, group in groups.items()}, seconds=15)
        torch.testing.assert_close(losses["shoal"], losses["gloo"], rtol=1e-5, atol=0)
        row([title, *map(format_seconds, seconds.values()), ratio(seconds["gloo"] / seconds["shoal"])])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
