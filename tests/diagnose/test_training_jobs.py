"""Common mistakes in training jobs, and correct jobs that look like them, on real ranks of both backends."""

import queue
import threading
import time

import pytest
import torch
import torch._dynamo  # Imported once here, so that each rank does not have to.
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from support.hangs import job, lines_of, watched

pytestmark = pytest.mark.parametrize("backend", ["gloo", "shoal"])


def has_fewer_batches(rank):
    model = DistributedDataParallel(nn.Linear(4, 2))
    for _ in range(2 if rank == 2 else 3):
        model(torch.ones(4)).sum().backward()
    return model


def validates_through_ddp_alone(rank):
    model = DistributedDataParallel(nn.BatchNorm1d(4))
    if rank == 0:
        model(torch.ones(2, 4))
    dist.barrier()


def gathers_a_dtensor_alone(rank):
    weight = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (3,)), [Shard(0)])
    if rank == 0:
        weight.full_tensor().sum().item()
    dist.barrier()


def sharded_layers():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 8))
    for layer in layers:
        fully_shard(layer, mesh=mesh)
    return layers


def skips_a_sharded_layer(rank):
    layers = sharded_layers()
    time.sleep(rank == 1)  # A rank that fails ends the others, which must have made their calls.
    for layer in layers[rank == 1 :]:
        layer(torch.ones(4))


def skips_an_all_to_all(rank):
    if rank != 2:
        dist.all_to_all_single(torch.ones(3), torch.ones(3))
    dist.barrier()


def skips_a_new_group(rank):
    if rank != 2:
        dist.new_group([0, 1])
    dist.barrier(dist.new_group())


def gathers_a_shorter_tensor(rank):
    time.sleep(0.5 * (rank == 2))
    dist.all_gather([torch.ones(4 - (rank == 2)) for _ in range(3)], torch.ones(4 - (rank == 2)))


def reduces_another_dtype(rank):
    time.sleep(0.3 * (rank == 1))
    dist.all_reduce(torch.ones(1, dtype=torch.int32 if rank == 1 else torch.float32))


def in_a_thread_and_here(rank, group=None):
    """The side thread calls first on rank 0, and last on rank 1."""
    (thread := threading.Timer(0.6 * rank, lambda: dist.barrier(group))).start()
    time.sleep(0.3)
    dist.all_reduce(torch.ones(1))
    thread.join()


def reduces_rows_and_columns_in_two_orders(rank):
    groups = [dist.new_group(members) for members in ([0, 1], [2, 3], [0, 2], [1, 3])]
    dist.all_reduce(torch.ones(1), group=groups[rank // 2 if rank in (0, 3) else 2 + rank % 2])


def counts_tags_differently(rank):
    (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank, tag=rank)


def sets_a_key_too_late(rank):
    store = dist.distributed_c10d._get_default_store()
    store.get("ready") if rank else dist.barrier()


def waits_for_an_empty_queue(rank):
    queue.Queue().get() if rank == 1 else dist.barrier()


@pytest.mark.parametrize(
    ("body", "ranks", "verdicts", "culprits", "line"),
    [
        (has_fewer_batches, 3, ["rank_exited"], [2], "backward()"),
        (validates_through_ddp_alone, 3, ["mismatch"], [0], "model(torch.ones(2, 4))"),
        (gathers_a_dtensor_alone, 3, ["mismatch"], [0], "full_tensor()"),
        (skips_a_sharded_layer, 3, ["mismatch"], [1], "layer(torch.ones(4))"),
        (skips_an_all_to_all, 3, ["mismatch"], [2], "dist.barrier()"),
        (skips_a_new_group, 3, ["mismatch", "deadlock"], [2], "dist.new_group()"),
        (gathers_a_shorter_tensor, 3, ["mismatch"], [2], "dist.all_gather"),
        (reduces_another_dtype, 3, ["mismatch"], [1], "dist.all_reduce"),
        (in_a_thread_and_here, 2, ["mismatch"], [0, 1], "dist.barrier(group)"),
        (reduces_rows_and_columns_in_two_orders, 4, ["deadlock"], [0, 1, 2, 3], "dist.all_reduce"),
        (counts_tags_differently, 2, ["deadlock"], [0, 1], "tag=rank"),
        (sets_a_key_too_late, 2, ["deadlock"], [0, 1], "store.get"),
        (waits_for_an_empty_queue, 3, ["stalled"], [1], "queue.Queue().get()"),
    ],
)
def test_a_mistake_is_traced_to_its_rank_and_line(body, ranks, verdicts, culprits, line, backend, tmp_path):
    found = watched(job(body, backend), ranks, tmp_path, stall_after=2 if "stalled" in verdicts else 30)
    log = (tmp_path / "log").read_text()
    assert (found.verdict in verdicts, found.culprit_ranks) == (True, culprits), (found, log)
    assert line in lines_of(found)[culprits[0]]
    assert "shoal: tracing" not in log


def joins_uneven_batches(rank):
    model = DistributedDataParallel(nn.Linear(4, 2))
    with model.join():
        for _ in range(1 + rank):
            model(torch.ones(4)).sum().backward()
    return model


def trains_sharded_layers(rank):
    sharded_layers()(torch.ones(1 + rank, 4)).sum().backward()


def waits_in_different_orders(rank):
    works = [dist.all_reduce(torch.ones(size), async_op=True) for size in (1, 2, 3)]
    for work in works[rank:] + works[:rank]:
        work.wait()


def receives_tags_in_reverse(rank):
    if rank == 0:
        for work in [dist.isend(torch.ones(1 + tag), 1, tag=tag) for tag in (0, 1)]:
            work.wait()
    elif rank == 1:
        for tag in (1, 0):
            dist.recv(torch.ones(1 + tag), 0, tag=tag)


def batches_a_ring(rank):
    peers = (dist.isend, (rank + 1) % 3), (dist.irecv, (rank - 1) % 3)
    for work in dist.batch_isend_irecv([dist.P2POp(call, torch.ones(1), peer) for call, peer in peers]):
        work.wait()


def has_uneven_and_empty_splits(rank):
    dist.all_to_all_single(torch.ones(3 * rank), torch.ones(3), [rank] * 3, [0, 1, 2])


def is_late_for_a_barrier_on_another_line(rank):
    if rank == 0:
        time.sleep(2)
        dist.barrier()
    else:
        dist.barrier()


def is_late_for_a_monitored_barrier(rank):
    time.sleep(rank == 1)
    dist.monitored_barrier()


def gives_a_thread_its_own_group(rank):
    in_a_thread_and_here(rank, dist.new_group())


def exits_once_nobody_needs_it(rank):
    group = dist.new_group([0, 1])
    dist.barrier()
    if rank != 2:
        time.sleep(1 + rank)
        dist.barrier(group)


def creates_a_group_among_its_members(rank):
    if rank:
        dist.barrier(dist.new_group([1, 2], use_local_synchronization=True))
    dist.barrier()


@pytest.mark.parametrize(
    "body",
    [
        joins_uneven_batches,
        trains_sharded_layers,
        waits_in_different_orders,
        receives_tags_in_reverse,
        batches_a_ring,
        has_uneven_and_empty_splits,
        is_late_for_a_barrier_on_another_line,
        is_late_for_a_monitored_barrier,
        gives_a_thread_its_own_group,
        exits_once_nobody_needs_it,
        creates_a_group_among_its_members,
    ],
)
def test_a_correct_job_has_no_finding(body, backend, tmp_path):
    found = watched(job(body, backend), 3, tmp_path)
    log = (tmp_path / "log").read_text()
    assert (found.verdict, found.sites, "shoal: tracing" in log) == ("ok", [], False), (found, log)
