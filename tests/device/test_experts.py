"""Expert dispatch on the direct path, bit for bit beside plain torch. The ranks share only a gloo group."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from shoal import ep
from shoal.compat import deep_ep
from shoal.ep._fp8 import packed_exponents
from support.experts import Case, same_bits
from support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("error:Shoal's direct path is off")
ONE_AND_TWO_HOSTS = [("shm", 2), ("mixed", 3)]


def draw(seed, ranks, hidden, dtype=torch.bfloat16, *, local=3, top_k=3, tokens=(5, 2, 0, 3)):
    """Some slots are empty, and the first token names an expert twice."""
    generator, case = torch.Generator().manual_seed(seed), Case(ranks * local, [], [], [])
    for count in tokens[:ranks]:
        experts = torch.rand(count, ranks * local, generator=generator).argsort(1)[:, :top_k].clone()
        experts[torch.rand(count, top_k, generator=generator) < 0.2] = -1
        experts[:1, -1] = experts[:1, 0]
        case.x.append(torch.randn(count, hidden, generator=generator).to(dtype))
        case.experts.append(experts)
        case.weights.append(torch.rand(count, top_k, generator=generator))
    return case


def inputs(gpu, case, rank):
    return [gpu.put(each[rank]) for each in (case.x, case.experts, case.weights)]


def expert_result(rows, expert):
    return (rows.float() * (1.1 + expert % 7)).to(rows.dtype)


def summed_by_rank(case, rank, wire, bias=None, is_weighted=True):
    """Each rank sums a token's results in the order of its slots. The token's owner adds those in rank order."""
    x, experts = case.x[rank], case.experts[rank]
    total = torch.zeros(x.shape) + (0 if bias is None else bias)
    for other in range(len(case.x)):
        partial = torch.zeros(x.shape)
        for expert, weight in zip(experts.T[..., None], case.weights[rank].T[..., None], strict=True):
            term = expert_result(x, expert).float() * (weight if is_weighted else 1)
            partial += term.where((expert >= 0) & (expert // case.local == other), 0)
        total += partial.to(wire)
    return total.to(x.dtype)


def summed_by_expert(case, rank):
    x, total = case.x[rank], torch.zeros(case.x[rank].shape)
    for expert in range(case.num_experts):
        total += expert_result(x, expert).float() * (case.weights[rank] * (case.experts[rank] == expert)).sum(
            1, True
        )
    return total.to(x.dtype)


def forbid_the_process_group():
    dist.all_to_all_single = None


def check_throughput(gpu, dispatcher, case, rank, wire, align):
    x, experts, weights = inputs(gpu, case, rank)
    got = dispatcher.dispatch(x, experts, weights)
    forbid_the_process_group()
    tokens = case.received(rank)
    own = case.own(rank)[tokens]
    assert same_bits(got.x, torch.cat(case.x)[tokens])
    assert same_bits(got.experts, own)
    assert same_bits(got.weights, torch.cat(case.weights)[tokens].where(own >= 0, 0))
    assert got.counts == [len(tokens) for tokens, _ in case.by_expert(rank)]
    total = case.x[rank].float() * (1 + case.ranks_reached(rank))[:, None]
    torch.testing.assert_close(gpu.get(dispatcher.combine(got.x, got.routing, bias=x).x), total.to(x.dtype))

    got = dispatcher.dispatch(x, experts.int(), weights, grouped=True, align=align)
    start, rows, by_row = 0, gpu.get(got.x), gpu.get(got.weights)
    for expert, (tokens, slots) in enumerate(case.by_expert(rank)):
        end, padded = start + len(tokens), start + -(-len(tokens) // align) * align
        assert same_bits(rows[start:end], torch.cat(case.x)[tokens])
        assert same_bits(by_row[start:end], torch.cat(case.weights)[tokens, slots])
        assert got.experts[start:padded].tolist() == [expert] * len(tokens) + [-1] * (padded - end)
        assert not rows[end:padded].any()
        assert got.offsets[expert] == padded
        start = padded
    assert len(rows) == start
    results = expert_result(got.x, got.experts[:, None] + dispatcher.local_experts.start)
    combined = dispatcher.combine(results, got.routing, got.weights, bias=x).x
    assert same_bits(combined, summed_by_rank(case, rank, wire or x.dtype, case.x[rank]))
    return got.routing


@pytest.mark.parametrize(
    ("layout", "ranks", "hidden", "dtype"),
    [
        ("shm", 1, 7, torch.float16),
        ("shm", 2, 70_000, torch.bfloat16),  # A window has one token.
        ("shm", 4, 33, torch.float32),
        ("mixed", 3, 20_016, torch.bfloat16),
        ("mixed", 2, 129, torch.float16),
    ],
)
def test_throughput(gpus, layout, ranks, hidden, dtype):
    def body(place):
        gpu, case = gpus.for_experts(place), draw(ranks, ranks, hidden, dtype)
        wire = None if layout == "mixed" else torch.float32
        check_throughput(
            gpu, ep.Dispatcher(case.num_experts), case, place.rank, wire, align=1 + 3 * (hidden < 999)
        )

    run_ranks(body, ranks, layout)


def test_tables_longer_and_wider_than_a_kernels_tile(gpus):
    def body(place):
        gpu, case = gpus.for_experts(place), draw(0, 2, 16, local=19, top_k=9, tokens=(70, 1))
        case.experts[0][3:-3] = -1  # The interpreter is slow to move rows.
        check_throughput(gpu, ep.Dispatcher(case.num_experts), case, place.rank, torch.float32, align=2)

    run_ranks(body, 2)


def test_gradients_and_a_routing_used_again_with_mxfp8_scales(gpus):
    def body(place):
        gpu, case = gpus.for_experts(place), draw(1, 2, 256, torch.float32)
        dispatcher, (x, experts, weights) = ep.Dispatcher(case.num_experts), inputs(gpu, case, place.rank)
        got = dispatcher.dispatch(x.requires_grad_(), experts, weights.requires_grad_(), grouped=True)
        dispatcher.combine(got.x, got.routing, got.weights).x.sum().backward()
        is_used = case.experts[place.rank] >= 0
        torch.testing.assert_close(gpu.get(x.grad)[:, 0], (case.weights[place.rank] * is_used).sum(1))
        torch.testing.assert_close(gpu.get(weights.grad), case.x[place.rank].sum(1, True) * is_used)

        def as_mxfp8(tokens):
            return tokens.to(torch.float8_e4m3fn), tokens[:, :2].contiguous().view(torch.int32)

        payload, scales = as_mxfp8(x.detach())
        again = dispatcher.dispatch(payload, got.routing, weights.detach(), scales=scales)
        assert all(map(same_bits, (again.x, again.scales, again.weights), (*as_mxfp8(got.x), got.weights)))

    run_ranks(body, 2)


def check_batches(case, rank, batches, counts, expected):
    for expert, (tokens, _) in enumerate(case.by_expert(rank)):
        assert counts[expert] == len(tokens := tokens.unique())
        for batch, whole in zip(batches, expected, strict=True):
            assert same_bits(batch[expert, : len(tokens)], whole.view(torch.uint8)[tokens].view(whole.dtype))


@pytest.mark.parametrize(("layout", "ranks"), ONE_AND_TWO_HOSTS)
def test_low_latency_calls_under_way_together(gpus, layout, ranks):
    def body(place):
        gpu, rank = gpus.for_experts(place), place.rank
        # The second needs larger buffers.
        cases = draw(1, ranks, 33, torch.float16), draw(2, ranks, 32_000, torch.float32, tokens=(2, 5, 1))
        dispatcher, given = ep.Dispatcher(cases[0].num_experts), [inputs(gpu, case, rank) for case in cases]
        pending = [dispatcher.low_latency_dispatch(x, experts, max_tokens=5) for x, experts, _ in given]
        forbid_the_process_group()
        numbers, returning = gpu.put(torch.tensor(dispatcher.local_experts)[:, None, None]), []
        for case, (*_, weights), got in zip(cases, given, map(ep.Pending.wait, pending), strict=True):
            check_batches(case, rank, [got.x], got.counts, [torch.cat(case.x)])
            returning.append(
                dispatcher.low_latency_combine(expert_result(got.x, numbers), got.routing, weights)
            )
        for case, each in zip(cases[::-1], returning[::-1], strict=True):
            assert same_bits(each.wait().x, summed_by_expert(case, rank))

    run_ranks(body, ranks, layout)


@pytest.mark.parametrize(("layout", "ranks"), ONE_AND_TWO_HOSTS)
def test_fp8_is_quantized_on_the_way_with_the_cpus_bits(gpus, layout, ranks):
    def body(place):
        gpu, rank = gpus.for_experts(place), place.rank
        buffer = deep_ep.Buffer(dist.group.WORLD, low_latency_mode=True)
        for number, (hidden, dtype) in enumerate(
            [(8320, torch.bfloat16), (200, torch.float32), (640, torch.float16)]
        ):
            case = draw(number, ranks, hidden, dtype, tokens=(3, 2, 0))
            case.x[0][0, :128], case.x[0][1, :128], case.x[1][0, 130] = 0, 1e-7, 6e4
            x, experts, _ = inputs(gpu, case, rank)
            rows, counts, handle, _, hook = buffer.low_latency_dispatch(
                x,
                experts,
                3,
                case.num_experts,
                round_scale=number > 0,
                use_ue8m0=number > 1,
                return_recv_hook=True,
            )
            x.zero_()
            hook()
            payload, scales = ep.quantize(torch.cat(case.x), power_of_two=number > 0)
            assert rows[1].mT.is_contiguous()
            check_batches(
                case, rank, rows, counts, (payload, packed_exponents(scales) if number > 1 else scales)
            )
            for expert, (tokens, _) in enumerate(case.by_expert(rank)):
                found = [
                    3 * source + position
                    for source, span in enumerate(handle[1][expert].tolist())
                    for position in handle[0][expert, span >> 32 :][: span & 0xFFFFFFFF].tolist()
                ]
                assert found == tokens.unique().tolist()

    run_ranks(body, ranks, layout)


def low_latency_layer(place, case):
    buffer = deep_ep.Buffer(dist.group.WORLD, low_latency_mode=True)

    def layer(x, experts, weights, out):
        rows, _, handle, event, _ = buffer.low_latency_dispatch(
            x, experts, 4, case.num_experts, use_fp8=False, async_finish=True
        )
        event.current_stream_wait()
        numbers = torch.arange(case.local, device=x.device)[:, None, None] + place.rank * case.local
        results = expert_result(rows, numbers)
        buffer.low_latency_combine(results, experts, weights, handle, return_recv_hook=True, out=out)[2]()

    return layer, summed_by_expert


def elastic_layer(place, case):
    buffer = deep_ep.ElasticBuffer(
        dist.group.WORLD, num_max_tokens_per_rank=4, allow_multiple_reduction=False
    )

    def layer(x, experts, weights, out):
        options = {
            "num_experts": case.num_experts,
            "expert_alignment": 2,
            "do_cpu_sync": False,
            "do_expand": True,
        }
        rows, _, _, handle, _ = buffer.dispatch(x, experts, weights, **options)
        numbers = torch.arange(len(rows), dtype=torch.int32, device=x.device)
        local = torch.searchsorted(handle.psum_num_recv_tokens_per_expert, numbers, right=True)
        results = expert_result(rows, local[:, None] + place.rank * case.local)
        combined, _, event = buffer.combine(results, handle, async_with_compute_stream=True)
        event.current_stream_wait()
        out.copy_(combined)

    return layer, lambda case, rank: summed_by_rank(case, rank, torch.float32, is_weighted=False)


@pytest.mark.parametrize("make_layer", [low_latency_layer, elastic_layer])
@pytest.mark.parametrize(("layout", "ranks"), ONE_AND_TWO_HOSTS)
def test_a_graph_follows_changing_routing_and_reads_nothing_back(gpus, layout, ranks, make_layer):
    def body(place):
        gpu, rank = gpus.for_experts(place), place.rank
        cases = [draw(seed, ranks, 48, tokens=(4, 2, 3)) for seed in range(3)]
        layer, reference = make_layer(place, cases[0])
        tensors = [*inputs(gpu, cases[0], rank), gpu.put(cases[0].x[rank])]
        layer(*tensors)
        assert same_bits(tensors[-1], reference(cases[0], rank))
        forbid_the_process_group()
        replay = gpu.capture(lambda: layer(*tensors))
        for case in cases[1:]:
            for tensor, values in zip(tensors, inputs(gpu, case, rank), strict=False):
                tensor.copy_(values)
            layer(*tensors) if case is cases[-1] and rank == 1 else replay()  # Ranks may mix the two.
            assert same_bits(tensors[-1], reference(case, rank))

    run_ranks(body, ranks, layout)


def test_a_graph_outlives_the_buffers_that_it_was_captured_with(gpus):
    def body(place):
        gpu, case = gpus.for_experts(place), draw(0, 2, 48, tokens=(4, 2))
        layer, reference = low_latency_layer(place, case)
        tensors = [*inputs(gpu, case, place.rank), gpu.put(case.x[place.rank])]
        layer(*tensors)
        replay = gpu.capture(lambda: layer(*tensors))
        wide = gpu.put(torch.ones(1, 40_000))
        layer(wide, gpu.put(torch.tensor([[-1]])), gpu.put(torch.ones(1, 1)), wide)
        tensors[-1].zero_()
        replay()
        assert same_bits(tensors[-1], reference(case, place.rank))

    run_ranks(body, 2, "tcp")


def test_both_of_deepeps_buffers_give_what_they_give_on_the_cpu(gpus):
    def program(put, case, rank):
        x, experts, weights = (put(each[rank]) for each in (case.x, case.experts, case.weights))
        buffer = deep_ep.Buffer(dist.group.WORLD)
        per_rank, _, per_expert, in_rank, event = buffer.get_dispatch_layout(experts, 6, async_finish=True)
        layout = {
            "num_tokens_per_rank": per_rank,
            "is_token_in_rank": in_rank,
            "num_tokens_per_expert": per_expert,
        }
        options = {"previous_event": event, "async_finish": True, "expert_alignment": 4}
        *first, counts, handle, event = buffer.dispatch(
            x, topk_idx=experts, topk_weights=weights, **layout, **options
        )
        event.current_stream_wait()
        results = [
            *first,
            torch.tensor(counts),
            handle[0],
            handle[3],
            *buffer.combine(first[0], handle, first[2], (x, x))[:2],
        ]
        results.append(buffer.dispatch(x, num_worst_tokens=9, **layout)[0][: len(first[0])])
        elastic = deep_ep.ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=6)
        for syncs in (True, False):
            rows, local, given, handle, _ = elastic.dispatch(
                x, experts, weights, num_experts=6, do_cpu_sync=syncs
            )
            results += [rows[: len(first[0])], local, given, *elastic.combine(rows, handle, given)[:2]]
            results += [handle.recv_src_metadata, handle.psum_num_recv_tokens_per_scaleup_rank]
        return [each.cpu().clone() for each in results]

    def body(place):
        case = draw(3, 2, 32)
        place.init("gloo")
        expected = program(torch.clone, case, place.rank)
        dist.destroy_process_group()
        place.folder = os.path.join(place.folder, "again")
        os.makedirs(place.folder, exist_ok=True)
        found = program(gpus.for_experts(place).put, case, place.rank)
        assert [same_bits(*pair) for pair in zip(found, expected, strict=True)] == [True] * len(expected)

    run_ranks(body, 2)


def test_an_asynchronous_call_follows_the_buffers_blocking_ones(gpus):
    def body(place):
        gpu, limit = gpus.for_experts(place), 1 + place.rank  # Megatron gives each rank its own limit.
        buffer = deep_ep.ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=limit)
        x = gpu.put(torch.ones(1, 16))
        rows, _, _, handle, _ = buffer.dispatch(x, gpu.put(torch.tensor([[0, 1]])), num_experts=2)
        early = buffer.capture()
        buffer.combine(rows, handle)
        gpu.sleep(1)
        start = time.monotonic()
        combined, _, event = buffer.combine(
            rows, handle, previous_event=early, async_with_compute_stream=True
        )
        with gpu.other_stream():
            event.current_stream_wait()
            assert gpu.get(combined).eq(2).all()
        assert time.monotonic() - start > 0.6

    run_ranks(body, 2)


def test_an_asynchronous_call_leaves_the_callers_stream_free(gpus):
    def body(place):
        gpu = gpus.for_experts(place)
        buffer = deep_ep.ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=1)
        x = gpu.put(torch.ones(1, 16))
        rows, _, _, handle, _ = buffer.dispatch(x, gpu.put(torch.tensor([[0, 1]])), num_experts=2)
        assert gpu.get(buffer.combine(rows, handle)[0] + x).eq(3).all()
        if place.rank == 1:
            place.read("has computed")
        combined, _, event = buffer.combine(rows, handle, async_with_compute_stream=True)
        assert gpu.get(x + x).eq(2).all()
        time.sleep(0.1)
        place.post("has computed")
        event.current_stream_wait()
        assert gpu.get(combined).eq(2).all()

    run_ranks(body, 2)
