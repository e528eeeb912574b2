"""Expert parallelism in plain torch, in one process. Every rank makes all ranks' inputs from one seed."""

import random
from dataclasses import dataclass

import torch

# The backend, the layout and the ranks. "mixed" is two hosts.
CONFIGURATIONS = [
    ("shoal", "shm", 1),
    ("shoal", "shm", 3),
    ("shoal", "tcp", 2),
    ("shoal", "spray", 2),
    ("shoal", "mixed", 2),
    ("shoal", "mixed", 5),
    ("gloo", "shm", 2),
    ("gloo", "mixed", 5),
]
BOTH_TRANSPORTS = [("shoal", "shm", 2), ("shoal", "mixed", 3), ("gloo", "mixed", 3)]


def same_bits(a, b):
    as_bytes = [
        each.detach().cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
        for each in (a, b)
    ]
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(*as_bytes)


@dataclass
class Case:
    """`x`, `experts` and `weights` have an entry for each rank."""

    num_experts: int
    x: list
    experts: list
    weights: list

    @classmethod
    def draw(cls, seed, ranks, *, dtype=None, hidden=None, distinct=False):
        pick, generator = random.Random(seed).choice, torch.Generator().manual_seed(seed)
        num_experts = ranks * pick([1, 2, 5])
        top_k = min(pick([1, 2, 3, 8, 13]), num_experts)
        dtype = dtype or pick([torch.bfloat16, torch.float16, torch.float32])
        hidden = hidden or pick([1, 7, 32, 129, 1024, 7168, 20011])
        kind, case = pick(["even", "even", "holes", "holes", "hot", "twice"]), cls(num_experts, [], [], [])
        for _ in range(ranks):
            tokens = pick([0, 1, 5, 24] if hidden > 1024 else [0, 1, 17, 200])
            experts = torch.rand(tokens, num_experts, generator=generator).argsort(1)[:, :top_k]
            if kind == "holes":
                experts[torch.rand(tokens, top_k, generator=generator) < 0.4] = -1
                experts[::3] = -1
            elif kind == "hot":
                experts[:, 0], experts[:, 1:] = num_experts - 1, -1
            elif kind == "twice" and not distinct:
                experts[:, -1] = experts[:, 0]
            case.x.append(torch.randn(tokens, hidden, generator=generator).to(dtype))
            case.experts.append(experts)
            case.weights.append(torch.rand(tokens, top_k, generator=generator))
        return case

    @property
    def local(self):
        return self.num_experts // len(self.x)

    def own(self, rank):
        """Of all ranks' tokens, [tokens, K]: the local expert on `rank`, or -1."""
        experts = torch.cat(self.experts) - rank * self.local
        return experts.where((experts >= 0) & (experts < self.local), -1)

    def received(self, rank):
        """The numbers of the tokens that `rank` gets."""
        return (self.own(rank) >= 0).any(1).nonzero().flatten()

    def by_expert(self, rank):
        """For each local expert, its tokens and their slots."""
        return [(self.own(rank) == expert).nonzero().T for expert in range(self.local)]

    def share(self, rank, of_all):
        return of_all.split(list(map(len, self.x)))[rank]

    def ranks_reached(self, rank):
        return self.share(rank, sum((self.own(other) >= 0).any(1).int() for other in range(len(self.x))))

    def layer(self, rank):
        """In float64, where expert e multiplies by 2 ** (e % 3) and its result is weighted."""
        experts = self.experts[rank]
        factors = (2.0 ** (experts % 3) * self.weights[rank].double()).where(experts >= 0, 0)
        return self.x[rank].double() * factors.sum(1, keepdim=True)


def assert_rounded(actual, exact, roundings=1):
    """Each may cost half a unit in the last place, besides the errors of a sum in float32."""
    info = torch.finfo(actual.dtype)
    tolerance = roundings * info.eps / 2 + 2e-6
    torch.testing.assert_close(
        actual.detach().cpu().double(), exact, rtol=tolerance, atol=roundings * info.tiny * info.eps
    )
