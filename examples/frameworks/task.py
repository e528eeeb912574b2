"""The small regression that each example in this folder trains."""

import hashlib

import torch
from torch import Tensor, nn


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, x: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": nn.functional.mse_loss(self.layers(x), labels)}


def samples() -> list[dict[str, Tensor]]:
    inputs = torch.randn(64, 8, generator=torch.Generator().manual_seed(1))
    return [{"x": x, "labels": x.sum(0, keepdim=True)} for x in inputs]


def summary(model: nn.Module) -> str:
    weights = b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())
    return f"weights {hashlib.sha256(weights).hexdigest()[:16]}"
