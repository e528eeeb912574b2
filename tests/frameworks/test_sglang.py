"""SGLang's own NIXL transport, on Shoal. `make test-engines` installs SGLang."""

import importlib.util
import json
import time

import numpy as np
import pytest

from shoal import _replace
from support.ranks import DIED, run_ranks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="needs SGLang")
PAGES = [5, 0, 3], [1, 2, 6]  # of one request, in prefill and in decode


@pytest.fixture(scope="module")
def client():
    """The ranks inherit this slow import."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHOAL_REPLACE", "nixl")
        _replace.install()
    return importlib.import_module("kv_cache_rank")


def start(client, place, tp_size, tp_rank):
    rank = client.Rank(8, tp_size, tp_rank, buffers=4, pages=7)
    assert type(rank.transport._agent).__module__.startswith("shoal")
    place.post(f"rank{place.rank}", json.dumps(rank.describe()))
    return rank


@pytest.mark.parametrize("layout", ["shm", "tcp"])
@pytest.mark.parametrize(("prefill", "decode"), [(4, 2), (1, 2), (2, 2)])
def test_a_cache_moves_between_tensor_parallel_layouts(client, layout, prefill, decode):
    whole = np.random.default_rng(0).integers(
        0, 256, (4, 7, client.PAGE, client.HEADS, client.HEAD_BYTES), np.uint8
    )

    def body(place):
        is_prefill = place.rank < prefill
        tp_size, tp_rank = (prefill, place.rank) if is_prefill else (decode, place.rank - prefill)
        rank, own = start(client, place, tp_size, tp_rank), np.split(whole, tp_size, 3)[tp_rank]
        if is_prefill:
            rank.cache[:] = own
            first = tp_rank * decode // prefill
            for peer in range(first, first + max(decode // prefill, 1)):
                rank.connect(*json.loads(place.read(f"rank{prefill + peer}")))
                assert rank.send(peer, *PAGES).status is client.Status.DONE
        place.meet()
        if not is_prefill:
            expected = np.zeros_like(own)
            expected[:, PAGES[1]] = own[:, PAGES[0]]
            assert np.array_equal(rank.cache, expected)
        rank.transport.close()

    run_ranks(body, prefill + decode, layout)


def test_a_dead_decode_rank_fails_the_write_and_is_dropped(client):
    def body(place):
        rank = start(client, place, 1 + place.rank, 0)
        if place.rank == 1:
            place.read("has sent")
            place.die()
        rank.connect(*json.loads(place.read("rank1")))
        assert rank.send(0, *PAGES).status is client.Status.DONE
        place.post("has sent")
        place.read("death")
        time.sleep(0.5)
        result = rank.send(0, *PAGES)
        return result.status.name, "has exited" in result.reason, rank.transport.is_loaded(rank.peers[0][0])

    assert run_ranks(body, 2, may_die=[1]) == [
        ("FAILED", True, False),
        DIED,
    ]
