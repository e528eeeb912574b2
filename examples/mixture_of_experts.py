"""Trains a mixture-of-experts layer whose experts are spread over the ranks, beside the same layer in one piece.

torchrun --nproc-per-node 4 examples/mixture_of_experts.py
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shoal import ep

EXPERTS, TOP_K, HIDDEN, TOKENS = 8, 2, 32, 256


class Whole(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.router = nn.Linear(HIDDEN, EXPERTS)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(HIDDEN, 64), nn.GELU(), nn.Linear(64, HIDDEN)) for _ in range(EXPERTS)
        )

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores, chosen = self.router(x).topk(TOP_K)
        return chosen, scores.softmax(1)

    def forward(self, x: Tensor) -> Tensor:
        chosen, weights = self.route(x)
        gates = x.new_zeros(len(x), EXPERTS).scatter(1, chosen, weights)
        return sum(gates[:, number, None] * expert(x) for number, expert in enumerate(self.experts))


class Spread(Whole):
    def __init__(self) -> None:
        super().__init__()
        self.dispatcher = ep.Dispatcher(EXPERTS)
        self.experts = nn.ModuleList(self.experts[number] for number in self.dispatcher.local_experts)

    def forward(self, x: Tensor) -> Tensor:
        got = self.dispatcher.dispatch(x, *self.route(x), grouped=True)
        results = [expert(rows) for expert, rows in zip(self.experts, got.x.split(got.counts), strict=True)]
        return self.dispatcher.combine(torch.cat(results), got.routing, got.weights).x


def forward_and_backward(layer: Whole, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x = x.clone().requires_grad_()
    layer.zero_grad()
    output = layer(x)
    loss = (output - x.detach().roll(1, 1)).square().sum() / TOKENS
    loss.backward()
    return loss, output, x.grad


def main() -> None:
    dist.init_process_group("shoal")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    whole, spread = Whole(), Spread()
    twins = nn.ModuleList(
        [whole.router, *(whole.experts[number] for number in spread.dispatcher.local_experts)]
    )
    optimizer = torch.optim.SGD([*whole.parameters(), *spread.parameters()], lr=0.3)
    for step in range(41):
        batch = torch.randn(TOKENS, HIDDEN)
        loss, *expected = forward_and_backward(whole, batch)
        _, *ours = forward_and_backward(spread, batch.tensor_split(ranks)[rank])
        # Every rank has a copy of the router, which has seen only that rank's tokens.
        for parameter in spread.router.parameters():
            dist.all_reduce(parameter.grad)
        torch.testing.assert_close(ours, [each.tensor_split(ranks)[rank] for each in expected])
        torch.testing.assert_close(*([each.grad for each in layer.parameters()] for layer in (spread, twins)))
        optimizer.step()
        if rank == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss:.3f}")
    if rank == 0:
        print(f"on {ranks} ranks, all outputs and gradients equal those of one process")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
