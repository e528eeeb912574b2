"""A call's own timeout, the timeout of a future, and calls that nobody waits for."""

import time
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

import shoal
from support.ranks import needs_backends, run_ranks


def two():
    return [torch.ones(1), torch.ones(1)]


CALLS = [
    (c10d.AllreduceOptions, lambda group, opts: group.allreduce([torch.ones(2)], opts)),
    (c10d.AllreduceOptions, lambda group, opts: group.allreduce([torch.ones(2, 2).T], opts)),
    (c10d.AllreduceOptions, lambda group, opts: group.allreduce([torch.ones(2).to_sparse()], opts)),
    (c10d.AllreduceCoalescedOptions, lambda group, opts: group.allreduce_coalesced(two(), opts)),
    (c10d.BroadcastOptions, lambda group, opts: group.broadcast([torch.ones(2)], opts)),
    (c10d.ReduceOptions, lambda group, opts: group.reduce([torch.ones(2)], opts)),
    (c10d.AllgatherOptions, lambda group, opts: group.allgather([two()], [torch.ones(1)], opts)),
    (c10d.ReduceScatterOptions, lambda group, opts: group.reduce_scatter([torch.ones(1)], [two()], opts)),
    (c10d.GatherOptions, lambda group, opts: group.gather([two()], [torch.ones(1)], opts)),
    (c10d.ScatterOptions, lambda group, opts: group.scatter([torch.ones(1)], [two()], opts)),
    (c10d.AllToAllOptions, lambda group, opts: group.alltoall(two(), two(), opts)),
    (c10d.BarrierOptions, lambda group, opts: group.barrier(opts)),
]


@pytest.mark.parametrize("way", ["synchronous", "work", "future"])
def test_a_calls_own_timeout_holds_however_it_is_waited_for(way):
    def body(place):
        place.init()
        groups = [dist.new_group() for _ in CALLS]
        for group, (kind, call) in zip(groups, CALLS, strict=True) if place.rank == 0 else ():
            options = kind()
            options.timeout, options.asyncOp = timedelta(seconds=0.05), way != "synchronous"

            def finish(work):
                return work.get_future().wait() if way == "future" else way == "work" and work.wait()

            with pytest.raises(RuntimeError, match=r"0\.05 s timeout .* rank 1 .* did not call it"):
                finish(call(group, options))
        place.meet()

    run_ranks(body, 2)


def test_a_calls_timeout_runs_behind_another_call_and_spares_a_call_that_ends():
    def body(place):
        group, tensor = place.init(), torch.ones(1)
        assert group.allreduce([tensor], dist.ReduceOp.SUM, timedelta(seconds=30)).result() == [2]
        if place.rank == 0:
            dist.barrier(async_op=True)
            with pytest.raises(RuntimeError, match=r"0\.2 s timeout"):
                group.allreduce([tensor], dist.ReduceOp.SUM, timedelta(seconds=0.2)).get_future().wait()
        place.meet()

    run_ranks(body, 2)


@pytest.mark.parametrize("start", [dist.irecv, dist.isend])
def test_the_future_of_a_message_times_out_but_a_message_without_one_does_not(start):
    def body(place):
        place.init()
        group = dist.new_group()
        if place.rank == 0:
            group.set_timeout(timedelta(seconds=0.2))
            work = start(torch.ones(2, 2).T, 1, group)
            time.sleep(0.6)
            assert not work.is_completed()
            with pytest.raises(RuntimeError, match=r"0\.2 s timeout"):
                work.get_future().wait()
        place.meet()

    run_ranks(body, 2)


@pytest.mark.parametrize("way", ["contiguous", "strided", "profiled", "polled"])
def test_a_receive_whose_peer_exits_fails_the_group_only_once_it_is_waited_for(way):
    def body(place):
        place.init()
        matrix = torch.zeros(4, 4)
        if place.rank == 0:
            with torch.profiler.profile() if way == "profiled" else nullcontext():
                work = dist.irecv(matrix[:, 0] if way == "strided" else matrix[0], 2)
        place.meet()
        if place.rank == 2:
            place.die()
        place.read("death")
        time.sleep(0.5)
        if place.rank == 1:
            dist.recv(matrix[1], 0)
            with pytest.raises(shoal.PeerError, match="rank 2"):
                dist.recv(matrix[1], 0)
            return
        while way == "polled" and not work.is_completed():
            time.sleep(0.01)
        dist.send(matrix[1], 1)
        with pytest.raises(shoal.PeerError, match="rank 2"):
            work.wait()

    run_ranks(body, 3, may_die=[2])


@needs_backends
def test_the_outcome_of_a_call_and_the_state_of_its_backend():
    def body(place):
        backend = place.init()._get_backend(torch.device("cpu"))
        assert backend.allreduce(torch.ones(1)).get_future_result().wait() == c10d.WorkResult.SUCCESS.value
        assert backend.get_error() == c10d.ErrorType.SUCCESS
        place.meet()
        if place.rank == 0:
            work = backend.barrier(timedelta(seconds=0.1))
            assert work.get_future_result().wait() == c10d.WorkResult.TIMEOUT.value
            assert backend.get_error() == c10d.ErrorType.TIMEOUT
        place.meet()

    run_ranks(body, 2)
