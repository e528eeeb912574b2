"""Every algorithm that can be chosen gives the right result, and is the one that runs."""

import itertools
import os

import numpy as np
import pytest

from shoal import MismatchError, UsageError
from shoal._algorithms import algorithms_of, parse_choices
from support.ranks import LAYOUTS, run_ranks

TUNABLE = ("all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter")


def check(group, operation, count):
    def of(rank, blocks=1):
        return (np.arange(count * blocks, dtype=np.float32) % 1009 + 1) * (rank + 1) * group.size

    mean, root = np.float32((group.size + 1) / 2), group.size - 2
    if operation == "all_gather":
        group.all_gather(output := np.empty(count * group.size, np.float32), of(group.rank))
        expected = np.concatenate([of(rank) for rank in range(group.size)])
    elif operation == "reduce_scatter":
        group.reduce_scatter(output := np.empty(count, np.float32), of(group.rank, group.size), "avg")
        expected = np.split(of(0, group.size) * mean, group.size)[group.rank]
    elif operation == "broadcast":
        group.broadcast(output := of(group.rank), root)
        expected = of(root)
    else:
        output = of(group.rank)
        group.all_reduce(output, "avg") if operation == "all_reduce" else group.reduce(output, root, "avg")
        expected = of(0) * mean if operation == "all_reduce" or group.rank == root else of(group.rank)
    assert np.array_equal(output, expected), (operation, count, group._taken(operation))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("ranks", [2, 5])
def test_every_choice_is_right_and_taken(ranks, layout):
    def body(place):
        for operation in TUNABLE:
            ups, outs = (list(algorithms_of(operation, level)) for level in ("up", "out"))
            several = layout != "shm"
            shared = layout == "shm" or (layout == "mixed" and ranks > 2)
            for up, out in itertools.product(ups if shared else ups[:1], outs if several else outs[:1]):
                os.environ.update(SHOAL_SCALE_UP=f"{operation}={up}", SHOAL_SCALE_OUT=f"{operation}={out}")
                with place.communicator(name=f"{operation}-{up}-{out}") as group:
                    for count in (0, 1, 5003, 300_001):
                        check(group, operation, count)
                    taken_up, taken_out = group._taken(operation)
                assert (taken_up != "default", taken_out != "default") == (shared, several)
                assert out in ("default", taken_out)
                # Across hosts these two have one algorithm for both levels.
                assert up in ("default", taken_up) or (
                    several and operation in ("all_gather", "reduce_scatter")
                )

    run_ranks(body, ranks, layout)


def test_the_choice_changes_what_is_sent():
    def body(place, algorithm):
        os.environ["SHOAL_SCALE_OUT"] = f"all_reduce={algorithm}"
        group = place.communicator()
        group.all_reduce(np.zeros(1 << 16, np.uint8))
        return group._counters()[1] / (1 << 16)

    for algorithm, buffers in {"ring": 1.5, "scatter": 1.5, "recursive_doubling": 2, "direct": 3}.items():
        assert run_ranks(lambda place, algorithm=algorithm: body(place, algorithm), 4, "tcp") == [buffers] * 4


def test_ranks_must_choose_alike():
    def body(place):
        os.environ["SHOAL_SCALE_UP"] = ["all_reduce=ring", ""][place.rank]
        with pytest.raises(MismatchError, match="set SHOAL_SCALE_UP and SHOAL_SCALE_OUT alike"):
            place.communicator()

    run_ranks(body, 2)


def test_choices_are_read_leniently_and_refused_clearly():
    assert parse_choices("AllReduce:Ring; bcast=flat,gather=default", "out") == {
        "all_reduce": "ring",
        "broadcast": "direct",
    }
    for text, words in {
        "ring": "name the operation too",
        "all_reduce=tree": "choose from default, direct",
        "x=ring": "SHOAL_SCALE_UP",
    }.items():
        with pytest.raises(UsageError, match=words):
            parse_choices(text, "up")
