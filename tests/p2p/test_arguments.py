"""What can be registered and named, and the errors for the rest. Two agents of one process suffice."""

import array
import ctypes
import mmap
import pickle
import zlib

import numpy as np
import pytest
import torch

import shoal
from shoal.p2p import Agent, Blocks
from support.agents import noise


@pytest.fixture
def agent():
    with Agent("here", timeout=30) as agent:
        yield agent


@pytest.fixture
def other():
    with Agent("there") as other:
        other.register(noise(4096, 1), "memory", writable=True)
        other.register(bytes(4096), "constant")
        yield other


@pytest.fixture
def peer(agent, other):
    return agent.add_peer(other.metadata())


class OnlyDlpack:
    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


@pytest.mark.parametrize(
    "wrap",
    [
        lambda memory: memory,
        memoryview,
        lambda memory: np.frombuffer(memory, np.float16).reshape(4, -1),
        lambda memory: np.frombuffer(memory, "datetime64[s]"),
        lambda memory: torch.frombuffer(memory, dtype=torch.bfloat16).view(2, -1),
        lambda memory: torch.frombuffer(memory, dtype=torch.float8_e4m3fn),
        lambda memory: torch.nn.Parameter(torch.frombuffer(memory, dtype=torch.float32)),
        lambda memory: (ctypes.c_int * 1024).from_buffer(memory),
    ],
)
def test_any_contiguous_memory_can_be_registered(agent, peer, wrap):
    agent.read(agent.register(wrap(memory := bytearray(4096))), peer["memory"]).wait()
    assert memory == noise(4096, 1).tobytes()


def test_raw_ranges_views_and_other_buffers(agent, peer):
    memory, expected = mmap.mmap(-1, 8192), noise(4096, 1).tobytes()
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    agent.register_range(whole.data_ptr(), 8192)
    agent.read(whole[100:110], peer.locate(peer["memory"].address + 7, 10)).wait()
    assert memory[99:111] == b"\0" + expected[7:17] + b"\0"
    for source in (array.array("B", b"abc"), OnlyDlpack(np.frombuffer(bytearray(b"def"), np.uint8)), b"ghi"):
        agent.write(agent.register(source), peer["memory"].blocks(0, 3)).wait()
    agent.read(whole[:4], peer["memory"].blocks(0, 4)).wait()
    assert memory[:4] == b"ghi" + expected[3:4]
    agent.write(agent.register(torch.empty(0)), peer["memory"].blocks(4096, 0), notify="empty").wait()


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_a_read_only_mapping_is_not_offered_for_writing(agent):
    tensor = torch.frombuffer(mmap.mmap(-1, 8192, prot=mmap.PROT_READ), dtype=torch.uint8)
    with pytest.raises(shoal.UsageError, match="read-only"):
        agent.register(tensor, writable=True)
    with pytest.raises(shoal.UsageError, match="read-only"):
        agent.register_range(tensor.data_ptr() + 5, 10, writable=True)
    agent.register(tensor)


def test_lists_are_indexed_and_blocks_that_touch_are_merged(agent, peer):
    region, remote = agent.register(own := np.zeros(4096, np.uint8)), peer["memory"]
    pages, expected = remote.split(64), noise(4096, 1).reshape(64, 64)
    for indices, merged in [
        ([3, 4, 5, 9], 2),
        (torch.tensor([[7], [6]]), 2),
        (slice(10, 40), 1),
        (np.int32(5), 1),
        ([], 0),
    ]:
        transfer = agent.read(region.split(64)[: len(pages[indices])], pages[indices])
        transfer.wait()
        assert transfer.merged_blocks == merged
        assert own[: transfer.nbytes].tobytes() == expected[indices].tobytes()
    agent.read(region.split(2)[:64], remote.strided(5, 2, 64, 64)).wait()
    assert own[:128].tobytes() == expected[:, 5:7].tobytes()


def test_a_peer_says_which_regions_it_has(peer):
    assert list(peer) == ["memory", "constant"]
    assert "memory" in peer
    assert "other" not in peer


def test_nested_regions_are_found_by_address(agent, other):
    memory = noise(1000, 0)
    other.register(memory, "all")
    other.register(memory[100:200], "part", writable=True)
    peer, local = agent.add_peer(other.metadata()), agent.register(np.zeros(50, np.uint8))
    agent.write(local, peer.locate(memory.ctypes.data + 120, 50)).wait()
    assert not memory[120:170].any()
    with pytest.raises(shoal.UsageError, match=r'"all" .* read-only'):
        agent.write(local, peer.locate(memory.ctypes.data + 180, 50))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("agent.register(torch.ones(4, 4).T)", "must be contiguous"),
        ("agent.register(np.ones(8)[::2])", "must be C-contiguous"),
        ("agent.register(np.array([None]))", "Python objects"),
        ("agent.register(torch.ones(4, device='meta'))", "no memory of its own"),
        ("agent.register(torch.ones(4).to_sparse())", "plain, dense"),
        ("agent.register([1, 2])", "a list cannot be registered"),
        ("agent.register(b'abc', writable=True)", "read-only"),
        ("agent.register(b'abc', 'own')", "registered already"),
        ("agent.register(b'abc', 5)", "printable text"),
        ("agent.register_range(4096, 100)", "not host memory"),
        ("agent.register_range(own.address, -1)", "0 or more"),
        ("agent.deregister(far)", "not registered with this agent"),
        ("agent.deregister(b'abc')", "not a bytes"),
        ("agent.metadata([far])", "not registered with this agent"),
        ("own.blocks(4090, 7)", r"7 bytes at offset 4090\) is out of bounds"),
        ("own.blocks([0, -1], 1)", "block 1 .* out of bounds"),
        ("own.blocks(1, -1)", "out of bounds"),
        ("own.blocks(np.uint64(2**64 - 1), 2)", "out of bounds"),
        ("own.blocks(2**70, 2)", "whole numbers"),
        ("own.blocks([0.5], 2)", "whole numbers"),
        ("own.blocks([1, 2, 3], [1, 2])", "3 blocks but 2 lengths"),
        ("own.strided(0, 1, 2**62, 5)", "out of bounds"),
        ("own.strided(0, 0, 0, 2**40)", "limited to"),
        ("own.split(1000)", "no multiple"),
        ("own.split(64)[-1]", "index -1 is out of bounds"),
        ("own.split(64)[[True, False]]", "whole numbers"),
        ("Blocks.join([own, 5])", "not a int"),
        ("peer['memroy']", 'did you mean "memory"'),
        ("peer.locate(far.address + 1, 4096)", "lies in no single region"),
        ("peer.locate(far.address, 1, on_device=True)", "on a device"),
        ("agent.read(np.ones(4096, np.uint8), far)", "no single region of this agent"),
        ("agent.read(own, far.blocks(0, 5))", "unequal lengths: 4096 local bytes and 5"),
        ("agent.read(own.split(2048), far)", "unequal lengths: 2 local blocks and 1"),
        ("agent.read(far, own)", "own blocks come first"),
        ("agent.read(own, own)", "on the remote side"),
        ("agent.read(own, np.ones(3))", "remote side must be"),
        ("agent.read(other.regions['memory'], far)", "another agent"),
        ("agent.read(agent.register(bytes(4096)), far)", "read-only"),
        ("agent.write(own, peer['constant'])", "writable=True"),
        ("agent.write(own, far, notify=5)", "bytes or text"),
        ("agent.write(own[[]], far[[]], notify='')", "no peer to notify"),
        ("agent.write(own[[0, 0]], Blocks.join([far, agent.add_peer(agent.metadata())['own']]))", "one peer"),
        ("agent.notify('nobody', '')", "not a peer"),
        ("agent.notify(peer, bytes(65 << 20))", "limited to 64 MiB"),
        ("agent.notifications(float('nan'))", "number of seconds"),
        ("agent.write(own, far).wait(-1)", "number of seconds"),
        ("agent.add_peer('text')", "must be the bytes"),
        ("agent.add_peer(pickle.dumps({}))", "not the metadata"),
        ("Agent('')", "printable text"),
        ("Agent(threads=0)", "1 or more"),
        ("Agent(threads=1000)", "limited to"),
    ],
)
def test_bad_arguments_are_named_and_the_agent_goes_on(agent, other, peer, call, cause):
    own, far = agent.register(np.zeros(4096, np.uint8), "own"), peer["memory"]
    names = {"torch": torch, "np": np, "pickle": pickle, "Agent": Agent, "Blocks": Blocks}
    with pytest.raises(shoal.UsageError, match=cause):
        eval(call, names | locals())
    agent.read(own, far).wait()
    agent.deregister(own, timeout=5)


def test_damaged_metadata_is_refused(agent, other):
    metadata = other.metadata()
    damaged = [metadata[:end] for end in range(len(metadata))]
    damaged += [metadata[:at] + bytes([metadata[at] ^ 4]) + metadata[at + 1 :] for at in range(len(metadata))]
    body = metadata[16:]
    for forged in (
        b"[" * 100_000,
        b"{}",
        body.replace(b'"shm":["', b'"shm":["00'),
        body.replace(b'"shm"', b'"x"'),
        body.replace(b",4096,", b",-1,"),
    ):
        damaged.append(metadata[:12] + zlib.crc32(forged).to_bytes(4, "little") + forged)
    for data in damaged:
        with pytest.raises(shoal.UsageError):
            agent.add_peer(data)
    assert not agent.peers


def test_agents_with_other_transports_agree_or_say_so(agent, monkeypatch, capfd):
    monkeypatch.setenv("SHOAL_TRANSPORT", "tcp")
    monkeypatch.setenv("SHOAL_DEBUG", "1")
    with Agent("by tcp") as by_tcp:
        by_tcp.notify(by_tcp.add_peer(agent.metadata()), "hello").wait()
        assert agent.add_peer(by_tcp.metadata()).link == "tcp"
        assert "tcp (SHOAL_TRANSPORT=tcp)" in capfd.readouterr().err
        monkeypatch.setenv("SHOAL_TRANSPORT", "spray")
        with Agent() as by_spray, pytest.raises(shoal.UsageError, match="set it alike"):
            by_tcp.add_peer(by_spray.metadata())
