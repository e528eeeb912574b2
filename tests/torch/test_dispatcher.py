"""What torch does for a backend in an ordinary process group, and what the adapter for older versions refuses."""

import gc
import json
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.fx.experimental.proxy_tensor import make_fx

import shoal
from shoal.torch._versions import TORCH
from support.ranks import bytes_sent, needs_adapter, needs_backends, run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")


def summed(x):
    y = x + 1
    dist.all_reduce(y)
    return y


def loss_with_a_statistic(x):
    total = x.detach().clone()
    dist.all_reduce(total)
    return (x * total).sum()


@needs_backends
@pytest.mark.parametrize("options", [{}, {"tracing_mode": "fake"}, {"pre_dispatch": True}], ids=str)
def test_make_fx_records_every_call(options):
    def step(x):
        y, whole, part, swapped = summed(x), x.new_empty(4), x.new_empty(1), x.new_empty(2)
        dist.broadcast(y, 1)
        dist.all_gather_into_tensor(whole, y)
        dist.reduce_scatter_tensor(part, y)
        dist.all_to_all_single(swapped, y)
        dist.barrier()
        return y, whole, part, swapped

    def body(place, backend):
        place.init(backend)
        traced = make_fx(step, **options)(torch.ones(2))
        calls = [str(node.target) for node in traced.graph.nodes if "c10d" in str(node.target)]
        assert len(calls) == 6
        return calls

    assert run_ranks(lambda place: body(place, "shoal"), 2) == run_ranks(lambda place: body(place, "gloo"), 2)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
def test_jit_trace_refuses_a_call_and_does_not_drop_it():
    def body(place):
        place.init()
        with pytest.raises(RuntimeError, match=r"(?i)trac"):
            torch.jit.trace(summed, (torch.ones(2),), check_trace=False)

    run_ranks(body, 2)


@needs_backends
def test_a_call_inside_a_transform():
    def body(place):
        place.init()
        return torch.func.grad(loss_with_a_statistic)(torch.full((2,), place.rank + 1.0)).tolist()

    assert run_ranks(body, 2) == [[3, 3]] * 2


@needs_adapter
def test_the_adapter_refuses_what_it_cannot_do():
    def body(place):
        world, x = place.init(), torch.ones(2)
        for call in (
            lambda: make_fx(summed)(x),
            lambda: make_fx(summed, tracing_mode="fake")(x),
            lambda: make_fx(summed, pre_dispatch=True)(x),
            lambda: make_fx(lambda: dist.barrier())(),
            lambda: torch.func.grad(loss_with_a_statistic)(x),
            lambda: world.merge_remote_group(place.store(), 2),
            lambda: c10d._SymmetricMemory.rendezvous(x, world.group_name),
        ):
            with pytest.raises(shoal.UsageError, match=r"needs torch 2\.14"):
                call()
        with torch.utils.flop_counter.FlopCounterMode(display=False):  # A mode that only looks is no harm.
            assert summed(x).tolist() == [4, 4]

    import torch.utils.flop_counter

    run_ranks(body, 2)


@needs_backends
def test_functional_batched_sends_and_comm_debug_mode():
    from torch.distributed.tensor.debug import CommDebugMode

    def body(place):
        name, other, ops = place.init().group_name, 1 - place.rank, torch.ops._c10d_functional
        tensors = [torch.full((2,), float(place.rank)), torch.empty(2)]
        for pending in ops.batch_p2p_ops(["isend", "irecv"], [other] * 2, [0, 0], tensors, name):
            ops.wait_tensor(pending)
        assert tensors[1].tolist() == [other] * 2
        with CommDebugMode() as mode:
            assert summed(torch.ones(1)) == 4
        assert mode.get_comm_counts() == {torch.ops.c10d.allreduce_: 1}

    run_ranks(body, 2)


def test_a_work_tells_its_state_its_result_and_its_sender():
    def body(place):
        place.init()
        tensor = torch.ones(1)
        if place.rank == 1:
            place.meet()
            dist.all_reduce(tensor)
            return dist.send(tensor + 1, 0)
        work, deadline = dist.all_reduce(tensor, async_op=True), time.monotonic() + 30
        assert not work.is_completed()
        place.meet()
        while not work.is_completed():
            assert time.monotonic() < deadline
        assert (work.is_success(), work.exception(), work.result()) == (True, None, [2])
        assert (dist.recv(tensor), tensor) == (1, 3)
        return None

    run_ranks(body, 2)


def test_another_backends_work_is_left_alone():
    def body(place):
        place.init()
        gloo, tensor = dist.new_group(backend="gloo"), torch.ones(1)
        work = dist.all_reduce(tensor, group=gloo, async_op=True)
        work.wait()
        assert (work.is_completed(), work.is_success(), work.result()) == (True, True, [2])
        assert dist.send(tensor, 0, gloo) is None if place.rank else dist.recv(tensor, group=gloo) == 1

    run_ranks(body, 2)


@pytest.mark.skipif(TORCH < (2, 15), reason="torch attaches its flight recorder from 2.15")
def test_the_flight_recorder_sees_every_call_when_asked_for():
    def entries():
        found = json.loads(c10d._dump_fr_trace_json(backend="shoal"))["entries"]
        return [(entry["profiling_name"], entry["retired"], entry["state"] == "completed") for entry in found]

    def body(place):
        place.init()
        dist.all_reduce(torch.ones(1))
        never_waited_for = dist.broadcast(torch.ones(1), 0, async_op=True)
        dist.barrier()
        if place.rank == 0:
            hanging = dist.all_reduce(torch.ones(1), async_op=True)
            tells_ends = TORCH >= (2, 16)  # Before, torch does not ask a Python backend.
            expected = [
                (f"shoal:{name}", True, tells_ends) for name in ("all_reduce", "broadcast", "barrier")
            ]
            deadline = time.monotonic() + 10
            while entries() != [*expected, ("shoal:all_reduce", not tells_ends, False)]:
                assert time.monotonic() < deadline, entries()
            assert never_waited_for.is_completed() > hanging.is_completed()
        place.meet()

    run_ranks(body, 2, "shm", {"TORCH_FR_BUFFER_SIZE": "100"})


@needs_backends
@pytest.mark.parametrize("backend", ["shoal", "gloo"])
def test_the_debug_wrapper_checks_calls_first(backend):
    def body(place):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        place.init(backend)
        gc.collect()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
        model(torch.full((2,), place.rank + 1.0)).backward()
        assert (model.module.weight.grad.tolist(), bytes_sent() > 0) == ([[1.5, 1.5]], True)
        assert dist.send(torch.ones(1), 0) is None if place.rank else dist.recv(torch.ones(1)) == 1
        with pytest.raises(RuntimeError, match="Detected mismatch between collectives"):
            dist.all_reduce(torch.ones(1 + place.rank))

    run_ranks(body, 2, "shm", {"SHOAL_REPLACE": "gloo"})


@needs_backends
def test_hooks_on_a_group_see_every_call():
    def body(place):
        world, seen = place.init(), []
        dist.all_reduce(torch.ones(1))
        world.register_pre_hook(hook_id=1, hook=lambda call: seen.append(call.name.name))
        dist.all_reduce(torch.ones(1))
        dist.barrier()
        assert seen == ["ALLREDUCE", "BARRIER"]

    run_ranks(body, 2)


@needs_backends
def test_torchs_check_for_nan():
    def body(place):
        place.init()
        with pytest.raises(RuntimeError, match="NaN"):
            dist.all_reduce(torch.tensor([float("nan")]))

    run_ranks(body, 1, "shm", {"TORCH_DIST_NAN_CHECK": "1"})


@needs_backends
def test_merged_groups_and_the_groups_store():
    def body(place):
        world = place.init()
        world.get_group_store().set(f"rank{place.rank}", "here")
        assert world.get_group_store().get(f"rank{(place.rank + 1) % 3}") == b"here"
        part, _ = dist.new_subgroups_by_enumeration([[0], [1, 2]])
        merged = part.merge_remote_group(
            dist.PrefixStore("merged", place.store()), 3, timedelta(seconds=60), "all"
        )
        merged.allreduce([tensor := torch.tensor([place.rank])]).wait()
        assert (tensor, merged.size(), bytes_sent(merged) > 0) == (3, 3, True)

    run_ranks(body, 3)


@pytest.mark.skipif(TORCH < (2, 16), reason="torch splits a group without a device from 2.16")
def test_split_group():
    def body(place):
        place.init()
        part = dist.split_group(split_ranks=[[2, 0], [1]], group_desc="dp")
        dist.all_gather_into_tensor(
            ranks := torch.zeros(part.size()), torch.tensor([float(place.rank)]), part
        )
        assert ranks.tolist() == dist.get_process_group_ranks(part) == [[2, 0], [1]][place.rank % 2]
        if place.rank != 1:
            with pytest.raises(shoal.MismatchError, match=r'on group "dp": .*rank 2 \('):
                dist.all_reduce(torch.ones(1 + place.rank), group=part)

    run_ranks(body, 3)
