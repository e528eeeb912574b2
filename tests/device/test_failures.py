"""Mismatches, exits and timeouts on the direct path, and its fallbacks."""

import os
import re
import signal
import sys
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import shoal
from shoal.units import MIB
from support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def warmed_up(gpus, place, **options):
    gpu = gpus.join(place, **options)
    dist.all_reduce(tensor := gpu.put(torch.ones(1)))
    assert gpu.get(tensor) == place.size
    place.meet()
    return gpu


def ended(work):
    """Unlike wait(), this raises no error."""
    while not work.is_completed():
        time.sleep(0.005)
    return work


def splits_differ(rank, tensor):
    splits = [1, 2, 0] if rank == 0 else [1, 1, 1]
    return dist.all_to_all_single(tensor[:3], tensor[3:6], [1, 1, 1], splits, async_op=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda rank, tensor: dist.all_reduce(tensor[: 3 if rank else len(tensor)], async_op=True),
            r"all_reduce\(3 x float32, sum\)",
        ),
        (
            lambda rank, tensor: (
                dist.broadcast(tensor, 1, async_op=True)
                if rank == 2
                else dist.all_reduce(tensor, async_op=True)
            ),
            r"broadcast\(100000 x float32, root rank 1\)",
        ),
        (splits_differ, "disagree on the splits"),
    ],
)
def test_a_mismatch_gives_nans_and_an_error_on_every_rank(gpus, call, message):
    def body(place):
        gpu = warmed_up(gpus, place)
        tensor = gpu.put(torch.ones(100_000))
        work = ended(call(place.rank, tensor))
        assert gpu.get(tensor)[:3].isnan().all()
        with pytest.raises(shoal.MismatchError, match=message):
            work.wait()
        with pytest.raises(shoal.MismatchError, match=message):
            dist.all_reduce(tensor)
        with pytest.raises(shoal.MismatchError, match=message):
            dist.barrier()

    run_ranks(body, 3)


def test_a_call_on_the_host_raises_a_kernels_error_at_once(gpus):
    def body(place):
        gpu = warmed_up(gpus, place)
        dist.all_reduce(tensor := gpu.put(torch.ones(3 + place.rank)))
        assert gpu.get(tensor).isnan().all()
        with pytest.raises(shoal.MismatchError):
            dist.barrier()

    run_ranks(body, 2)


def test_a_send_and_a_receive_must_agree(gpus):
    def body(place):
        gpu = warmed_up(gpus, place, is_bound=True)
        tensor = gpu.put(torch.ones(4, dtype=torch.int32))
        gpu.sleep(0.2)
        dist.recv(tensor, 0, tag=1) if place.rank else dist.send(tensor, 1, tag=2)
        assert gpu.get(tensor).eq(-1 if place.rank else 1).all()
        with pytest.raises(shoal.MismatchError, match=r"recv\(4 x int32, tag 2\)"):
            dist.all_reduce(tensor)

    run_ranks(body, 2)


def test_a_mismatch_within_one_host_reaches_the_other_host(gpus):
    def body(place):
        gpu = warmed_up(gpus, place)
        with pytest.raises(shoal.MismatchError, match="disagree"):
            dist.all_reduce(gpu.put(torch.ones(5 if place.rank == 3 else 4)))

    run_ranks(body, 4, "mixed")


@pytest.mark.parametrize("layout", ["shm", "mixed"])
def test_an_exit_ends_the_kernels_even_while_another_rank_is_late(gpus, layout):
    def body(place):
        gpu = warmed_up(gpus, place)
        tensor = gpu.put(torch.ones(9))
        if place.rank == 3:
            time.sleep(0.3)
            place.die()
        if place.rank == 2:
            return place.read("raised")
        with pytest.raises(shoal.PeerError, match=r"rank 3 \(.*\) exited during all_reduce"):
            ended(dist.all_reduce(tensor, async_op=True)).wait()
        assert place.seconds_since_death() < 2
        return place.post("raised")

    run_ranks(body, 4, layout, may_die=[3])


def test_a_kill_in_the_middle_of_a_pipelined_call_leaves_the_tensor_alone(fakes):
    def body(place):
        gpu = warmed_up(fakes, place)
        gpu["delay us"], copies = 100_000, gpu["copies"]
        work = dist.all_reduce(tensor := gpu.put(torch.ones(12 * MIB)), async_op=True)
        while place.rank == 1:
            time.sleep(0.01) if gpu["copies"] < copies + 4 else place.die()
        with pytest.raises(shoal.PeerError, match="rank 1"):
            work.wait()
        tensor.zero_()
        time.sleep(0.4)
        assert not tensor.any()
        del work
        dist.destroy_process_group()
        del gpu.backend
        assert gpu["violations"] == gpu["allocations"] == 0

    run_ranks(body, 2, "tcp", may_die=[1])


def test_a_late_rank_is_named_at_the_timeout(gpus):
    def body(place):
        gpu = warmed_up(gpus, place)
        gpu.backend.set_timeout(timedelta(seconds=1))
        if place.rank == 0:
            work, start = dist.all_reduce(tensor := gpu.put(torch.ones(3)), async_op=True), time.monotonic()
            ended(work)
            assert gpu.get(tensor).isnan().all()
            assert time.monotonic() - start > 0.9
            with pytest.raises(shoal.WaitTimeoutError, match=r"1 s timeout .* rank 1 \(.*\) did not call it"):
                work.wait()
        place.meet()

    run_ranks(body, 2)


def test_a_rank_may_leave_while_the_others_exchange_messages(gpus):
    def body(place):
        gpu = warmed_up(gpus, place, is_bound=True)
        if place.rank == 2:
            place.die()
        tensor = gpu.put(torch.full((3,), float(place.rank)))
        time.sleep(1 if place.rank else 0)
        dist.send(tensor, 0) if place.rank else dist.recv(tensor, 1)
        assert gpu.get(tensor).eq(1).all()

    run_ranks(body, 3, may_die=[2])


@pytest.mark.parametrize("vendor", ["cuda", "hip"])
@pytest.mark.parametrize("layout", ["shm", "mixed"])
def test_closing_a_group_frees_everything_in_a_safe_order(fakes, vendor, layout):
    def body(place):
        gpu = fakes.join(place, fakes.open(place, vendor=vendor), is_bound=True)
        tensor = gpu.put(torch.ones(3))
        if place.rank == 0:
            dist.irecv(gpu.put(torch.ones(1)), 2)  # Nobody sends this.
            time.sleep(0.3)
        dist.all_reduce(tensor)
        dist.destroy_process_group()
        assert tensor.eq(4).all()
        # torch's allocator may still record events on the receive's stream.
        gpu.assert_nothing_is_left(**({} if place.rank else {"streams": 1}))

    run_ranks(body, 4, layout)


def without_triton(gpu):
    del sys.modules["shoal.device._compile"], sys.modules["shoal.device"]._compile
    sys.modules["triton"] = None


@pytest.mark.parametrize(
    ("switches", "description"),
    [
        (["has no peer access"], r"direct, through host memory \(rank 1: .*peer access is not supported"),
        (["drops peer writes"], r"direct, through host memory \(rank \d: .*timeout"),
        (["free bytes"], r"staged \(rank 1: could not allocate \d+ MiB on GPU 1: out of memory"),
        (["has no device"], r"staged \(rank 1: could not start the GPU's driver: no CUDA-capable device"),
        (["no Triton"], r"staged \(rank 1: Triton cannot be imported"),
    ],
)
def test_all_ranks_fall_back_together(fakes, switches, description):
    def body(place):
        from shoal.torch import _direct

        gpu, _direct._SELF_CHECK_SECONDS = fakes.open(place), 3
        for switch in switches if place.rank else ():
            without_triton(gpu) if switch == "no Triton" else gpu.__setitem__(switch, switch != "free bytes")
        fakes.join(place, gpu)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            dist.all_reduce(tensor := gpu.put(torch.ones(70_000)))
        assert gpu.get(tensor).eq(2).all()
        found = gpu.backend._direct.description
        assert [found in str(each.message) for each in caught] == [True] * found.startswith("staged")
        dist.destroy_process_group()
        gpu.assert_nothing_is_left()
        return found

    first, second = run_ranks(body, 2)
    assert first == second
    assert re.match(description, first), first


def test_a_missing_driver_means_staging(fakes):
    def body(place):
        fakes.open(place)
        sys.modules["shoal.device._streams"].vendor = lambda: "hip"
        place.init()
        with pytest.warns(UserWarning, match="staged .*driver cannot be loaded"):
            dist.all_reduce(tensor := torch.ones(1))
        assert tensor == 2

    run_ranks(body, 2)


def test_bad_arguments_are_refused_and_the_group_goes_on(fakes):
    def body(place):
        gpu = warmed_up(fakes, place)
        tensor = gpu.put(torch.ones(8))
        with pytest.raises(shoal.UsageError, match="must start at the same address"):
            dist.all_gather_into_tensor(tensor[:4], tensor[1:3])
        own, gpu.backend._direct.device = gpu.backend._direct.device, torch.device("cuda", 3)
        with pytest.raises(shoal.UsageError, match="is on cpu, but this group uses cuda:3"):
            dist.all_reduce(tensor)
        gpu.backend._direct.device = own
        dist.all_reduce(tensor)
        assert gpu.get(tensor).eq(2).all()

    run_ranks(body, 2)


def test_ranks_must_agree_on_the_path():
    def body(place):
        os.environ["SHOAL_DEVICE_PATH"] = ["auto", "direct"][place.rank]
        with pytest.raises(
            shoal.MismatchError, match=r"uses device path staged, but .* set SHOAL_DEVICE_PATH"
        ):
            place.init()

    run_ranks(body, 2)


def test_a_stopped_rank_does_not_time_out_when_it_resumes(fakes):
    def body(place):
        gpu = warmed_up(fakes, place)
        gpu.backend.set_timeout(timedelta(seconds=1))
        tensor = gpu.put(torch.ones(3))
        if place.rank == 0:
            dist.all_reduce(tensor)
            place.post("pid", os.getpid())
        else:
            os.kill(waiting := int(place.read("pid")), signal.SIGSTOP)
            time.sleep(2)
            os.kill(waiting, signal.SIGCONT)
            time.sleep(0.1)
            dist.all_reduce(tensor)
        assert gpu.get(tensor).eq(2).all()

    run_ranks(body, 2)
