import array
import ctypes
import gc
import os
import resource
import socket
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

import shoal
from support.ranks import LAYOUTS, run_ranks


def test_takes_buffers_of_any_kind_and_stride():
    def body(place):
        group = place.communicator()
        whole = np.arange(120.0).reshape(4, 5, 6)
        expected = whole.copy()
        for cut in (np.s_[:, ::2], np.s_[::-1, 1:, ::-2], np.s_[1, 2, 3:4], np.s_[:, :0]):
            group.all_reduce(whole[cut].T)
            expected[cut] *= 2
        assert np.array_equal(whole, expected)
        for buffer in (
            array.array("i", [1, 2]),
            bytearray([1, 2]),
            (ctypes.c_double * 2)(1, 2),
            torch.tensor([1, 2]),
        ):
            group.all_reduce(buffer)
            assert list(buffer) == [2, 4]
        scalar = np.array(1.5)
        group.all_reduce(scalar)
        assert scalar == 3
        received = bytearray(2)
        group.broadcast(b"hi" if place.rank == 0 else received, 0)
        assert place.rank == 0 or received == b"hi"

    run_ranks(body, 2)


@pytest.mark.parametrize("layout", ["shm", "tcp"])
def test_outputs_may_overlap_inputs(layout):
    def body(place):
        group, count = place.communicator(), 100_000
        values = np.repeat(np.arange(3) + 10 * place.rank, count)
        group.all_to_all(values, values)
        assert np.array_equal(values, np.repeat(np.arange(3) * 10 + place.rank, count))
        for start in (place.rank * count, 7):
            values = np.arange(3 * count)
            group.reduce_scatter(values[start : start + count], values)
            assert np.array_equal(values[start : start + count], 3 * (np.arange(count) + place.rank * count))
            group.all_gather(values, values[start : start + count])
            assert np.array_equal(values, 3 * np.arange(3 * count))

    run_ranks(body, 3, layout)


def test_bad_arguments_are_refused_and_leave_the_group_usable():
    def body(place):
        group, four = place.communicator(), np.zeros(4)
        frozen = np.zeros(4)
        frozen.flags.writeable = False
        for cause, call in {
            "unknown reduction": lambda: group.all_reduce(four, "mean"),
            "cannot reduce float64 with bxor": lambda: group.all_reduce(four, "bxor"),
            "can only be moved": lambda: group.all_reduce(torch.zeros(4).to(torch.float8_e5m2fnuz)),
            "negated or conjugated view; call resolve_neg": lambda: group.all_reduce(
                torch.tensor([1j]).conj().imag
            ),
            "or resolve_conj": lambda: group.broadcast(torch.tensor([1j]).conj(), 0),
            "read-only": lambda: group.all_reduce(frozen),
            "expected a NumPy array.* list": lambda: group.all_reduce([1, 2]),
            "expected a NumPy array.* tuple": lambda: group.all_reduce((8, 2, 11, None)),
            'format ">f"': lambda: group.all_reduce(np.zeros(4, ">f4")),
            'format "O"': lambda: group.broadcast(np.array([None]), 0),
            "root 2 is not a rank": lambda: group.broadcast(four, 2),
            "root -1 is not a rank": lambda: group.gather(None, four, -1),
            "destination 5": lambda: group.send(four, 5),
            "source -1": lambda: group.recv(four, -1),
            "one dtype": lambda: group.all_gather(np.zeros(8, np.float32), four),
            "has 3 elements": lambda: group.all_gather(np.zeros(6), four),
            "do not divide evenly": lambda: group.all_to_all(np.zeros(3), np.zeros(3)),
            "for each of 2 ranks": lambda: group.all_gather([four], four),
            "add up to 5": lambda: group.all_to_all(four, four, [2, 3], [2, 2]),
            "0 or more": lambda: group.all_to_all(four, four, [5, -1], [2, 2]),
            "not None": lambda: group.scatter(four, None, place.rank),
            "distinct ranks": lambda: group.subgroup([0, 0]),
            "more than 0": lambda: setattr(group, "timeout", 0),
            "not in a group of size 2": lambda: shoal.Communicator(place.store(), 2, 2),
            "pass a store, a rank and a size": shoal.Communicator,
        }.items():
            with pytest.raises(shoal.UsageError, match=cause):
                call()
        group.barrier()
        group.close()
        with pytest.raises(shoal.AbortedError, match="has closed"):
            group.barrier()

    run_ranks(body, 2)


@pytest.mark.parametrize("layout", ["shm", "tcp"])
@pytest.mark.parametrize("count", [1, 300_000])
def test_tags_and_any_source_match_in_order(layout, count):
    def body(place):
        group = place.communicator()
        if place.rank > 0:
            tags = [7, 8, 7, 9]
            sends = [
                group.send(np.full(count, 10 * place.rank + at), 0, tag, async_op=True)
                for at, tag in enumerate(tags)
            ]
            group.barrier()
            time.sleep(0.1)
            assert not any(send.done() for send in sends), "a send must wait for its receive"
            group.barrier()
            for send in sends:
                send.wait()
            return
        group.barrier()
        group.barrier()
        got = np.zeros(count + 1, int)
        assert (group.recv(got, 2, tag=9), got[0], got[-2], got[-1]) == (2, 23, 23, 0)
        assert (group.recv(got, 1, tag=9), got[0]) == (1, 13)
        seen = {1: [], 2: []}
        for tag in (8, 8, 7, 7, 7, 7):
            request = group.recv(got, tag=tag, async_op=True)
            request.wait()
            seen[request.source].append(got[0])
        assert seen == {1: [11, 10, 12], 2: [21, 20, 22]}

    run_ranks(body, 3, layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_work_progresses_without_being_waited_on(layout):
    def body(place):
        group = place.communicator()
        buffers = [np.full(500_000, index + place.rank) for index in range(5)]
        requests = [group.all_reduce(buffer, async_op=True) for buffer in buffers]
        # Rank 0 does not touch Shoal again until the others have their results.
        if place.rank > 0:
            requests[-1].wait()
        place.meet()
        requests[-1].wait()
        assert all((buffer == 3 * index + 3).all() for index, buffer in enumerate(buffers))

    run_ranks(body, 3, layout)


def test_a_dropped_request_fills_a_strided_buffer_when_it_ends():
    def body(place):
        group, values = place.communicator(), np.ones((1000, 2))
        time.sleep(0.1 * place.rank)
        group.all_reduce(values[:, 0], async_op=True)
        group.barrier()
        assert (values == [2, 1]).all()
        values[:] = 7
        group.close()
        assert (values == 7).all()

    run_ranks(body, 2)


def test_unmatched_short_messages_take_bounded_memory():
    def body(place):
        group, process, message = place.communicator(), psutil.Process(), np.arange(2048)
        before = process.memory_info().rss
        sends = [group.send(message, 1, tag, async_op=True) for tag in range(5000) if place.rank == 0]
        (group.recv if place.rank else group.send)(np.ones(1), 1 - place.rank, -1)  # behind all their offers
        assert process.memory_info().rss - before < 5000 * message.nbytes / 4
        for tag in reversed(range(5000 * place.rank)):
            got = np.empty_like(message)
            group.recv(got, 0, tag)
            assert np.array_equal(got, message)
        for send in sends:
            send.wait()

    run_ranks(body, 2)


def test_waits_for_the_kernel_to_take_more_descriptors():
    def body(place):
        shoal.Communicator(place.store(), 0, 1, name=str(place.rank))  # loads all while its files can be read
        os.chmod(place.folder, 0o777)
        os.chmod(f"{place.folder}/store", 0o666)
        place.meet()
        if os.geteuid() == 0:  # Root is exempt from the limit on a user's descriptors in transit.
            os.setuid(54321)
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        near, far = socket.socketpair()
        if place.rank == 0:
            socket.send_fds(near, [b"x"], [2] * 250)
            threading.Timer(0.5, far.close).start()
        place.meet()
        place.communicator().barrier()

    run_ranks(body, 2)


def test_a_dropped_request_keeps_its_buffer_until_it_ends():
    def body(place):
        group, values = place.communicator(), np.full(1_000_000, 1.0)
        if place.rank == 1:
            place.meet()
            group.all_reduce(values)
            assert (values == 2).all()
            return group.barrier()
        group.all_reduce(values, async_op=True)
        alive = weakref.ref(values)
        del values
        gc.collect()
        assert alive() is not None
        place.meet()
        group.barrier()
        assert alive() is None
        return None

    run_ranks(body, 2)


@pytest.mark.parametrize("layout", ["shm", "tcp"])
def test_groups_progress_independently(layout):
    def body(place):
        world = place.communicator()
        groups = [world.subgroup([0, 1]) for _ in range(12)]
        buffers = [np.full(400_000, index) for index in range(12)]
        pairs = list(zip(groups, buffers, strict=True))
        # The ranks go in opposite orders, and one of them waits for each before the next.
        if place.rank == 0:
            for request in [group.all_reduce(buffer, async_op=True) for group, buffer in pairs]:
                request.wait()
        else:
            for group, buffer in reversed(pairs):
                group.all_reduce(buffer)
        assert all((buffer == 2 * index).all() for index, buffer in enumerate(buffers))

    run_ranks(body, 2, layout)


def test_threads_use_groups_at_once():
    def body(place):
        world = place.communicator()

        def work(group):
            for step in range(300):
                values = np.full(step * 37, step)
                group.all_reduce(values)
                assert (values == 3 * step).all()

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, [world.subgroup([0, 1, 2]) for _ in range(4)]))

    run_ranks(body, 3, "mixed")


def test_subgroups_number_their_ranks_as_given():
    def body(place):
        group = place.communicator().subgroup([3, 0, 2])
        if group is None:
            return None
        ranks = np.empty(3, int)
        group.all_gather(ranks, np.array([place.rank]))
        return group.rank, ranks.tolist()

    assert run_ranks(body, 4, "mixed") == [(1, [3, 0, 2]), None, (2, [3, 0, 2]), (0, [3, 0, 2])]


@pytest.mark.parametrize("layout", ["shm", "tcp"])
def test_threads_and_descriptors_do_not_grow_with_groups(layout):
    def body(place):
        world, process = place.communicator(), psutil.Process()
        place.meet()
        before = process.num_threads(), process.num_fds()
        groups = [world.subgroup([0, 1]) for _ in range(40)]
        for group in groups:
            group.all_reduce(np.ones(10))
        time.sleep(0.05)  # a joined thread may take a moment to vanish
        assert (process.num_threads(), process.num_fds()) == before
        assert threading.active_count() == 1
        world.barrier()

    run_ranks(body, 2, layout)


def test_only_the_peers_that_are_used_get_connected():
    def body(place):
        group = place.communicator()
        group.all_reduce(np.ones(10))
        place.meet()
        sockets = [end for end in psutil.Process().net_connections("tcp") if end.status == "ESTABLISHED"]
        place.meet()
        return len(sockets)

    # log2(16) peers, each with a socket per direction.
    assert run_ranks(body, 16, "tcp") == [8] * 16


def test_one_host_opens_no_port_and_leaves_no_file():
    def body(place):
        group = place.communicator()
        group.all_reduce(np.ones(1 << 20))
        assert psutil.Process().net_connections("inet") == []
        with open("/proc/self/maps") as maps:
            rings = [line for line in maps if "shoal-ring" in line]
        assert len(rings) == 2
        assert all("/memfd:" in ring and "(deleted)" in ring for ring in rings)
        group.barrier()

    before = set(os.listdir("/dev/shm"))
    run_ranks(body, 2)  # which ends its ranks with SIGKILL
    assert set(os.listdir("/dev/shm")) <= before


@pytest.mark.parametrize("layout", ["shm", "tcp"])
def test_receives_that_are_posted_ahead_match_in_order(layout):
    """A receive with a source accepts a send before it is offered, and one from any source cannot."""

    def body(place):
        group = place.communicator()
        for seed in range(30):
            random = np.random.default_rng(seed)
            tags, sizes = random.integers(2, size=12), random.choice([1, 300, 3000, 70_000], 12)
            sources, ahead = random.choice([0, 0, None], 12), random.integers(13)
            buffers = [np.full(size, -1 if place.rank else index) for index, size in enumerate(sizes)]
            requests = []
            for index in range(13):
                if index == (ahead if place.rank else 0):
                    group.barrier()
                if index < 12:
                    call, peer = (group.recv, sources[index]) if place.rank else (group.send, 1)
                    requests.append(call(buffers[index], peer, int(tags[index]), async_op=True))
            for request in requests:
                request.wait()
            assert [set(buffer) for buffer in buffers] == [{index} for index in range(12)]

    run_ranks(body, 2, layout)
