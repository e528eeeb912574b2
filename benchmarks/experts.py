"""Compares dispatch plus combine with plain torch, at DeepSeek-V3's shape. The experts return rows unchanged."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from harness import Batch, heading, race, ratio, row
from torch import Tensor

from shoal import ep
from shoal.ep._fp8 import _quantize_in_torch
from shoal.units import format_seconds

HIDDEN, TOP_K, EXPERTS = 7168, 8, 256
Layer = Callable[[Tensor, Tensor, Tensor], Tensor]


class Plain:
    """One row per token and rank. It keeps its buffers, as page faults would otherwise take most of its time."""

    def __init__(self, group: dist.ProcessGroup, tokens: int) -> None:
        self.group, self.ranks = group, group.size()
        self.sent, self.received = torch.zeros(2, self.ranks * tokens, HIDDEN, dtype=torch.bfloat16)
        self.result = torch.zeros(tokens, HIDDEN, dtype=torch.bfloat16)

    def __call__(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        local, exchange = EXPERTS // self.ranks, partial(dist.all_to_all_single, group=self.group)
        token_in_rank = torch.zeros(self.ranks, len(x), dtype=torch.bool).scatter_(
            0, experts.T // local, True
        )
        tokens = token_in_rank.nonzero()[:, 1]
        counts = token_in_rank.sum(1)
        recv_counts = torch.empty(self.ranks, dtype=torch.int64)
        exchange(recv_counts, counts)
        out, back = counts.tolist(), recv_counts.tolist()
        sent, rows = self.sent[: len(tokens)], self.received[: sum(back)]
        exchange(rows, torch.index_select(x, 0, tokens, out=sent), back, out)
        # The experts' numbers and weights share one call.
        metadata = torch.empty(len(rows), 2 * TOP_K)
        exchange(metadata, torch.cat([experts.float(), weights], 1).index_select(0, tokens), back, out)
        own = metadata[:, :TOP_K].long() - self.group.rank() * local
        is_remote = (own < 0) | (own >= local)
        self.metadata = own.masked_fill_(is_remote, -1), metadata[:, TOP_K:].masked_fill(is_remote, 0)
        exchange(sent, rows, out, back)
        return self.result.zero_().index_add_(0, tokens, sent)


def throughput(
    dispatcher: ep.Dispatcher, grouped: bool, x: Tensor, experts: Tensor, weights: Tensor
) -> Tensor:
    got = dispatcher.dispatch(x, experts, weights, grouped=grouped)
    return dispatcher.combine(got.x, got.routing, got.weights if grouped else None).x


def low_latency(dispatcher: ep.Dispatcher, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    got = dispatcher.low_latency_dispatch(x, experts, max_tokens=len(x)).wait()
    return dispatcher.low_latency_combine(got.x, got.routing, weights).wait().x


def batch(layer: Layer, group: dist.ProcessGroup, x: Tensor, experts: Tensor, copies: Tensor) -> Batch:
    weights, last = torch.ones(experts.shape), [x]

    def call() -> None:
        last.clear()
        last.append(layer(x, experts, weights))

    calls = [call] * (1 if len(x) > 1000 else 10)
    return Batch(calls, x.neg_, lambda: torch.equal(last[0], x * copies), partial(dist.barrier, group))


def memcpy(x: Tensor, rows: int, group: dist.ProcessGroup) -> Batch:
    """Every rank copies as many rows as it sends, there and back."""
    here, there = torch.ones(2, rows, HIDDEN, dtype=x.dtype).view(torch.uint8).numpy()

    def call() -> None:
        there[:] = here
        here[:] = there

    return Batch(
        [call] * (1 if len(x) > 1000 else 10), lambda: None, lambda: True, partial(dist.barrier, group)
    )


def quantizing(quantize: Callable[[Tensor], tuple[Tensor, Tensor]], x: Tensor) -> Batch:
    right, last = _quantize_in_torch(x, False), []

    def is_correct() -> bool:
        return all(a.view(torch.uint8).equal(b.view(torch.uint8)) for a, b in zip(last, right, strict=True))

    return Batch([lambda: last.extend(quantize(x))], last.clear, is_correct, dist.barrier)


def measure_fp8() -> None:
    heading("Quantizing to FP8", ["tokens", "shoal.ep", "torch's operations", "speed-up"])
    for tokens in (128, 4096):
        x = torch.randn(tokens, HIDDEN).bfloat16()
        versions = {"ours": ep.quantize, "torch": partial(_quantize_in_torch, power_of_two=False)}
        ours, theirs = race({name: quantizing(version, x) for name, version in versions.items()}).values()
        row([str(tokens), format_seconds(ours), format_seconds(theirs), ratio(theirs / ours)])


def main() -> None:
    dist.init_process_group("gloo")
    gloo, shoal = dist.group.WORLD, dist.new_group(backend="shoal")
    torch.manual_seed(dist.get_rank())
    heading(
        "Dispatch plus combine",
        ["tokens", "", "time", "vs plain on gloo", "vs plain on shoal", "of memcpy speed"],
    )
    for tokens in (128, 4096):
        x = torch.randn(tokens, HIDDEN).bfloat16()
        experts = torch.rand(tokens, EXPERTS).topk(TOP_K).indices
        reached = (experts * gloo.size() // EXPERTS).sort().values.diff().count_nonzero(1)[:, None] + 1
        native, each = partial(ep.Dispatcher, EXPERTS, shoal), torch.tensor(TOP_K)
        layers = {
            "plain torch on gloo": (Plain(gloo, tokens), gloo, reached),
            "plain torch on shoal": (Plain(shoal, tokens), shoal, reached),
            "shoal.ep": (partial(throughput, native(), False), shoal, reached),
            "shoal.ep on gloo": (partial(throughput, ep.Dispatcher(EXPERTS, gloo), False), gloo, reached),
            "shoal.ep, grouped": (partial(throughput, native(), True), shoal, each),
        }
        if tokens == 128:
            layers["shoal.ep, low latency"] = partial(low_latency, native()), shoal, each
        batches = {
            name: batch(layer, group, x, experts, copies) for name, (layer, group, copies) in layers.items()
        }
        times = race(batches | {"memcpy": memcpy(x, int(reached.sum()), shoal)}, 10)
        for name, (*_, copies) in layers.items():
            time, is_ours = times[name], name == "shoal.ep"
            ratios = (
                ratio(times[f"plain torch on {backend}"] / time, target * is_ours)
                for backend, target in (("gloo", 4), ("shoal", 1.5))
            )
            share = f"{times['memcpy'] / time:.0%}" if copies is reached else ""
            row([str(tokens), name, format_seconds(time), *ratios, share])
    measure_fp8()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
