"""Reads, writes and notifications between real processes, on every link."""

import asyncio
import ctypes
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from network import routed

import shoal
from shoal.p2p import Agent, Blocks
from shoal.units import KIB, MIB
from support.agents import add, collect, eventually, every_link, noise, publish, serving, stopped
from support.commands import need_namespaces
from support.ranks import run_ranks

SIZE = 24 * MIB


def scattered(random, size):
    """Offsets on both sides and lengths, of blocks that do not overlap."""
    count = int(random.choice([1, 2, 30, 300, 3000]))
    cell = min(int(random.choice([7, 4 * KIB, 20 * KIB, 300 * KIB, 5 * MIB])), size // count)
    here, there = (cell * random.permutation(min(size // cell, 3 * count))[:count] for _ in range(2))
    return here, there, random.integers(0, cell + 1, count) if random.random() < 0.5 else np.full(count, cell)


@every_link
def test_random_lists_move_their_bytes_and_no_others(link):
    def body(place):
        memories = [noise(SIZE, rank) for rank in range(2)]
        agent, region = serving(place, own := memories[place.rank].copy(), threads=3 - place.rank)
        random, peer = np.random.default_rng(5), add(place, agent, 1 - place.rank)
        assert peer.link == {"two copies": "shm"}.get(link, link.split()[0])
        for step in range(40):
            here, there, lengths = scattered(random, SIZE)
            initiator, writes = step % 2, step % 4 < 2
            for mine, theirs, length in zip(here, there, lengths, strict=True):
                sides = (
                    memories[initiator][mine : mine + length],
                    memories[1 - initiator][theirs : theirs + length],
                )
                np.copyto(*(sides[::-1] if writes else sides))
            if place.rank == initiator:
                start = agent.write if writes else agent.read
                start(
                    region.blocks(here, lengths), peer["memory"].blocks(there, lengths), notify=str(step)
                ).wait()
            else:
                assert collect(agent, 1) == [(peer.name, str(step).encode())]
            assert np.array_equal(own, memories[place.rank]), step
            place.meet()

    run_ranks(body, 2, link)


@every_link
def test_100000_blocks_and_thousands_of_transfers_at_once(link):
    def body(place):
        agent, region = serving(place, own := noise(200_000 * 64, place.rank))
        order, source = (
            np.random.default_rng(1).permutation(200_000)[:100_000],
            noise(len(own), 0).reshape(-1, 64),
        )
        if place.rank == 0:
            local, remote = region.split(64), add(place, agent, 1)["memory"].split(64)
            agent.write(local[order], remote[:100_000], notify="all").wait()
            for transfer in [agent.write(local[n], remote[100_000 + n], notify=str(n)) for n in range(3000)]:
                transfer.wait()
        else:
            assert {message for _, message in collect(agent, 3001)} == {
                b"all",
                *(b"%d" % n for n in range(3000)),
            }
            assert np.array_equal(
                own.reshape(-1, 64)[:103_000], np.concatenate([source[order], source[:3000]])
            )

    run_ranks(body, 2, link)


@pytest.mark.parametrize("link", ["shm", "tcp", "fabric tcp"])
def test_threads_share_an_agent_while_all_write_to_all(link):
    def body(place):
        agent, region = serving(place, own := np.zeros((4, 4, MIB), np.uint8))
        peers = [add(place, agent, rank) for rank in range(3)]  # itself too

        def work(thread):
            local = region.blocks((12 + thread) * MIB, MIB)
            for step in range(15):
                own[3, thread] = value = step + 20 * thread + 80 * place.rank
                remote = peers[step % 3]["memory"].blocks((4 * place.rank + thread) * MIB, MIB)
                agent.write(local, remote).wait()
                own[3, thread] = 255
                agent.read(local, remote).wait()
                assert (own[3, thread] == value).all()

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
        place.meet()

    run_ranks(body, 3, link)


@pytest.mark.parametrize("link", ["shm", "tcp", "spray", "fabric tcp"])
def test_notifications_keep_their_order_at_any_length_and_outlive_their_sender(link):
    messages = [b"", b"\0", noise(3 * MIB, 0).tobytes(), *(b"%d" % number for number in range(500))]

    def body(place):
        agent, _ = serving(place, bytearray(1))
        if place.rank == 1:
            return collect(agent, len(messages))
        peer = add(place, agent, 1)
        for message in messages:
            agent.notify(peer, message)
        agent.remove_peer(peer)
        return agent.close()

    assert run_ranks(body, 2, link)[1] == [("agent0", message) for message in messages]


@pytest.mark.parametrize("link", ["shm", "tcp"])
def test_a_handle_can_be_polled_awaited_given_up_on_and_cancelled(link):
    def body(place):
        agent, region = serving(place, own := noise(SIZE, place.rank))
        # What a cancelled write has sent may still land, so it must not aim at what is being read.
        agent.register(np.zeros(SIZE, np.uint8), "spare", writable=True)
        publish(place, agent, f"spare{place.rank}")
        if place.rank == 0:
            peer = add(place, agent, "spare1")
            remote, spare = peer["memory"], peer["spare"]

            async def main():
                with stopped(place, 1):
                    slow, cancelled = agent.read(region, remote), agent.write(region, spare, notify="never")
                    with pytest.raises(shoal.WaitTimeoutError, match=r'agent "agent1" .* after 0.05 s'):
                        slow.wait(0.05)
                    with pytest.raises(asyncio.TimeoutError):
                        await asyncio.wait_for(slow, 0.05)
                    assert not slow.done()
                    cancelled.cancel()
                    with pytest.raises(shoal.AbortedError, match="cancelled"):
                        await cancelled
                await asyncio.gather(
                    slow, *(agent.read(region.blocks(n, 9), remote.blocks(n, 9)) for n in range(200))
                )
                assert slow.done()

            asyncio.run(main())
            assert np.array_equal(own, noise(SIZE, 1))
            polled = agent.write(region, remote, notify="last")
            while not polled.done():
                pass
        else:
            assert collect(agent, 1)[0].message == b"last"

    run_ranks(body, 2, link)


@every_link
def test_peers_come_and_go_while_the_other_side_goes_on(link):
    def body(place):
        agent, region = serving(place, own := noise(2 * MIB, 0))
        metadata = bytes.fromhex(place.read(f"agent{1 - place.rank}"))
        place.meet()
        descriptors, random = psutil.Process().num_fds(), np.random.default_rng(place.rank)
        for _ in range(6 if "fabric" in link else 60):
            peer, own[:MIB] = agent.add_peer(metadata), 0
            agent.read(region.blocks(0, MIB), peer["memory"].blocks(MIB, MIB)).wait()
            assert np.array_equal(own[:MIB], own[MIB:])
            agent.remove_peer(peer.name)
            time.sleep(random.choice([0, 0, 0.0002, 0.003]))
        with pytest.raises(shoal.UsageError, match="was removed"):
            agent.read(region, peer["memory"])
        place.meet()
        eventually(lambda: psutil.Process().num_fds() <= descriptors)

    run_ranks(body, 2, link)


@pytest.mark.parametrize("link", ["shm", "spray", "fabric shm"])
def test_an_idle_agent_does_not_wake(link):
    def body(place):
        agent, region = serving(place, noise(4 * MIB, 0))
        agent.write(region, add(place, agent, 1 - place.rank)["memory"], notify="done").wait()
        collect(agent, 1)
        threads = [psutil.Process(thread.id) for thread in psutil.Process().threads()]
        workers = [thread for thread in threads if thread.name() == "shoal-transfer"]
        assert workers

        def sleeps_on():
            before = [(worker.num_ctx_switches(), worker.status()) for worker in workers]
            time.sleep(0.3)
            return [(worker.num_ctx_switches(), "sleeping") for worker in workers] == before

        eventually(sleeps_on)
        place.meet()

    run_ranks(body, 2, link)


def test_many_regions_are_updated_by_new_metadata():
    def body(place):
        agent = Agent(f"agent{place.rank}")
        arrays = [noise(100, 2000 * place.rank + number) for number in range(2000)]
        if place.rank == 1:
            regions = [agent.register(array, writable=True) for array in arrays[:1000]]
            publish(place, agent, "first")
            more = [agent.register(array, writable=True) for array in arrays[1000:]]
            place.post("more", agent.metadata(more).hex())
            collect(agent, 1)
            agent.deregister(*regions)
            publish(place, agent, "fewer")
            return np.concatenate(arrays).tobytes()
        local, peer = Blocks.join(map(agent.register, arrays)), add(place, agent, "first")
        assert add(place, agent, "more") is peer
        agent.write(local, Blocks.join(peer.regions.values()), notify="").wait()
        assert len(add(place, agent, "fewer").regions) == 1000
        return np.concatenate(arrays).tobytes()

    sent, got = run_ranks(body, 2)
    assert sent == got


def test_shared_memory_serves_where_the_kernel_refuses_the_single_copy():
    if os.geteuid() != 0:
        pytest.skip("becoming two users takes root")

    def body(place):
        os.chmod(place.folder, 0o777)
        os.umask(0)
        Agent().close()  # Loads all modules while they can be read.
        expected, own = noise(SIZE, 1), noise(SIZE, place.rank)
        place.meet()
        place.post("store", "exists")
        place.meet()
        os.chmod(f"{place.folder}/store", 0o666)
        os.setuid(60_000 + place.rank)
        agent, region = serving(place, own)
        peer = add(place, agent, 1 - place.rank)
        if place.rank == 0:
            agent.read(region, peer["memory"]).wait()
        place.meet()
        assert np.array_equal(own, expected)
        return peer.link, peer.why

    link, why = run_ranks(body, 2)[0]
    assert link == "shm"
    assert "the kernel refuses process_vm_readv" in why


def test_hosts_beyond_a_router_spray_and_outlast_loss():
    need_namespaces("nft")

    def body(place):
        network.enter(f"host{place.rank}")
        del os.environ["GLOO_SOCKET_IFNAME"]
        agent, region = serving(place, own := noise(8 * MIB, place.rank))
        peer = add(place, agent, 1 - place.rank)
        half = place.rank * 4 * MIB, 4 * MIB
        agent.write(region.blocks(*half), peer["memory"].blocks(*half), notify="").wait()
        collect(agent, 1)
        place.meet()
        return peer.link, own.tobytes()

    with routed(megabits=None) as network:
        network.drop('oifname "path*" meta l4proto udp numgen random mod 100 == 0')
        expected = noise(8 * MIB, 0)[: 4 * MIB].tobytes() + noise(8 * MIB, 1)[4 * MIB :].tobytes()
        assert run_ranks(body, 2) == [("spray", expected)] * 2


def test_the_target_needs_no_gil():
    def body(place):
        agent, region = serving(place, own := noise(MIB, place.rank))
        if place.rank == 1:
            place.meet()
            ctypes.PyDLL(None).sleep(1)
            return own.tobytes()  # before any other thread could get the GIL
        remote = add(place, agent, 1)["memory"]
        place.meet()
        time.sleep(0.1)
        agent.write(region, remote).wait()
        return own.tobytes()

    sent, got = run_ranks(body, 2, "tcp")
    assert sent == got
