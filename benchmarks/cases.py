"""The operations as batches: their buffers, and the results they must give."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from harness import Action, Batch, batch_length
from torch import Tensor

OPERATIONS = (
    "reduce",
    "broadcast",
    "all_gather",
    "reduce_scatter",
    "gather",
    "scatter",
    "all_to_all",
    "send_recv",
    "barrier",
)
_POISON = -1
_SUM = dist.ReduceOp.SUM


def values_of(rank: int, count: int, dtype: torch.dtype) -> Tensor:
    """Small integers, whose sums are exact in bfloat16 too."""
    period = ((torch.arange(61) * (rank + 2) + rank) % 59).to(dtype)
    return period.repeat(count // 61 + 1)[:count]


def _same(a: Tensor, b: Tensor) -> bool:
    return bool((a.view(torch.int16).numpy() == b.view(torch.int16).numpy()).all())


class Case:
    """The buffers of one operation and size, shared by all contenders. The root is rank 0.

    Each call of a batch has its own buffers. With `repeats`, a batch instead makes that many calls one by one on
    the same buffers.
    """

    def __init__(self, operation: str, nbytes: int, dtype: torch.dtype, repeats: int = 0) -> None:
        self.operation, self.repeats = operation, repeats
        self.rank, self.ranks = rank, ranks = dist.get_rank(), dist.get_world_size()
        calls, count = 1 if repeats else batch_length(nbytes), nbytes // dtype.itemsize
        inputs = [values_of(other, calls * count, dtype).view(calls, count) for other in range(ranks)]
        own, total = inputs[rank], sum(inputs[1:], inputs[0])

        def block(whole: Tensor) -> Tensor:
            return whole.chunk(ranks, dim=1)[rank]

        if operation in ("all_gather", "gather"):
            own = block(own)
            expected = torch.cat([whole.chunk(ranks, dim=1)[other] for other, whole in enumerate(inputs)], 1)
        else:
            expected = {
                "all_reduce": lambda: total * float(ranks) ** max(repeats - 1, 0),
                "reduce": lambda: inputs[0] + (total - inputs[0]) * max(repeats, 1),
                "broadcast": lambda: inputs[0],
                "reduce_scatter": lambda: block(total),
                "scatter": lambda: block(inputs[0]),
                "all_to_all": lambda: torch.cat([block(whole) for whole in inputs], 1),
                "send_recv": lambda: inputs[rank ^ 1],
                "ping_pong": lambda: inputs[rank ^ 1],
            }.get(operation, lambda: total)()
        self.input, self.expected = own.contiguous(), expected.contiguous()
        self.output = torch.empty_like(self.expected)

    def refill(self) -> None:
        if self.operation in ("all_reduce", "reduce", "broadcast"):
            self.output.copy_(self.input)
        else:
            self.output.fill_(_POISON)

    def is_correct(self) -> bool:
        no_result = self.operation == "barrier" or (self.operation in ("reduce", "gather") and self.rank != 0)
        return no_result or _same(self.output, self.expected)

    def batch(self, call_for: Callable[[Tensor, Tensor], Action], barrier: Action) -> Batch:
        calls = [call_for(output, input) for output, input in zip(self.output, self.input, strict=True)]
        return Batch(calls * (self.repeats or 1), self.refill, self.is_correct, barrier, self.repeats > 0)

    def ping_pong(self, send: Action, recv: Action) -> Action:
        first, second = (recv, send) if self.rank % 2 else (send, recv)
        return lambda: (first(), second())

    def on(self, group: dist.ProcessGroup) -> Batch:
        return self.batch(partial(self._torch_call, group), partial(dist.barrier, group))

    def _torch_call(self, group: dist.ProcessGroup, output: Tensor, input: Tensor) -> Action:
        def blocks(whole: Tensor) -> list[Tensor] | None:
            return list(whole.chunk(self.ranks)) if self.rank == 0 else None

        def swap() -> None:
            works = [dist.irecv(output, self.rank ^ 1, group), dist.isend(input, self.rank ^ 1, group)]
            for work in works:
                work.wait()

        return {
            "all_reduce": partial(dist.all_reduce, output, _SUM, group),
            "reduce": partial(dist.reduce, output, 0, _SUM, group),
            "broadcast": partial(dist.broadcast, output, 0, group),
            "all_gather": partial(dist.all_gather_single, output, input, group),
            "reduce_scatter": partial(dist.reduce_scatter_single, output, input, _SUM, group),
            "gather": partial(dist.gather, input, blocks(output), 0, group),
            "scatter": partial(dist.scatter, output, blocks(input), 0, group),
            "all_to_all": partial(dist.all_to_all_single, output, input, None, None, group),
            "send_recv": swap,
            "ping_pong": self.ping_pong(
                partial(dist.send, input, self.rank ^ 1, group),
                partial(dist.recv, output, self.rank ^ 1, group),
            ),
            "barrier": partial(dist.barrier, group),
        }[self.operation]
