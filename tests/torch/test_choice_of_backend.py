"""Which groups Shoal serves: SHOAL_REPLACE, and groups with a second backend."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

import shoal
from shoal.torch import _creation
from shoal.torch._backend import backend_of
from support.ranks import bytes_sent, needs_adapter, needs_backends, run_ranks

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
REPLACE = {"SHOAL_REPLACE": "gloo"}
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def bytes_that_shoal_moves(group):
    """For an all_reduce of 400 bytes, whose result is checked."""
    before, tensor = bytes_sent(group) or 0, torch.ones(100)
    dist.all_reduce(tensor, group=group)
    assert tensor.eq(group.size()).all()
    return (bytes_sent(group) or 0) - before


@pytest.mark.parametrize("asked", ["gloo", "GLOO", "cpu:gloo", None])
def test_replace_serves_a_job_that_asks_for_gloo(asked):
    if asked is None and "nccl" in str(dist.BackendConfig("undefined")):
        pytest.skip("the default backend is NCCL here")

    def body(place, moved):
        # Other tests' imports register it, and any plugin changes what torch calls a group like "cpu:gloo".
        dist.Backend._plugins.pop("FAKE", None)
        groups = [place.init(asked), dist.new_group([0, 1]), dist.new_group(backend="gloo")]
        assert [bytes_that_shoal_moves(group) for group in groups] == [moved] * 3
        return [(dist.get_backend(group), dist.get_backend_config(group), group.name()) for group in groups]

    assert run_ranks(lambda place: body(place, 400), 2, "shm", REPLACE) == run_ranks(
        lambda place: body(place, 0), 2
    )


@pytest.mark.parametrize("nccl", ["nccl", "nccl2", "nccl-lazy", "nccl-legacy"])
def test_replace_leaves_groups_with_nccl_alone_and_says_so(nccl, monkeypatch):
    monkeypatch.setenv("SHOAL_REPLACE", "gloo")
    with pytest.warns(UserWarning, match="leaves groups that contain NCCL alone"):
        assert _creation._names_to_serve({"cpu": "gloo", "cuda": nccl}, False) == set()


def test_a_wrong_value_of_replace_is_an_error():
    def body(place):
        with pytest.raises(shoal.UsageError, match="SHOAL_REPLACE=nccl is not valid; choose from gloo"):
            place.init("gloo")

    run_ranks(body, 1, "shm", {"SHOAL_REPLACE": "nccl"})


@pytest.mark.parametrize("backends", ["cpu:shoal,cuda:gloo", "cuda:gloo,cpu:shoal"])
def test_a_second_backend_is_kept(backends):
    def body(place):
        for group in (place.init(backends), dist.new_group([0, 1])):
            assert dist.get_backend(group) == dist.get_backend_config(group) == backends
            assert set(group._device_types) == {CPU, CUDA}
            assert bytes_that_shoal_moves(group) == 400
            second, tensor = group._get_backend(CUDA), torch.ones(1)
            assert isinstance(second, dist.ProcessGroupGloo)
            second.allreduce([tensor]).wait()
            assert tensor == 2
        assert len(c10d._world.pg_map) == 2
        dist.destroy_process_group()

    run_ranks(body, 2)


def test_every_call_on_the_second_backends_device_goes_to_it():
    def body(place):
        world, rank = place.init("cpu:gloo,cuda:shoal"), place.rank
        own, pair = torch.tensor([rank + 1.0]), torch.tensor([1.0, 2.0])

        def gives(expected, call):
            result = torch.zeros_like(expected)
            call(result)
            assert torch.equal(result, expected)

        gives(3 * own / own, lambda out: dist.all_reduce(out.copy_(own)))
        gives(pair[1:], lambda out: dist.broadcast(out.copy_(own), 1))
        gives(pair, lambda out: dist.all_gather_into_tensor(out, own))
        gives(pair, lambda out: dist.all_gather(list(out.split(1)), own))
        gives(2 * own, lambda out: dist.reduce_scatter_tensor(out, pair))
        gives(pair, lambda out: dist.all_to_all_single(out, own.repeat(2)))
        gives(own, lambda out: dist.scatter(out, None if rank else list(pair.split(1)), 0))
        gives(pair * (1 - rank), lambda out: dist.gather(own, None if rank else list(out.split(1)), 0))
        gives(2 * pair, lambda out: dist.all_reduce_coalesced([out.copy_(pair)]))
        gives(pair[:1], lambda out: dist.recv(out) if rank else dist.send(out.copy_(own), 1))
        dist.barrier()
        assert backend_of(world, "cuda")._native._counters() == (1, 0), "nothing but its set-up"

    run_ranks(body, 2)


@needs_adapter
def test_sends_to_a_second_backend_that_batches_are_batched():
    class Batching:
        """Gloo cannot batch, so this stands between it and the Shoal group, and holds operations as NCCL does."""

        supports_coalescing = True

        def __init__(self, gloo):
            self.gloo, self.held = gloo, None

        def _get_backend(self, device):
            return self

        def _start_coalescing(self, device):
            self.held = []

        def send(self, *arguments):
            self.held.append(lambda: self.gloo.send(*arguments))

        def recv(self, *arguments):
            self.held.append(lambda: self.gloo.recv(*arguments))

        def _end_coalescing(self, device):
            self.works = [start() for start in self.held]
            return self

        def wait(self):
            return all(work.wait() for work in self.works)

    def body(place):
        world, other, got = place.init("cpu:gloo,cuda:shoal"), 1 - place.rank, torch.empty(1)
        world._inner = Batching(world._inner)
        batch = [
            dist.P2POp(dist.isend, torch.tensor([place.rank + 5.0]), other),
            dist.P2POp(dist.irecv, got, other),
        ]
        (work,) = dist.batch_isend_irecv(batch)
        work.wait()
        assert got == other + 5

    run_ranks(body, 2)


@pytest.mark.parametrize("backends", ["shoal", "cpu:shoal,cuda:gloo"])
def test_splitting_a_group_keeps_its_backends(backends):
    def body(place):
        world, ranks = place.init(backends), [[0, 2], [1, 3]][place.rank % 2]
        half = world.split_group(ranks, timeout=timedelta(seconds=60), group_name=f"half{ranks[0]}")
        assert (half.rank(), half.size(), half.group_name) == (place.rank // 2, 2, f"half{ranks[0]}")
        for backend in (half, half._get_backend(CUDA)):
            tensor = torch.tensor([place.rank])
            backend.allreduce([tensor]).wait()
            assert tensor == sum(ranks)

    run_ranks(body, 4)


@needs_backends
def test_another_plugin_keeps_its_device():
    """Both are of torch's type CUSTOM, as nccl2 is, and a group holds one backend of each type."""

    def body(place):
        dist.Backend.register_backend("other", dist.ProcessGroupGloo, devices=["cuda"])
        for group in (place.init("cpu:shoal,cuda:other"), dist.new_group(backend="cuda:other,cpu:shoal")):
            assert type(group._get_backend(CUDA)) is dist.ProcessGroupGloo
            assert bytes_that_shoal_moves(group) == 400

    run_ranks(body, 2)


def test_a_bound_device_reaches_the_group_and_its_subgroups():
    def body(place):
        # init_process_group() refuses a device that this build of torch lacks.
        device = torch.device("cuda", 0)
        world, _ = c10d._new_process_group_helper(
            2,
            place.rank,
            [],
            "shoal",
            place.store(),
            "world",
            timeout=timedelta(seconds=60),
            device_id=device,
        )
        c10d._update_default_pg(world)
        c10d._world.pg_group_ranks[world] = {0: 0, 1: 1}
        alone = dist.new_group([0])
        assert world.bound_device_id == device
        assert place.rank == 1 or alone.bound_device_id == device
        assert bytes_that_shoal_moves(world) == 400

    run_ranks(body, 2)
