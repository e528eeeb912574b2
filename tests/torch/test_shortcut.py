"""Synchronous calls on plain tensors skip torch's Python, and must not differ from those that do not."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from shoal.torch import _collectives
from shoal.trace._open import open_trace
from support.hangs import job, watched
from support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def calls(rank, dtype=torch.float32, group=None):
    """Each with its output, and what that must hold on 2 ranks."""

    def tensor(*values):
        return torch.tensor(values).to(dtype)

    last = dist.get_global_rank(group, 1) if group else 1
    own, low = tensor(1 + rank, 4 - rank), dist.ReduceOp.MIN
    cases = [
        (lambda out, **more: dist.broadcast(out, last, **more), own.clone(), [2, 3]),
        (lambda out, **more: dist.broadcast(out, group_src=0, **more), own.clone(), [1, 4]),
        (lambda out, **more: dist.all_gather_into_tensor(out, own, **more), own.repeat(2), [1, 4, 2, 3]),
        (lambda out, **more: dist.all_to_all_single(out, own, **more), own.clone(), [[1, 2], [4, 3]][rank]),
        (
            lambda out, **more: dist.all_to_all_single(out, own, [2 * rank] * 2, [0, 2], **more),
            own.repeat(2 * rank),
            [1, 4, 2, 3] * rank,
        ),
        (lambda _, **more: dist.barrier(**more), own[:0], []),
    ]
    if not dtype.is_complex:
        cases += [
            (lambda out, **more: dist.all_reduce(out, low, **more), own.clone(), [1, 3]),
            (
                lambda out, **more: dist.reduce_scatter_tensor(out, own, low, **more),
                tensor(0),
                [[1], [3]][rank],
            ),
        ]
    return [(partial(call, out, group=group), out, right) for call, out, right in cases]


def one_rank_each_way(rank, dtype=torch.float32, group=None):
    for call, output, right in calls(rank, dtype, group):
        call(async_op=True).wait() if rank else call()
        assert output.to(torch.complex64).tolist() == right


def test_ranks_may_take_different_ways():
    def body(place):
        place.init()
        pair = dist.new_group([1, 2])
        for dtype in (torch.float32, torch.int8, torch.float8_e4m3fn, torch.complex64) if place.rank else ():
            one_rank_each_way(place.rank - 1, dtype, pair)
        dist.barrier()

    run_ranks(body, 3)


def test_plain_calls_take_the_short_way():
    def body(place):
        place.init()
        with mock.patch.object(_collectives, "Call", side_effect=AssertionError("the long way")):
            for call, output, right in calls(place.rank):
                call()
                assert output.tolist() == right

    run_ranks(body, 2)


@pytest.mark.parametrize("backend", ["shoal", "cuda:gloo,cpu:shoal"])
def test_both_ways_are_recorded_alike(backend, tmp_path):
    assert watched(job(one_rank_each_way, backend), 2, tmp_path).verdict == "ok", (
        tmp_path / "log"
    ).read_text()
    short, long = (
        [
            (call.group, call.operation, call.dtype, call.inputs, call.reduction, call.peer, call.site)
            for event in rank.events_at(slice(1, None))
            if (call := event.call).role != "wait"
        ]
        for _, rank in sorted(open_trace([tmp_path / "trace"]).ranks.items())
    )
    assert len(short) == 8
    assert short == long


def test_the_short_way_yields_to_torch_function_modes():
    class Swallow(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return "seen" if function is dist.all_reduce else function(*args, **kwargs or {})

    def body(place):
        group, tensor = place.init(), torch.ones(1)
        with Swallow():
            assert dist.all_reduce(tensor) == "seen"
        assert group._native._counters()[1] == 0

    run_ranks(body, 2)
