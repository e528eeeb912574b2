"""Trains a mixture-of-experts layer with Megatron's dispatcher, and the same layer in one process beside it."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from megatron.core.transformer.moe import fused_a2a
from megatron.core.transformer.moe.token_dispatcher import MoEFlexTokenDispatcher
from megatron.core.transformer.transformer_config import TransformerConfig

HIDDEN, EXPERTS, TOP_K, STEPS = 32, 8, 3, 3


def route(x, router):
    scores, chosen = (x @ router).topk(TOP_K)
    empty = torch.zeros(len(x), EXPERTS)
    return empty.bool().scatter(1, chosen, True), empty.scatter(1, chosen, scores.softmax(1))


def in_one_process(x, router, experts):
    _, probabilities = route(x, router)
    return sum(torch.tanh(x @ expert) * probabilities[:, [number]] for number, expert in enumerate(experts))


def with_megatron(dispatcher, x, router, experts):
    x, probabilities = dispatcher.dispatch_preprocess(x, *route(x, router))
    rows, counts, probabilities = dispatcher.dispatch_postprocess(
        *dispatcher.token_dispatch(x, probabilities)
    )
    parts = zip(rows.split(counts.tolist()), experts[dispatcher.local_expert_indices], strict=True)
    results = torch.cat([torch.tanh(part @ expert) for part, expert in parts]) * probabilities[:, None]
    return dispatcher.combine_postprocess(dispatcher.token_combine(dispatcher.combine_preprocess(results)))


def train(group):
    rank, ranks = group.rank(), group.size()
    assert fused_a2a.Buffer.__module__.startswith("shoal")
    config = TransformerConfig(
        num_layers=1,
        hidden_size=HIDDEN,
        num_attention_heads=1,
        num_moe_experts=EXPERTS,
        moe_ffn_hidden_size=HIDDEN,
        add_bias_linear=False,
        moe_router_topk=TOP_K,
        moe_router_dtype="fp32",
        expert_model_parallel_size=ranks,
        moe_token_dispatcher_type="flex",
        moe_flex_dispatcher_backend="deepep",
    )
    groups = SimpleNamespace(ep=group, tp_ep=group, expt_tp=dist.new_subgroups(1)[0])
    local = EXPERTS // ranks
    dispatcher = MoEFlexTokenDispatcher(local, list(range(rank * local, (rank + 1) * local)), config, groups)
    torch.manual_seed(0)
    ours = [torch.randn(HIDDEN, EXPERTS), torch.randn(EXPERTS, HIDDEN, HIDDEN) / 6]
    theirs = [each.clone().requires_grad_() for each in ours]
    ours = [each.requires_grad_() for each in ours]
    for _ in range(STEPS):
        tokens, targets = torch.randn(2, ranks, 20, HIDDEN)
        x, everyones = tokens[rank].clone().requires_grad_(), tokens.flatten(0, 1).requires_grad_()
        output, expected = with_megatron(dispatcher, x, *ours), in_one_process(everyones, *theirs)
        torch.testing.assert_close(output, expected.chunk(ranks)[rank])
        (output - targets[rank]).square().sum().backward()
        (expected - targets.flatten(0, 1)).square().sum().backward()
        torch.testing.assert_close(x.grad, everyones.grad.chunk(ranks)[rank], rtol=1e-3, atol=1e-3)
        for own, other in zip(ours, theirs, strict=True):
            dist.all_reduce(own.grad)
            torch.testing.assert_close(own.grad, other.grad, rtol=1e-3, atol=1e-3)
            for each in (own, other):
                each.data -= 0.001 * each.grad
                each.grad = None
