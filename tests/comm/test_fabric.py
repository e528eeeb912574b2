"""Collectives on the fabric link, with libfabric's software providers."""

import signal
import time

import numpy as np
import pytest

import shoal
from support.commands import python, run
from support.ranks import DIED, FABRICS, run_ranks


@pytest.mark.parametrize("layout", FABRICS)
def test_collectives_are_right_and_an_exit_is_named(layout):
    def body(place):
        group = place.communicator()
        assert {link for link, _ in group._paths.links} == {"fabric"}
        for count in (0, 1, 1000, 700_001):
            pattern = np.arange(3 * count, dtype=np.int64)
            group.all_reduce(values := pattern + place.rank)
            assert np.array_equal(values, 3 * pattern + 3)
            group.all_to_all(values, pattern + place.rank)
            block = pattern[place.rank * count :][:count]
            assert np.array_equal(values, np.concatenate([block + rank for rank in range(3)]))
        place.meet()
        if place.rank == 2:
            time.sleep(
                0.3
            )  # In libfabric 1.17, a process that is killed at work leaves a lock of shm's taken.
            place.die()
        time.sleep(0.4)
        with pytest.raises(shoal.PeerError, match=r"rank 2 .* exited"):
            group.all_reduce(values)
        return place.seconds_since_death() < 2

    assert run_ranks(body, 3, layout, may_die=[2]) == [True, True, DIED]


def test_loading_libfabric_leaves_ctrl_c_to_python():
    def body(place):
        place.communicator().barrier()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)

    run_ranks(body, 2, "fabric tcp")


def test_a_missing_provider_is_named():
    def body(place):
        with pytest.raises(shoal.UsageError, match=r"no provider .* under FI_PROVIDER=absent"):
            place.communicator()

    run_ranks(body, 2, "fabric tcp", {"FI_PROVIDER": "absent"}, timeout=30)


def test_all_else_works_where_libfabric_cannot_be_loaded(tmp_path):
    (tmp_path / "libfabric.so.1").write_text("no library")
    code = """
        import os, shoal
        from shoal.p2p import Agent
        agent = Agent()
        agent.notify(agent.add_peer(agent.metadata()), "").wait()
        os.environ["SHOAL_TRANSPORT"] = "fabric"
        try:
            Agent()
        except shoal.UsageError as error:
            print(error)
    """
    result = run(python(code), LD_LIBRARY_PATH=str(tmp_path))
    assert result.returncode == 0, result.stderr
    assert "libfabric" in result.stdout
