import pytest
import torch

from shoal import ep
from shoal.ep import _torch_transport
from support.devices import GPUS, needs_gpu
from support.experts import CONFIGURATIONS, Case, assert_rounded, same_bits
from support.ranks import run_ranks


def check_plain(dispatcher, case, rank, roundings, device):
    x, experts, weights = (each[rank].to(device) for each in (case.x, case.experts, case.weights))
    got = dispatcher.dispatch(x, experts, weights)
    tokens = case.received(rank)
    own = case.own(rank)[tokens]
    assert same_bits(got.x, torch.cat(case.x)[tokens])
    assert same_bits(got.experts, own)
    assert same_bits(got.weights, torch.cat(case.weights)[tokens].where(own >= 0, 0))
    assert got.counts == [len(tokens) for tokens, _ in case.by_expert(rank)]
    assert same_bits(dispatcher.dispatch(-x, got.routing).x, -got.x)
    combined = dispatcher.combine(got.x, got.routing, bias=x).x
    assert_rounded(combined, case.x[rank].double() * (1 + case.ranks_reached(rank))[:, None], roundings)

    payload, scales = ep.quantize(x)
    fp8 = dispatcher.dispatch(payload, got.routing, scales=scales)
    all_payloads, all_scales = ep.quantize(torch.cat(case.x).to(device))
    assert same_bits(fp8.x.view(torch.uint8), all_payloads.view(torch.uint8)[tokens])
    assert same_bits(fp8.scales, all_scales[tokens])


def check_grouped(dispatcher, case, rank, roundings, device, align):
    x, experts, weights = (each[rank].to(device) for each in (case.x, case.experts, case.weights))
    got = dispatcher.dispatch(x, experts, weights, grouped=True, align=align)
    start, results = 0, torch.full_like(got.x, torch.nan)
    for expert, (tokens, slots) in enumerate(case.by_expert(rank)):
        rows, padding = slice(start, start + len(tokens)), slice(start + len(tokens), got.offsets[expert])
        assert same_bits(got.x[rows], torch.cat(case.x)[tokens])
        assert same_bits(got.weights[rows], torch.cat(case.weights)[tokens, slots])
        assert (got.experts[rows] == expert).all()
        assert not (got.x[padding].any() | got.weights[padding].any() | (got.experts[padding] != -1).any())
        results[rows] = got.x[rows] * 2 ** (dispatcher.local_experts[expert] % 3)
        start += -(-len(tokens) // align) * align
        assert got.offsets[expert] == start
    assert len(got.x) == start
    assert_rounded(dispatcher.combine(results, got.routing, got.weights).x, case.layer(rank), roundings)


def check_low_latency(dispatcher, case, rank, device):
    x, experts, weights = (each[rank].to(device) for each in (case.x, case.experts, case.weights))
    max_tokens = max(1, *map(len, case.x))
    # The first waits for the other ranks, and the next two are under way together.
    dispatcher.low_latency_dispatch(x, experts, max_tokens=max_tokens).wait()
    pending = [dispatcher.low_latency_dispatch(sign * x, experts, max_tokens=max_tokens) for sign in (1, -1)]
    returning = []
    for sign, got in zip((1, -1), map(ep.Pending.wait, pending), strict=True):
        assert got.x.shape == (case.local, len(case.x) * max_tokens, x.shape[1])
        results = torch.full_like(got.x, torch.nan)
        for expert, (tokens, _) in enumerate(case.by_expert(rank)):
            rows = got.x[expert, : got.counts[expert]]
            assert same_bits(rows, sign * torch.cat(case.x)[tokens.unique()])
            results[expert, : len(rows)] = rows * 2 ** (dispatcher.local_experts[expert] % 3)
        returning.append(dispatcher.low_latency_combine(results, got.routing, weights))
    assert_rounded(returning[1].wait().x, -case.layer(rank))
    assert_rounded(returning[0].wait().x, case.layer(rank))


def check_cases(place, seeds, roundings, device="cpu"):
    for seed in seeds:
        case = Case.draw(seed, place.size)
        dispatcher = ep.Dispatcher(case.num_experts)
        check_plain(dispatcher, case, place.rank, roundings, device)
        check_grouped(dispatcher, case, place.rank, roundings, device, align=[1, 8][seed % 2])
        check_low_latency(dispatcher, case, place.rank, device)


@pytest.mark.parametrize(("backend", "layout", "ranks"), CONFIGURATIONS)
def test_random_routings(backend, layout, ranks):
    """On one host a sum is rounded once."""

    def body(place):
        place.init(backend)
        first = 100 * CONFIGURATIONS.index((backend, layout, ranks))
        check_cases(place, range(first, first + (8 if ranks > 3 else 16)), 1 if layout == "shm" else 2)

    run_ranks(body, ranks, layout)


@pytest.mark.parametrize(("layout", "ranks"), [("shm", 2), ("mixed", 5)])
def test_the_planning_of_device_tensors(layout, ranks):
    """The CPU stands in for a device."""

    def body(place):
        _torch_transport.INDEXERS.clear()
        place.init("gloo")
        check_cases(place, range(8), 1 if layout == "shm" else 2)

    run_ranks(body, ranks, layout)


@needs_gpu
@pytest.mark.parametrize("backend", ["nccl", "shoal", "cpu:shoal,cuda:nccl"])
def test_on_a_gpu(backend):
    def body(place):
        torch.cuda.set_device(place.rank % GPUS)
        place.init(backend)
        check_cases(place, range(8), 1, "cuda")

    run_ranks(body, 2 if backend == "shoal" else min(GPUS, 2))
