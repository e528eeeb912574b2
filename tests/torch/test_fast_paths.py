"""Common calls on plain tensors skip torch's dispatcher, and must not differ from those that do not."""

import inspect
import signal
import threading
from contextlib import nullcontext
from functools import partial, wraps
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from shoal.torch import _collectives, _fast_paths
from shoal.torch._versions import TORCH
from shoal.trace import open_trace
from support.commands import SHOAL, run
from support.hangs import job, watched
from support.ranks import bytes_sent, needs_backends, run_ranks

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
        (lambda out, **more: dist.all_gather(list(out), own, **more), own.repeat(2, 1), [[1, 4], [2, 3]]),
        (
            lambda out, **more: dist.all_to_all(list(out), list(own[:, None]), **more),
            tensor([0], [0]),
            [[[1], [2]], [[4], [3]]][rank],
        ),
        (
            lambda out, **more: dist.gather(own, list(out) if rank else None, last, **more),
            tensor([0, 0], [0, 0]),
            [[1, 4], [2, 3]] if rank else [[0, 0], [0, 0]],
        ),
        (
            lambda out, **more: dist.scatter(out, None if rank else list(own[:, None]), group_src=0, **more),
            tensor(0),
            [[1], [4]][rank],
        ),
    ]
    if not dtype.is_complex:
        cases += [
            (lambda out, **more: dist.all_reduce(out, low, **more), own.clone(), [1, 3]),
            (lambda out, **more: dist.reduce(out, last, low, **more), own.clone(), [[1, 4], [1, 3]][rank]),
            (
                lambda out, **more: dist.reduce_scatter(out, list(own[:, None]), low, **more),
                tensor(0),
                [[1], [3]][rank],
            ),
            (
                lambda out, **more: dist.reduce_scatter_tensor(out, own, low, **more),
                tensor(0),
                [[1], [3]][rank],
            ),
        ]
    return [(partial(call, out, group=group), out, right) for call, out, right in cases]


def one_rank_each_way(rank, dtype=torch.float32, group=None, slow_rank=1):
    for async_op in (False, True):
        for call, output, right in calls(rank, dtype, group):
            with torch.device("cpu") if rank == slow_rank else nullcontext():  # a function mode
                work = call(async_op=async_op)
            assert work.wait() if async_op else work is None
            assert output.to(torch.complex64).tolist() == right


def test_ranks_may_take_different_ways():
    def body(place):
        place.init()
        pair = dist.new_group([1, 2])
        for dtype in (torch.float32, torch.int8, torch.float8_e4m3fn, torch.complex64) if place.rank else ():
            one_rank_each_way(place.rank - 1, dtype, pair)
        dist.barrier()

    run_ranks(body, 3)


@pytest.mark.parametrize("backend", ["shoal", "gloo"])
def test_plain_calls_take_the_fast_path(backend):
    def body(place):
        place.init(backend)
        with mock.patch.object(_collectives, "Call", side_effect=AssertionError("the fallback")):
            for call, output, right in calls(place.rank):
                call()
                assert output.tolist() == right
            for call, output, right in calls(place.rank):
                call(async_op=True).get_future().wait()
                assert output.tolist() == right
            own = torch.tensor([place.rank + 1])
            assert (dist.send(own, 0) if place.rank else dist.recv(own, 1)) == (None if place.rank else 1)
            assert own == 2

    run_ranks(body, 2, "shm", {"SHOAL_REPLACE": "gloo"})


def test_messages_take_the_fast_path_under_names_imported_earlier():
    def body(place):
        from torch.distributed import P2POp, batch_isend_irecv, irecv, isend

        signature = inspect.getfullargspec(isend)
        place.init()
        pair = dist.new_group([1, 2])
        if place.rank:
            other, own, got = 3 - place.rank, torch.tensor([place.rank]), torch.zeros(3, 1, dtype=torch.int64)
            with mock.patch.object(_collectives, "Call", side_effect=AssertionError("the fallback")):
                batch = [P2POp(irecv, got[0], other, pair, tag=1), P2POp(isend, own, other, pair, tag=1)]
                works = [
                    *batch_isend_irecv(batch),
                    irecv(got[1], group=pair, tag=2),
                    irecv(got[2], group=pair, group_src=other - 1),
                    isend(own + 20, other, pair),
                    isend(own + 10, dst=other, group=pair, tag=2),
                ]
                assert [work.wait() for work in works] == [True] * 6
            assert got.ravel().tolist() == [other, other + 10, other + 20]
            assert (works[0].result(), works[2]._source_rank()) == ([got[0]], other - 1)
        assert inspect.getfullargspec(isend) == signature
        dist.barrier()

    run_ranks(body, 3)


def test_a_batch_with_one_unusual_entry_starts_each_message_once():
    def body(place):
        place.init()
        other, own, got = 1 - place.rank, torch.arange(4) + 4 * place.rank, torch.zeros(6, dtype=torch.int64)
        parts = [(dist.isend, own[:2]), (dist.isend, own[::2]), (dist.irecv, got[:2]), (dist.irecv, got[2:4])]
        for work in dist.batch_isend_irecv([dist.P2POp(*part, other) for part in parts]):
            work.wait()
        last = dist.isend(own[2:], other)
        dist.recv(got[4:], other)
        last.wait()
        assert (got - 4 * other).tolist() == [0, 1, 0, 2, 2, 3]

    run_ranks(body, 2)


def test_a_wait_completes_the_future():
    def body(place):
        place.init()
        for _ in range(50):
            tensor = torch.ones(1)
            work = dist.all_reduce(tensor, async_op=True)
            result = work.get_future_result()
            work.wait()
            assert (result.wait(), work.get_future().done(), work.get_future().value()) == (0, True, [2])

    run_ranks(body, 2)


def test_futures_hold_the_same_tensors_on_both_ways():
    def values(place):
        futures = [call(async_op=True).get_future() for call, *_ in calls(place.rank)]
        return [[tensor.tolist() for tensor in future.wait()] for future in futures]

    def body(place):
        place.init()
        with torch.device("cpu"):
            right = values(place)
        assert values(place) == right

    run_ranks(body, 2)


def test_bad_arguments_raise_what_they_raise_without_fast_paths():
    def body(place):
        place.init()
        one, two, other = torch.ones(1), torch.ones(2), 1 - place.rank
        outcomes, groups = [], [None, dist.new_group()]
        for call in (
            lambda: dist.all_reduce([one]),
            lambda: dist.all_reduce(one, dist.ReduceOp.BAND),
            lambda: dist.broadcast(one),
            lambda: dist.broadcast(one, 2),
            lambda: dist.broadcast(one, 0, group_src=0),
            lambda: dist.reduce(one, -1),
            lambda: dist.all_gather([one], one),
            lambda: dist.all_gather([one, one.int()], one),
            lambda: dist.all_gather_into_tensor(two, two),
            lambda: dist.reduce_scatter_tensor(two, two),
            lambda: dist.gather(one, None, place.rank),
            lambda: dist.gather(one, [one, one], other),
            lambda: dist.scatter(one, [one], place.rank),
            lambda: dist.all_to_all_single(two, two, [1, 2], [1, 1]),
            lambda: dist.all_to_all_single(two, two, [3, -1], [1, 1]),
            lambda: dist.send(one),
            lambda: dist.send(one, place.rank),
            lambda: dist.recv(one, 5),
            lambda: dist.isend(one),
            lambda: dist.isend(dst=other),
            lambda: dist.isend([one], other),
            lambda: dist.irecv(one, other, group_src=other),
            lambda: dist.irecv(one, 5),
            lambda: dist.irecv(one, other, tag="1"),
            lambda: dist.batch_isend_irecv([]),
            lambda: dist.batch_isend_irecv([one]),
            lambda: dist.batch_isend_irecv((dist.P2POp(dist.isend, one, other),)),
            lambda: dist.batch_isend_irecv([dist.P2POp(dist.isend, one, other, each) for each in groups]),
        ):
            with pytest.raises(Exception) as caught:  # noqa: PT011
                call()
            outcomes.append((caught.type.__name__, str(caught.value)[:60]))
        dist.barrier()
        return outcomes

    assert run_ranks(body, 2) == run_ranks(body, 2, "shm", {"SHOAL_FAST_PATHS": "0"})


def test_an_interrupted_recv_goes_on():
    def body(place):
        place.init()
        tensor = torch.tensor([place.rank])
        if place.rank == 0:
            threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                dist.recv(tensor, 1)
        dist.barrier()
        dist.send(tensor, 0) if place.rank else None
        dist.barrier()
        assert tensor == 1

    run_ranks(body, 2)


@pytest.mark.parametrize("backend", ["shoal", "cuda:gloo,cpu:shoal"])
def test_both_ways_are_recorded_alike(backend, tmp_path):
    def each_way_in_turn(rank):
        for slow_rank in (0, 1):
            one_rank_each_way(rank, slow_rank=slow_rank)

    assert watched(job(each_way_in_turn, backend), 2, tmp_path).verdict == "ok", (
        tmp_path / "log"
    ).read_text()
    for rank in open_trace([tmp_path / "trace"]).ranks.values():
        recorded = [event.call for event in rank.events_at(slice(1, None)) if event.call.role != "wait"]
        assert len(recorded) == 4 * len(calls(0))
        assert recorded[: len(recorded) // 2] == recorded[len(recorded) // 2 :]


def test_the_fast_path_yields_to_torch_function_modes():
    class Swallow(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return "seen" if function is dist.all_reduce else function(*args, **kwargs or {})

    def body(place):
        group, tensor = place.init(), torch.ones(1)
        with Swallow():
            assert dist.all_reduce(tensor) == "seen"
        assert bytes_sent(group) == 0

    run_ranks(body, 2)


def falls_back(call):
    with mock.patch.object(_collectives, "Call", wraps=_collectives.Call) as fallback:
        call()
    return fallback.called


def test_a_variable_turns_the_fast_paths_off():
    def body(place):
        place.init()
        for call, output, right in calls(place.rank):
            assert (falls_back(call), output.tolist()) == (True, right)

    run_ranks(body, 2, "shm", {"SHOAL_FAST_PATHS": "0"})


@needs_backends
@pytest.mark.parametrize("is_observed", [False, True])
def test_messages_and_rooted_calls_skip_the_dispatcher_unless_they_are_observed(is_observed):
    def body(place):
        world, own, pair = place.init(), torch.tensor([place.rank + 1.0]), [torch.zeros(1), torch.zeros(1)]
        if is_observed:
            world.register_post_hook(1, lambda _: None)
        for start in (
            lambda: dist.isend(own, 0) if place.rank else dist.irecv(pair[0]),
            lambda: dist.reduce(own, 0, async_op=True),
            lambda: dist.all_gather(pair, own, async_op=True),
        ):
            (work := start()).wait()
            assert (type(work) is dist.Work) == is_observed  # torch's wrapper
        assert pair == [3, 2]

    run_ranks(body, 2)


@needs_backends
def test_a_subclass_of_process_group_keeps_its_own_methods_and_those_it_inherits():
    class Counting(dist.ProcessGroup):
        sends = 0

        def send(self, *arguments):
            self.sends += 1
            return super().send(*arguments)

    def body(place):
        backend, group = place.init()._get_backend(torch.device("cpu")), Counting(place.rank, 2)
        group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.CUSTOM, backend)
        tensor = torch.tensor([place.rank])
        if place.rank:
            dist.isend(tensor, group=group, group_dst=0).wait()
        else:
            dist.irecv(tensor, group=group, group_src=1).wait()
        assert (tensor, group.sends) == (1, place.rank)

    run_ranks(body, 2)


def test_a_work_outlives_its_python_object():
    def body(place):
        place.init()
        boxed = dist.all_reduce(tensor := torch.ones(1), async_op=True).boxed()
        dist.Work.unbox(boxed).wait()
        assert tensor == 2

    run_ranks(body, 2, timeout=30)


def test_tensors_in_a_tuple_go_where_those_in_a_list_do():
    def body(place):
        world, meta = place.init(), torch.ones(1, device="meta")
        world.allgather([(meta, meta)], (meta,)).wait()
        assert bytes_sent() == 0

    run_ranks(body, 2)


def test_a_function_that_torch_has_changed_is_left_alone(tmp_path):
    source = inspect.getsource(dist.all_reduce).replace(
        "    opts.reduceOp = op\n", "    opts.reduceOp = ReduceOp.MAX\n"
    )
    (tmp_path / "changed.py").write_text(source)

    def body(place):
        c10d = dist.distributed_c10d
        exec(compile(source, tmp_path / "changed.py", "exec"), vars(c10d))
        place.init()
        c10d.all_reduce(tensor := torch.tensor([place.rank + 1]))
        assert tensor == 2
        assert not falls_back(dist.barrier)
        assert "torch has changed it" in _fast_paths.install_fast_paths()["all_reduce"]

    run_ranks(body, 2)


def test_another_librarys_wrapper_sees_every_send():
    def body(place):
        c10d, seen = dist.distributed_c10d, []
        original = c10d.isend
        c10d.isend = dist.isend = wraps(original)(
            lambda *args, **more: seen.append(1) or original(*args, **more)
        )
        place.init()
        tensor = torch.tensor([place.rank])
        for _ in range(2 * (1 - place.rank)):
            dist.recv(tensor, 1)
        if place.rank:
            dist.send(tensor, 0)
            dist.batch_isend_irecv([dist.P2POp(dist.isend, tensor, 0)])[0].wait()
        assert (tensor, len(seen)) == (1, 2 * place.rank)

    run_ranks(body, 2)


def test_further_arguments_reach_torch():
    def body(place):
        place.init()
        tensor = torch.ones(1)
        with pytest.raises(TypeError, match="unheard_of"):
            dist.all_reduce(tensor, unheard_of=None)
        if TORCH >= (2, 16):
            assert falls_back(partial(dist.all_reduce, tensor, config={"hint": 1}))
            assert not falls_back(partial(dist.all_reduce, tensor, config=None))
            assert tensor == 4

    run_ranks(body, 2)


@pytest.mark.parametrize(
    ("setting", "line"), [("1", "on for all_reduce, broadcast"), ("0", "off for all_reduce")]
)
def test_doctor_says_which_are_on(setting, line):
    (found,) = [
        row for row in run([*SHOAL, "doctor"], SHOAL_FAST_PATHS=setting).stdout.splitlines() if "fast" in row
    ]
    assert found.startswith(f"fast paths {line}")
    assert ";" not in found
