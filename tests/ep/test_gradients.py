import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from shoal import ep
from support.experts import BOTH_TRANSPORTS, Case
from support.ranks import run_ranks


def expert_function(rows, experts):
    return torch.tanh(rows * (1 + experts[:, None]))


def in_one_process(x, experts, weights):
    return x + sum(
        expert_function(x, experts[:, slot]) * (weights[:, slot] * (experts[:, slot] >= 0))[:, None]
        for slot in range(experts.shape[1])
    )


def distributed(dispatcher, x, experts, weights, grouped):
    got = dispatcher.dispatch(x, experts, weights, grouped=grouped, align=4 if grouped else 1)
    numbers = got.experts + dispatcher.local_experts.start
    if grouped:
        return dispatcher.combine(expert_function(got.x, numbers), got.routing, got.weights, bias=x).x
    rows = sum(
        expert_function(got.x, numbers[:, slot]) * got.weights[:, slot, None]
        for slot in range(experts.shape[1])
    )
    return dispatcher.combine(rows, got.routing, bias=x).x


@pytest.mark.parametrize(("backend", "layout", "ranks"), BOTH_TRANSPORTS)
def test_gradients_equal_those_of_one_process(backend, layout, ranks):
    def body(place):
        place.init(backend)
        for seed in range(12):
            case = Case.draw(seed, ranks, dtype=torch.float32, hidden=33)
            x, experts, weights = (each[place.rank] for each in (case.x, case.experts, case.weights))
            inputs, upstream = (x.requires_grad_(), weights.requires_grad_()), torch.randn_like(x)
            ours = distributed(ep.Dispatcher(case.num_experts), x, experts, weights, grouped=seed % 2)
            expected = in_one_process(x, experts, weights)
            torch.testing.assert_close(ours, expected)
            gradients = [torch.autograd.grad(result, inputs, upstream) for result in (ours, expected)]
            torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)

    run_ranks(body, ranks, layout)


def test_a_rank_whose_input_needs_no_gradient_still_returns_the_others():
    def body(place):
        place.init()
        dispatcher = ep.Dispatcher(2)
        x = torch.ones(600, 128, requires_grad=True) if place.rank else torch.empty(0, 128)
        got = dispatcher.dispatch(x, torch.zeros(len(x), 1, dtype=torch.int64))
        dispatcher.combine(got.x.mul_(3), got.routing).x.sum().backward()
        assert not place.rank or (x.grad == 3).all()

    run_ranks(body, 2)


def test_weights_get_their_gradient_beside_fp8_tokens():
    def body(place):
        place.init()
        weights, (payload, scales) = torch.rand(3, 2, requires_grad=True), ep.quantize(torch.ones(3, 8))
        dispatcher = ep.Dispatcher(2)
        got = dispatcher.dispatch(payload, torch.tensor([[0, 1]] * 3), weights, scales=scales, grouped=True)
        dispatcher.combine(ep.dequantize(got.x, got.scales), got.routing, got.weights).x.sum().backward()
        assert (weights.grad == 8).all()

    run_ranks(body, 2)


def test_a_gradient_may_be_sparse_or_come_from_a_functional_collective():
    def body(place):
        place.init(timeout=20)
        dispatcher = ep.Dispatcher(2)
        x, weights = torch.ones(3, 8, requires_grad=True), torch.ones(3, 2, requires_grad=True)
        for wrap in (AsyncCollectiveTensor, torch.Tensor.to_sparse):
            got = dispatcher.dispatch(x, torch.tensor([[0, 1]] * 3), weights)
            combined = dispatcher.combine(got.x, got.routing).x
            for result, source, expected in [(combined, x, 2), (got.x, x, 2), (got.weights, weights, 1)]:
                (gradient,) = torch.autograd.grad(result, source, wrap(torch.ones_like(result)), True)
                assert (gradient == expected).all()

    run_ranks(body, 2)


def test_a_rank_whose_experts_are_frozen_or_idle_still_gives_the_others_their_gradients():
    def body(place):
        place.init(timeout=20)
        dispatcher, factor = ep.Dispatcher(2), torch.ones((), requires_grad=place.rank == 0)
        got = dispatcher.dispatch(torch.ones(3, 8), torch.tensor([[0, 1]] * 3))
        dispatcher.combine(got.x * factor, got.routing).x.sum().backward()
        assert place.rank or factor.grad == 2 * 3 * 8

    run_ranks(body, 2)
