"""Bad input, ranks that leave, and memory."""

from functools import partial

import psutil
import pytest
import torch
import torch.distributed as dist

import shoal
from shoal import ep
from support.experts import BOTH_TRANSPORTS
from support.ranks import bytes_sent, run_ranks

X, EXPERTS, WEIGHTS = torch.ones(4, 16), torch.tensor([[0, 5]] * 4), torch.ones(4, 2)


def fails_everywhere(place, good, bad, words):
    """Only the last rank makes the bad call."""
    with pytest.raises(shoal.ShoalError, match=words) as caught:
        (bad if place.rank == place.size - 1 else good)()
    assert place.rank == place.size - 1 or f"rank {place.size - 1}" in str(caught.value)
    good()


@pytest.mark.parametrize(("backend", "layout", "ranks"), BOTH_TRANSPORTS)
def test_one_ranks_bad_call_raises_on_all_and_the_group_goes_on(backend, layout, ranks):
    def body(place):
        place.init(backend, timeout=20)
        dispatcher, other = ep.Dispatcher(6), ep.Dispatcher(12)
        dispatch, combine = dispatcher.dispatch, dispatcher.combine
        for bad, words in [
            (lambda: dispatch(X, EXPERTS + 1), r"experts\[0, 1\] is 6, but the experts are 0 to 5"),
            (lambda: dispatch(X, EXPERTS - 2), "is -2"),
            (lambda: dispatch(X, EXPERTS.float()), "experts must be int64"),
            (lambda: dispatch(X, EXPERTS[:3]), r"shape \[4, top-k\], not \[3, 2\]"),
            (lambda: dispatch(X[0], EXPERTS), r"shape \[tokens, hidden\]"),
            (lambda: dispatch(X.long(), EXPERTS), "not int64"),
            (lambda: dispatch(None, EXPERTS), "must be a tensor"),
            (lambda: dispatch(X.to(torch.float8_e4m3fn), EXPERTS), "need their scales"),
            (lambda: dispatch(X, EXPERTS, align=8), "needs grouped"),
            (lambda: dispatch(X[:, :8], EXPERTS), "hidden size .* has 16, but rank . has 8"),
            (lambda: dispatch(X.half(), EXPERTS), "disagree on the dtype"),
            (lambda: dispatch(X, EXPERTS[:, :1]), "disagree on the top-k"),
            (lambda: dispatch(X, EXPERTS, WEIGHTS), "disagree on the use of weights"),
            (lambda: other.dispatch(X, EXPERTS), "number of experts .* has 6, but rank . has 12"),
        ]:
            fails_everywhere(place, lambda: dispatch(X, EXPERTS), bad, words)
        got, later = dispatch(X, EXPERTS), dispatch(X, EXPERTS)
        for bad, words in [
            (lambda: combine(got.x[1:], got.routing), "x must have the shape"),
            (lambda: combine(got.x[:, :8], got.routing), "disagree on the hidden size"),
            (lambda: combine(got.x, None), "needs the routing"),
            (lambda: combine(got.x, later.routing), "disagree on the routing"),
            (lambda: combine(got.x, got.routing, bias=X[1:]), "bias must have the shape"),
        ]:
            fails_everywhere(place, lambda: combine(got.x, got.routing), bad, words)
        regroup = partial(dispatch, X, got.routing, grouped=True)
        fails_everywhere(place, lambda: dispatch(X, got.routing), regroup, "routing of a grouped dispatch")
        fails_everywhere(place, lambda: ep.Dispatcher(6), lambda: ep.Dispatcher(7), "cannot be shared evenly")
        assert torch.equal(combine(got.x, got.routing).x, 2 * X)

    run_ranks(body, ranks, layout)


@pytest.mark.parametrize(("backend", "layout", "ranks"), BOTH_TRANSPORTS)
def test_so_it_does_once_the_others_have_begun_to_send(backend, layout, ranks):
    def body(place):
        place.init(backend, timeout=20)
        dispatcher = ep.Dispatcher(6)

        def layer(x=X, experts=EXPERTS, max_tokens=4, change=lambda rows: rows):
            got = dispatcher.low_latency_dispatch(x, experts, max_tokens=max_tokens).wait()
            assert torch.equal(
                dispatcher.low_latency_combine(change(got.x), got.routing, WEIGHTS).wait().x, 2 * X
            )

        for bad, words in [
            (lambda: layer(X.repeat(2, 1), EXPERTS.repeat(2, 1)), "too many tokens: x has 8"),
            (lambda: layer(experts=EXPERTS + 1), "is 6"),
            (lambda: layer(max_tokens=5), "disagree on the most tokens"),
            (lambda: layer(X[:, :8]), "disagree on the hidden size"),
            (lambda: layer(X.clone().requires_grad_()), "no gradients"),
            (lambda: dispatcher.dispatch(X, EXPERTS), "disagree on the call"),
            (lambda: layer(change=lambda rows: rows[1:]), "x must have the shape"),
            (lambda: layer(change=torch.Tensor.half), "disagree on the dtype"),
        ]:
            layer()
            fails_everywhere(place, layer, bad, words)

    run_ranks(body, ranks, layout)


@pytest.mark.parametrize("backend", ["shoal", "gloo"])
def test_a_low_latency_call_waits_for_nobody(backend):
    def body(place):
        place.init(backend)
        dispatcher = ep.Dispatcher(6)
        for is_staggered in (False, True):
            if is_staggered and place.rank:
                place.read("sent")
            pending = dispatcher.low_latency_dispatch(X, EXPERTS, max_tokens=4)
            if is_staggered:
                place.post("sent")
            assert pending.wait().counts.sum() == 8

    run_ranks(body, 2)


def test_a_rank_that_makes_another_call_is_named():
    def body(place):
        place.init()
        dispatcher = ep.Dispatcher(6)
        with pytest.raises(shoal.MismatchError, match="called dispatch"):
            dist.barrier() if place.rank else dispatcher.dispatch(X, EXPERTS)

    run_ranks(body, 2)


@pytest.mark.parametrize("layout", ["shm", "tcp"])
def test_an_exit_in_mid_flight_is_an_error(layout):
    def body(place):
        place.init()
        dispatcher, x = ep.Dispatcher(3), torch.ones(2048, 4096)
        experts = torch.arange(3).repeat(len(x), 1)
        got = dispatcher.low_latency_dispatch(x, experts, max_tokens=len(x)).wait()
        pending = dispatcher.low_latency_combine(got.x, got.routing, torch.ones(len(x), 3))
        if place.rank == 1:
            place.die()
        with pytest.raises(shoal.PeerError, match="rank 1"):
            pending.wait()
        assert place.seconds_since_death() < 2

    run_ranks(body, 3, layout, may_die=[1])


def test_a_hot_expert_takes_no_memory_beyond_its_rows():
    def peak():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))

    def body(place):
        place.init()
        dispatcher, x = ep.Dispatcher(3), torch.ones(4096, 4096)
        dispatcher.dispatch(x[:99], torch.zeros(99, 1, dtype=torch.int64))
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")
        before = peak()
        got = dispatcher.dispatch(x, torch.zeros(len(x), 1, dtype=torch.int64))
        assert peak() - before - got.x.nbytes < x.nbytes / 4

    run_ranks(body, 3)


def test_results_stay_as_they_are_and_dropped_ones_are_used_again():
    def body(place):
        place.init()
        dispatcher, experts = ep.Dispatcher(1), torch.zeros(1024, 1, dtype=torch.int64)
        kept = [
            dispatcher.dispatch(torch.full((1024, 256), float(step)), experts).x[5:] for step in range(12)
        ]
        assert all((rows == step).all() for step, rows in enumerate(kept))
        x, before = torch.ones(1024, 256), psutil.Process().memory_info().rss
        assert len({dispatcher.dispatch(x, experts).x.data_ptr() for _ in range(200)}) == 1
        assert psutil.Process().memory_info().rss - before < 20 * x.nbytes

    run_ranks(body, 1)


def test_live_results_take_no_more_memory_than_their_size():
    def body(place):
        place.init()
        dispatcher, x = ep.Dispatcher(1), torch.ones(1050, 512)  # a little more than a huge page
        experts = torch.zeros(len(x), 1, dtype=torch.int64)
        dispatcher.dispatch(x, experts)
        before = psutil.Process().memory_info().rss
        kept = [dispatcher.dispatch(x, experts).x for _ in range(30)]
        assert psutil.Process().memory_info().rss - before < 1.2 * len(kept) * x.nbytes

    run_ranks(body, 1)


def test_a_token_crosses_to_a_host_once():
    def body(place):
        group = place.init()
        dispatcher, x = ep.Dispatcher(8), torch.ones(100 * (place.rank == 0), 4096)
        before = bytes_sent(group)
        got = dispatcher.dispatch(x, torch.tensor([[2, 3, 6, 7]]).repeat(len(x), 1))
        return len(got.x), round((bytes_sent(group) - before) / (100 * 4096 * 4), 1)

    # Ranks 1 and 3 share the other host, and the first passes the tokens on.
    assert run_ranks(body, 4, "mixed") == [(0, 1), (100, 1), (0, 0), (100, 0)]


@pytest.mark.parametrize("backend", ["shoal", "gloo"])
def test_a_call_begun_in_inference_mode_may_end_outside_it(backend):
    def body(place):
        place.init(backend)
        dispatcher = ep.Dispatcher(6)
        got = torch.inference_mode()(dispatcher.low_latency_dispatch)(X, EXPERTS, max_tokens=4).wait()
        pending = torch.inference_mode()(dispatcher.low_latency_combine)(got.x, got.routing, WEIGHTS)
        assert torch.equal(pending.wait().x, 2 * X)

    run_ranks(body, 1)
