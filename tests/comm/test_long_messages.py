"""Helper threads, TCP stripes and single copies change how long messages move, and never their bits."""

import hashlib

import numpy as np
import psutil
import pytest

import shoal
from support.ranks import run_ranks

COUNT = 1_500_007


def digest_of_results(place):
    group, digest = place.communicator(), hashlib.sha256()
    own = np.random.default_rng(place.rank).standard_normal(COUNT * place.size, np.float32)
    for _ in range(2):  # The first long message to a peer opens the sockets for the stripes.
        total, reduced, first, whole, swapped, passed = (own.copy() for _ in range(6))
        part = own[:COUNT].copy()
        group.all_reduce(total)
        group.reduce(reduced, 1)
        group.broadcast(first, 0)
        group.reduce_scatter(part, own)
        group.all_gather(whole, part)
        group.all_to_all(swapped, own)
        sending = group.send(own, (place.rank + 1) % place.size, async_op=True)
        group.recv(passed)
        sending.wait()
        for result in (total, reduced, first, whole, swapped, passed):
            digest.update(result)
    place.meet()
    return digest.hexdigest(), psutil.Process().num_threads(), len(psutil.Process().net_connections("tcp"))


@pytest.mark.parametrize(("layout", "size"), [("shm", 2), ("shm", 3), ("tcp", 3), ("mixed", 4)])
def test_settings_do_not_change_the_bits(layout, size):
    plain, default, threaded = (
        list(zip(*run_ranks(digest_of_results, size, layout, setting), strict=True))
        for setting in ({"SHOAL_SINGLE_COPY": "0"}, {}, {"SHOAL_THREADS": "3"})
    )
    assert plain[0] == default[0] == threaded[0]
    assert threaded[1] == tuple(threads + 2 for threads in default[1])
    assert (sum(threaded[2]) > sum(default[2])) == (layout != "shm")


@pytest.mark.parametrize("layout", ["shm", "tcp"])
def test_an_exit_is_noticed_among_helpers(layout):
    def body(place):
        group, values = place.communicator(), np.zeros(4_000_000, np.float32)
        group.all_reduce(values)
        if place.rank:
            group.all_reduce(values, async_op=True)
            place.die()
        with pytest.raises(shoal.PeerError, match="rank 1"):
            [group.all_reduce(values) for _ in range(2)]
        return place.seconds_since_death()

    assert run_ranks(body, 2, layout, {"SHOAL_THREADS": "2"}, may_die=[1])[0] < 2


@pytest.mark.parametrize(
    ("values", "error"), [(("1", "2"), "set SHOAL_THREADS alike"), (("17", "many"), "from 1 to 16")]
)
def test_the_number_of_threads_is_checked(values, error, monkeypatch):
    def body(place):
        monkeypatch.setenv("SHOAL_THREADS", values[place.rank])
        with pytest.raises(shoal.ShoalError, match=error):
            place.communicator()

    run_ranks(body, 2)
