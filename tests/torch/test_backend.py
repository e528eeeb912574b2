"""The parts of torch.distributed that the property tests do not reach."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import shoal
from support.ranks import bytes_sent, run_ranks

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def test_a_group_knows_its_names():
    def body(place):
        world = place.init()
        pair = dist.new_group([0, 2], group_desc="dp")
        assert (dist.get_backend(), world.group_desc) == ("shoal", "default_pg")
        assert world._get_backend(torch.device("cpu")).name() == "shoal"
        if place.rank == 1:
            assert pair == dist.GroupMember.NON_GROUP_MEMBER
            return
        assert (pair.rank(), pair.size(), pair.group_desc) == (place.rank // 2, 2, "dp")
        with pytest.raises(shoal.MismatchError, match=r'on group "dp": .*rank 2 \('):
            dist.all_reduce(torch.ones(1 + place.rank), group=pair)

    run_ranks(body, 3)


def test_tensors_of_every_kind():
    def body(place):
        place.init()
        base = torch.arange(24.0).view(1, 2, 3, 4)
        with torch.inference_mode():
            inferred = base.clone().transpose(1, 3)
        for tensor in (
            base.clone().to(memory_format=torch.channels_last),
            # The ranks' memory orders differ.
            base.clone() if place.rank else base.transpose(2, 3).contiguous().transpose(2, 3),
            torch.nn.Parameter(base.clone()),
            torch.nn.Parameter(base.clone().transpose(1, 2)),
            inferred,
            torch.tensor(3),
            torch.tensor([1 + 2j]).conj().imag,
            torch.tensor([1 + 2j], dtype=torch.complex64),
            torch.empty(0, 5),
        ):
            for async_op in (False, True):
                expected = 2 * tensor.detach()
                if work := dist.all_reduce(tensor, async_op=async_op):
                    work.wait()
                assert torch.equal(tensor.detach(), expected)

    run_ranks(body, 2)


def test_bad_tensors_and_reductions_are_refused():
    def body(place):
        backend = place.init()._get_backend(torch.device("cpu"))
        freed = torch.ones(4)
        freed.untyped_storage().resize_(0)
        for cause, call in {
            "without memory": lambda: dist.all_reduce(freed),
            "expanded tensor": lambda: dist.all_reduce(torch.ones(1).expand(4)),
            "only all_reduce takes sparse": lambda: backend.broadcast(torch.ones(4).to_sparse(), 0),
            "only be reduced with sum": lambda: dist.all_reduce(torch.ones(4).to_sparse(), dist.ReduceOp.MAX),
            "PREMUL_SUM is not supported": lambda: dist.all_reduce(
                torch.ones(4), dist._make_nccl_premul_sum(2.0)
            ),
            "cannot reduce float32 with band": lambda: dist.all_reduce(torch.ones(4), dist.ReduceOp.BAND),
            "cannot split evenly": lambda: dist.all_to_all_single(torch.ones(3, 2), torch.ones(3, 2)),
            "add up to 3": lambda: dist.all_to_all_single(torch.ones(4), torch.ones(4), [2, 2], [1, 2]),
        }.items():
            with pytest.raises(shoal.UsageError, match=cause):
                call()
        dist.barrier()

    run_ranks(body, 2)


def test_the_groups_own_methods_take_torchs_short_forms():
    def body(place):
        group, value = place.init(), torch.tensor([place.rank + 1])
        assert group.allreduce(value.clone()).result()[0] == 3
        assert group.allreduce([value.clone()], dist.ReduceOp.MAX, timedelta(seconds=30)).result()[0] == 2
        assert group.broadcast(value.clone(), root=1).result()[0] == 2
        assert group.reduce(value.clone(), 0, dist.ReduceOp.PRODUCT).result()[0] == 2
        assert group.allgather([value.clone(), value.clone()], value).result() == [1, 2]
        assert group.reduce_scatter(value.clone(), [value, 2 * value]).result()[0] == 3 * value
        assert group.barrier().wait()

    run_ranks(body, 2)


def test_objects_and_batched_sends():
    def body(place):
        place.init()
        rank, own = place.rank, {"rank": place.rank, "padding": "x" * 50_000 * place.rank}
        everyone, rooted, box = [None] * 3, [None] * 3, [own, None]
        dist.all_gather_object(everyone, own)
        assert [entry["rank"] for entry in everyone] == [0, 1, 2]
        dist.gather_object(own, rooted if rank == 1 else None, dst=1)
        assert rank != 1 or rooted == everyone
        dist.broadcast_object_list(box, src=2)
        assert box == [everyone[2], None]
        dist.scatter_object_list(box, everyone, src=0)
        assert box[0] == own
        if rank < 2:
            dist.recv_object_list(box, 1) if rank == 0 else dist.send_object_list([own, 5], 0)
            assert rank == 1 or box == [everyone[1], 5]

        got = torch.empty(100_000)
        batch = [
            dist.P2POp(dist.isend, torch.full_like(got, rank), (rank + 1) % 3),
            dist.P2POp(dist.irecv, got, (rank - 1) % 3),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        assert got.eq((rank - 1) % 3).all()

    run_ranks(body, 3, "mixed")


@pytest.mark.parametrize("async_ops", [False, True])
def test_coalesced_forms(async_ops):
    def body(place):
        place.init()

        def coalesced(function, *argument_lists):
            with dist._coalescing_manager(async_ops=async_ops) as batch:
                for arguments in zip(*argument_lists, strict=True):
                    function(*arguments)
            batch.wait()

        tensors = [torch.arange(6.0).view(2, 3).T, torch.arange(4), torch.ones(2)]
        doubled = [2 * tensor for tensor in tensors]
        coalesced(dist.all_reduce, tensors)
        assert all(map(torch.equal, tensors, doubled))
        wholes, parts = [torch.arange(4.0), torch.arange(10.0)], [torch.empty(2), torch.empty(5)]
        coalesced(dist.reduce_scatter_tensor, parts, wholes)
        coalesced(dist.all_gather_into_tensor, wholes, parts)
        assert all(torch.equal(whole, 2 * torch.arange(len(whole))) for whole in wholes)
        outputs = [[torch.empty(2), torch.empty(5)] for _ in range(2)]
        dist.all_gather_coalesced(outputs, parts)
        assert all(
            torch.equal(torch.cat(column), whole) for *column, whole in zip(*outputs, wholes, strict=True)
        )

    run_ranks(body, 2)


def test_sparse_all_reduce():
    def body(place):
        place.init()

        def dense(rank):
            values = torch.randn(7, 3, generator=torch.Generator().manual_seed(rank))
            return values * (torch.arange(7) % 3 < rank).view(7, 1)  # rank 0 has no entries

        for sparse_dimensions in (1, 2):
            tensor = dense(place.rank).to_sparse(sparse_dimensions)
            dist.all_reduce(tensor, async_op=True).get_future().wait()
            assert torch.equal(tensor.to_dense(), dense(1) + dense(2))
        with pytest.raises(shoal.MismatchError, match="sparse all_reduce"):
            dist.all_reduce(torch.ones(4 + place.rank // 2).to_sparse())

    run_ranks(body, 3)


def test_results_arrive_without_a_wait():
    def body(place):
        place.init()
        strided, called = torch.ones(300, 200).T, threading.Event()
        dist.all_reduce(strided, async_op=True)
        dist.barrier(async_op=True).get_future().then(lambda _: called.set())
        assert called.wait(30)
        deadline = time.monotonic() + 30
        while not strided.eq(2).all():
            assert time.monotonic() < deadline

    run_ranks(body, 2)


def test_a_graph_can_wait_for_an_eager_collective():
    from torch.distributed._functional_collectives import (
        allow_inflight_collective_as_graph_input_ctx,
        wait_tensor,
    )

    def body(place):
        place.init()
        tensor = torch.ones(1)
        time.sleep(0.2 * place.rank)
        with allow_inflight_collective_as_graph_input_ctx():
            dist.all_reduce(tensor, async_op=True)
            assert wait_tensor(tensor) == 2

    run_ranks(body, 2)


def test_tensors_without_values_make_no_ops():
    def body(place):
        backend = place.init()._get_backend(torch.device("cpu"))
        strided = torch.ones(3, 2).T
        dist.broadcast(torch.ones(4, device="meta"), 0)
        with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
            dist.all_reduce(torch.ones(2))
            dist.all_gather_into_tensor(torch.ones(4), torch.ones(2), async_op=True).wait()
            with pytest.raises(shoal.UsageError, match="FakeTensor"):
                backend.allreduce(strided)
        assert bytes_sent() == 0

    run_ranks(body, 2)


def test_a_strided_result_does_not_disturb_autograd():
    def body(place):
        place.init()
        saved = (torch.ones(2, 3, requires_grad=True) * 1).T
        loss = (saved * saved).sum()
        dist.all_reduce(saved)
        loss.backward()
        assert saved.eq(2).all()

    run_ranks(body, 2)


def test_coalesced_tensors_must_agree_one_by_one():
    def body(place):
        place.init()
        with pytest.raises(shoal.MismatchError, match="other sizes"):
            dist.all_reduce_coalesced([torch.ones(2 + place.rank), torch.ones(3 - place.rank)])

    run_ranks(body, 2)


def test_a_blocked_callback_holds_up_no_other_group():
    def body(place):
        first, second = place.init(), dist.new_group()
        if place.rank == 1:
            place.meet()
            return [dist.barrier(group) for group in (first, second)]
        released = threading.Event()
        blocked = dist.barrier(first, async_op=True).get_future().then(lambda _: released.wait(20))
        dist.barrier(second, async_op=True).get_future().then(lambda _: released.set())
        place.meet()
        assert blocked.wait()
        return None

    run_ranks(body, 2)


def test_ctrl_c_ends_ddps_wait_but_a_handled_one_harms_nothing():
    def interrupted(action):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            action()

    def backward(loss):
        try:
            loss.backward()
        finally:
            time.sleep(0.01)  # where Python raises the interrupt

    def body(place):
        place.init()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 3))
        if place.rank == 1:
            place.meet()
            dist.barrier()
            return place.meet()
        pending = dist.barrier(async_op=True).get_future()
        interrupted(lambda: time.sleep(10))
        time.sleep(1)
        place.meet()
        pending.wait()
        start = time.monotonic()
        interrupted(lambda: backward(model(torch.ones(3)).sum()))
        assert time.monotonic() - start < 3
        return place.meet()

    run_ranks(body, 2)


def test_a_callback_may_issue_a_collective_and_wait_for_its_future():
    def body(place):
        place.init()

        def again(future, depth):
            time.sleep(0.02 * ((place.rank + depth) % 2))
            inner = dist.all_reduce(future.value()[0], async_op=True).get_future()
            return (inner.then(lambda done: again(done, depth - 1)) if depth else inner).wait()

        time.sleep(0.05 * place.rank)
        first = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        assert first.then(lambda done: again(done, 1)).wait()[0] == 8

    run_ranks(body, 2)


def test_an_error_reaches_the_work_its_future_and_ddp():
    def body(place):
        place.init()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 3))
        loss = model(torch.ones(3)).sum()
        if place.rank == 1:
            time.sleep(0.2)
            place.die()
        work = dist.all_reduce(torch.ones(1), async_op=True)
        for waiting in (loss.backward, work.get_future().wait, work.wait):
            with pytest.raises(RuntimeError, match=r"rank 1 .* exited"):
                waiting()
        assert isinstance(work.exception(), shoal.PeerError)

    run_ranks(body, 2, may_die=[1])


def test_timeouts_of_a_wait_a_barrier_and_the_group():
    def body(place):
        place.init()
        first, second = dist.new_group(), dist.new_group()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.3), second)
        if place.rank == 1:
            place.meet()
            return dist.all_reduce(torch.ones(1))
        work = dist.all_reduce(torch.ones(1), async_op=True)
        with pytest.raises(shoal.WaitTimeoutError, match=r"0\.1 s timeout .* waits for rank 1"):
            work.wait(timedelta(seconds=0.1))
        with pytest.raises(shoal.WaitTimeoutError, match=r"0\.2 s timeout .* rank 1 .* did not call it"):
            first.barrier(timedelta(seconds=0.2)).wait()
        with pytest.raises(shoal.WaitTimeoutError, match=r"0\.3 s timeout"):
            dist.barrier(second)
        assert not work.is_completed()
        place.meet()
        assert work.result()[0] == 2
        return None

    run_ranks(body, 2)


def test_abort_destroy_and_a_fresh_start():
    def body(place):
        world = place.init()
        if place.rank == 0:
            threading.Timer(0.2, world.abort).start()
        with pytest.raises(shoal.AbortedError, match=r"rank 0 .* called abort"):
            dist.recv(torch.ones(1), 1 - place.rank)
        dist.destroy_process_group()
        place.init()
        dist.monitored_barrier(timeout=timedelta(seconds=30))
        pending = torch.ones(1_000_000)
        dist.all_reduce(pending, async_op=True)
        dist.destroy_process_group()
        assert pending.eq(2).all()

    run_ranks(body, 2)


def test_operations_appear_in_the_profiler():
    def body(place):
        place.init()
        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(torch.ones(3, 5))
            dist.broadcast(torch.ones(7), 0, async_op=True).wait()
            (dist.recv if place.rank else dist.send)(torch.ones(2), 1 - place.rank)
            with torch.profiler.record_function("afterwards"):
                pass
        (afterwards,) = (event.time_range.start for event in profile.events() if event.name == "afterwards")
        assert all(event.time_range.end <= afterwards for event in profile.events() if "shoal:" in event.name)
        return [
            (event.name, event.input_shapes) for event in profile.events() if event.name.startswith("shoal:")
        ]

    for events, last in zip(run_ranks(body, 2), ("shoal:send", "shoal:recv"), strict=True):
        assert events == [("shoal:all_reduce", [[3, 5]]), ("shoal:broadcast", [[7]]), (last, [[2]])]
