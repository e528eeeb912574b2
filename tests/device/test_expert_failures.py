"""Bad input, mismatches, exits and timeouts in expert dispatch on the direct path, and its fallbacks."""

import re
import time
import warnings

import pytest
import torch
import torch.distributed as dist

import shoal
from shoal import ep
from shoal.compat import deep_ep
from support.ranks import run_ranks


class Layer:
    """Each of two tokens goes to every rank."""

    def __init__(self, gpus, place, timeout=60):
        self.gpu = gpu = gpus.for_experts(place, timeout)
        self.dispatcher = ep.Dispatcher(place.size)
        self.x, self.weights = gpu.put(torch.ones(2, 16)), gpu.put(torch.ones(2, place.size))
        self.experts = gpu.put(torch.arange(place.size).repeat(2, 1))
        assert gpu.get(self.combine(self.dispatch())).eq(place.size).all()
        place.meet()

    def dispatch(self, x=None, experts=None):
        x, experts = self.x if x is None else x, self.experts if experts is None else experts
        return self.dispatcher.low_latency_dispatch(x, experts, max_tokens=2).wait()

    def combine(self, got):
        return self.dispatcher.low_latency_combine(got.x, got.routing, self.weights).wait().x

    def until_it_raises(self, call):
        """A kernel's error comes from a later call, or from the same one if the kernel is quick."""
        self.gpu.get(call())
        self.gpu.get(self.dispatch().x)
        self.dispatch()


@pytest.mark.parametrize("layout", ["shm", "mixed"])
@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (
            lambda layer: layer.dispatch(layer.x[:, :8]).x,
            r"disagree on the hidden size .* has (8|16), but .* has (8|16)",
        ),
        (
            lambda layer: layer.dispatch(experts=layer.experts + 1).x,
            r"rank 1 .* the expert 2, but the experts are 0 to 1",
        ),
        (
            lambda layer: layer.dispatch(layer.x.repeat(1, 9000)).x,
            "disagree on the hidden size",
        ),  # It must allocate.
        (lambda layer: layer.dispatch(layer.x.long()).x, "x must be bfloat16"),
    ],
)
def test_one_ranks_bad_call_raises_on_all(gpus, layout, bad, words):
    def body(place):
        layer = Layer(gpus, place)
        with pytest.raises(shoal.ShoalError, match=words):
            layer.until_it_raises(lambda: bad(layer) if place.rank else layer.dispatch().x)
        with pytest.raises(shoal.ShoalError, match=words):
            layer.dispatch()

    run_ranks(body, 2, layout)


def test_a_kernel_that_gives_up_leaves_nans_and_no_counts(gpus, capfd):
    def body(place):
        layer, results = Layer(gpus, place), []
        first, second = layer.dispatch(), layer.dispatch()

        def calls():
            results.extend([layer.combine(second if place.rank else first), layer.dispatch()])

        layer.gpu.capture(calls)()  # Python raises nothing in the middle of a graph.
        assert layer.gpu.get(results[0]).isnan().all()
        assert layer.gpu.get(results[1].x).isnan().all()
        assert not layer.gpu.get(results[1].counts).any()
        with pytest.raises(shoal.MismatchError, match="disagree on the routing in low-latency combine"):
            layer.dispatch()

    run_ranks(body, 2)
    assert capfd.readouterr().err.count("graphs are NaNs from now on: ranks disagree on the routing") == 2


def test_rows_beyond_the_worst_case_and_experts_that_were_not_dispatched(gpus):
    def body(place):
        gpu = gpus.for_experts(place)
        x, experts = gpu.put(torch.ones(2, 16)), gpu.put(torch.zeros(2, 2, dtype=torch.int64))
        elastic, buffer = deep_ep.ElasticBuffer(None, num_max_tokens_per_rank=2), deep_ep.Buffer(None)

        def overflow():
            gpu.get(elastic.dispatch(x, experts, num_experts=1, do_expand=True, do_cpu_sync=False)[0])

        def stranger():
            rows, _, handle, *_ = buffer.low_latency_dispatch(x, experts, 2, 2, use_fp8=False)
            gpu.get(buffer.low_latency_combine(rows, experts + 1, x[:, :2], handle)[0])

        for call, words in [
            (overflow, "4 arrive, but there is room for 2"),
            (stranger, "not those that were"),
        ]:
            with pytest.raises(shoal.UsageError, match=words):
                [call() for _ in range(2)]

    run_ranks(body, 1)


@pytest.mark.parametrize("layout", ["shm", "mixed"])
def test_an_exit_ends_the_kernels(gpus, layout):
    def body(place):
        layer = Layer(gpus, place)
        if place.rank == 1:
            time.sleep(0.3)
            place.die()
        with pytest.raises(shoal.PeerError, match=r"rank 1 \(.*\) exited during .*dispatch"):
            layer.until_it_raises(lambda: layer.dispatch().x)
        assert place.seconds_since_death() < 2

    run_ranks(body, 2, layout, may_die=[1])


@pytest.mark.parametrize("layout", ["shm", "mixed"])
def test_a_late_rank_is_named_at_the_timeout(fakes, layout):
    def body(place):
        layer = Layer(fakes, place, timeout=6)
        if place.rank == 0:
            with pytest.raises(shoal.WaitTimeoutError, match=r"6 s timeout .* rank 1 \("):
                layer.until_it_raises(lambda: layer.dispatch().x)
        place.meet()

    run_ranks(body, 2, layout)


def test_calls_that_a_graph_cannot_hold_are_refused(fakes):
    def body(place):
        gpu = fakes.for_experts(place)
        x, experts, wide = torch.ones(1, 16), torch.zeros(1, 1, dtype=torch.int64), torch.ones(1, 200_000)
        buffer = deep_ep.ElasticBuffer(None, num_max_tokens_per_rank=1)
        with pytest.raises(shoal.UsageError, match="make one before you capture"):
            gpu.capture(lambda: buffer.dispatch(x, experts, num_experts=1))
        buffer.dispatch(x, experts, num_experts=1)
        with pytest.raises(shoal.UsageError, match="make it once before the capture"):
            gpu.capture(lambda: buffer.dispatch(wide, experts, num_experts=1, do_cpu_sync=False))
        with pytest.raises(shoal.UsageError, match="pass do_cpu_sync=False"):
            gpu.capture(lambda: buffer.dispatch(x, experts, num_experts=1))
        buffer = deep_ep.Buffer(None)
        hook = buffer.low_latency_dispatch(x, experts, 1, 1, return_recv_hook=True)[-1]
        with pytest.raises(shoal.UsageError, match="both be in the graph"):
            gpu.capture(lambda: buffer.low_latency_dispatch(x, experts, 1, 1))
        buffer.destroy()
        with pytest.raises(shoal.UsageError, match="has been destroyed"):
            hook()

    run_ranks(body, 1)


@pytest.mark.parametrize(
    ("layout", "switch", "description"),
    [
        ("mixed", "", "direct, through GPU memory$"),
        ("shm", "has no peer access", r"direct, through host memory \(rank 1: .*peer access"),
        ("shm", "drops peer writes", r"direct, through host memory \(rank \d: .*timeout"),
        ("mixed", "cannot pin", r".* experts use the process group \(rank 1: could not pin"),
    ],
)
def test_all_ranks_fall_back_together_and_nothing_leaks(fakes, layout, switch, description):
    def body(place):
        from shoal.ep import _direct_kernels

        gpu, _direct_kernels._SELF_CHECK_SECONDS = fakes.for_experts(place), 3
        gpu[switch] = place.rank
        buffer = deep_ep.ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            rows, _, _, handle, _ = buffer.dispatch(torch.ones(1, 16), torch.tensor([[0, 1]]), num_experts=2)
        assert gpu.get(buffer.combine(rows, handle)[0]).eq(2).all()
        direct = buffer.runtime.group.direct
        found = direct.description if direct else str(caught[0].message)
        buffer.destroy()
        gpu.assert_nothing_is_left()
        return found

    first, second = run_ranks(body, 2, layout)
    assert first == second
    assert re.match(description, first), first
