"""Programs written for NIXL. Where NIXL is installed some also run on it, which checks the programs."""

import importlib
import importlib.util
import mmap
import os
import pickle
import socket
import struct
import time
from contextlib import suppress

import numpy as np
import pytest
import torch

from shoal.compat import nixl
from shoal.p2p import _memory
from support.agents import eventually, stopped
from support.commands import free_port
from support.devices import Remote, needs_gpu
from support.ranks import DIED, run_ranks

needs_nixl = pytest.mark.skipif(not importlib.util.find_spec("nixl_cu12"), reason="needs NIXL")
on_both = pytest.mark.parametrize(
    "module", ["shoal.compat.nixl", pytest.param("nixl_cu12._api", marks=needs_nixl)]
)


def run_with(module, program):
    environment = {"UCX_NET_DEVICES": "lo", "NIXL_LOG_LEVEL": "ERROR"}
    return run_ranks(
        lambda place: program(importlib.import_module(module), place), 2, environment=environment
    )


def finish(agent, handle, *message):
    state = agent.transfer(handle, *message)
    while state == "PROC":
        state = agent.check_xfer_state(handle)
    return state


def exchange(place, agent, value=0):
    place.post(f"metadata{place.rank}", f"{agent.get_agent_metadata().hex()} {value}")
    metadata, value = place.read(f"metadata{1 - place.rank}").split()
    name = agent.add_remote_agent(bytes.fromhex(metadata))
    place.meet()
    return name, int(value)


@on_both
def test_one_off_transfers_and_notifications(module):
    def program(api, place):
        agent = api.nixl_agent(f"agent{place.rank}", api.nixl_agent_config(capture_telemetry=True))
        tensors = [torch.full((10,), 10.0 * place.rank + index) for index in range(3)]
        registered = agent.register_memory(tensors)
        assert registered.descCount() == 3
        assert registered[1] == (tensors[1].data_ptr(), 40, 0, b"")
        name, _ = exchange(place, agent)
        assert name == b"agent%d" % (1 - place.rank)
        if place.rank == 1:
            agent.send_notif(name, agent.get_serialized_descs(registered.trim()))
            eventually(lambda: agent.check_remote_xfer_done("agent0", b"again"))
            eventually(lambda: agent.check_remote_xfer_done("agent0", b"again"))
            assert agent.check_remote_xfer_done("agent0", b"irst", tag_is_prefix=False)
            assert agent.update_notifs() == {"agent0": []}
        else:
            theirs = agent.deserialize_descs(eventually(agent.get_new_notifs)["agent1"][0])
            handle = agent.initialize_xfer("READ", agent.get_xfer_descs(tensors), theirs, name, b"first")
            assert [finish(agent, handle), finish(agent, handle, "again"), finish(agent, handle)] == [
                "DONE"
            ] * 3
            assert agent.get_xfer_telemetry(handle).totalBytes == 120
            assert agent.query_xfer_backend(handle) == "UCX"
            agent.release_xfer_handle(handle)
            halves = agent.get_xfer_descs(tensors[0][:5]), agent.get_xfer_descs(tensors[2][5:])
            assert finish(agent, agent.initialize_xfer("WRITE", *halves, "agent0")) == "DONE"
            assert tensors[2].tolist() == [12] * 5 + [10] * 5
        place.meet()
        agent.remove_remote_agent(name)
        agent.deregister_memory(registered)
        return tensors[1].tolist()

    assert run_with(module, program) == [[11] * 10] * 2


@on_both
def test_prepared_lists_as_a_kv_connector_uses_them(module):
    def program(api, place):
        agent = api.nixl_agent(f"agent{place.rank}", api.nixl_agent_config(num_threads=2))
        cache = np.arange(2 * 50 * 64).reshape(2, 50, 64) * place.rank
        agent.register_memory(
            agent.get_reg_descs([(layer.ctypes.data, layer.nbytes, 0, "") for layer in cache], "DRAM"),
            backends=["UCX"],
        )
        name, base = exchange(place, agent, cache.ctypes.data)
        if place.rank == 1:
            return eventually(agent.get_new_notifs)
        pages = [(page.ctypes.data, 512, 0) for layer in cache for page in layer]
        local = agent.prep_xfer_dlist("NIXL_INIT_AGENT", agent.get_xfer_descs(pages, "DRAM"))
        strided = np.array([[base + 50 * 512 * layer, 512, 0, 1024, 25] for layer in range(2)], np.uint64)
        remote = agent.prep_xfer_dlist(name, strided, "DRAM")
        handle = agent.make_prepped_xfer(
            "READ", local, [0, 1, 99], remote, np.array([3, 26, 4], np.int32), notif_msg=b"request"
        )
        assert finish(agent, handle) == "DONE"
        handle.release()
        agent.release_dlist_handle(local)
        return {index: int(page[0]) // 64 for index, page in enumerate(cache.reshape(100, 64)) if page.any()}

    assert run_with(module, program) == [{0: 6, 1: 52, 99: 8}, {"agent0": [b"request"]}]


@on_both
def test_errors_have_nixls_names(module):
    def program(api, place):
        agent, tensor = api.nixl_agent(f"agent{place.rank}"), torch.ones(100)
        own = agent.register_memory(tensor).trim()
        name, base = exchange(place, agent, tensor.data_ptr())
        names = []

        def theirs(length):
            return agent.get_xfer_descs(np.array([[base, length, 0]], np.uint64), "DRAM")

        lists = agent.prep_xfer_dlist("", own), agent.prep_xfer_dlist(name, theirs(400))
        handle = agent.initialize_xfer("READ", own, theirs(400), name)
        for call in (
            lambda: agent.check_xfer_state(agent.initialize_xfer("READ", own, theirs(400), name)),
            lambda: agent.initialize_xfer("READ", own, theirs(8), name),
            lambda: agent.prep_xfer_dlist(name, theirs(404)),
            lambda: agent.initialize_xfer("READ", own, theirs(400), "nobody"),
            lambda: agent.send_notif("nobody", b"x"),
            lambda: agent.add_remote_agent(b"junk"),
            lambda: agent.add_remote_agent(agent.get_agent_metadata()),
            lambda: agent.deregister_memory(agent.get_reg_descs(torch.ones(3))),
            lambda: agent.make_prepped_xfer("READ", lists[0], [], lists[1], [], b"nothing"),
            lambda: (agent.remove_remote_agent(name), agent.transfer(handle)),
        ):
            with pytest.raises(Exception) as caught:  # noqa: PT011
                call()
            names.append(caught.typename.removeprefix("nixl").removesuffix("Error"))
        place.meet()
        return " ".join(names)

    assert (
        run_with(module, program)[0]
        == "NotPosted InvalidParam NotFound NotFound NotFound Mismatch InvalidParam NotFound InvalidParam NotFound"
    )


def test_all_that_nixl_exports_can_be_imported():
    errors = "Backend Cancelled NoTelemetry NotAllowed Unknown"
    for name in ("nixl_backend_handle", *(f"nixl{error}Error" for error in errors.split())):
        assert isinstance(getattr(nixl, name), type)


def test_metadata_travels_over_a_listener_that_comes_up_late():
    port = free_port()

    def program(api, place):
        time.sleep(0.2 * place.rank)
        agent = api.nixl_agent(f"agent{place.rank}", api.nixl_agent_config(True, True, port * place.rank))
        first, second = (agent.register_memory(torch.full((4,), place.rank + step)) for step in (0.0, 5.0))
        if place.rank == 1:
            with pytest.raises(RuntimeError, match=f"could not listen on port {port}"):
                api.nixl_agent("twin", api.nixl_agent_config(True, True, port))
            with (
                socket.create_connection(("127.0.0.1", port)),
                socket.create_connection(("127.0.0.1", port)) as stranger,
            ):
                stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
                theirs = [
                    agent.deserialize_descs(data)
                    for data in pickle.loads(eventually(agent.get_new_notifs)["agent0"][0])
                ]
                eventually(lambda: agent.check_remote_metadata("agent0", theirs[0]))
            assert not agent.check_remote_metadata("agent0", theirs[1])
            place.meet()
            eventually(lambda: agent.check_remote_metadata("agent0", theirs[1]))
            assert (
                finish(agent, agent.initialize_xfer("WRITE", first.trim(), theirs[1], "agent0", "done"))
                == "DONE"
            )
            eventually(lambda: not agent.check_remote_metadata("agent0"))
            return
        agent.fetch_remote_metadata("agent1", "127.0.0.1", port)
        agent.send_partial_agent_metadata(first, True, ip_addr="127.0.0.1", port=port)
        eventually(lambda: agent.check_remote_metadata("agent1"))
        agent.send_notif(
            "agent1", pickle.dumps([agent.get_serialized_descs(descs.trim()) for descs in (first, second)])
        )
        place.meet()
        agent.send_local_metadata("127.0.0.1", port)
        eventually(lambda: agent.check_remote_xfer_done("agent1", b"done"))
        agent.invalidate_local_metadata("127.0.0.1", port)

    run_with("shoal.compat.nixl", program)


def test_the_listener_takes_long_messages_only_from_agents():
    port = free_port()
    target = nixl.nixl_agent("target", nixl.nixl_agent_config(True, True, port))
    long_load = struct.pack("<5s4sI", b"shoal", b"LOAD", 256 << 20)
    for start in (long_load + b"shoalp2p", struct.pack("<5s4sI", b"shoal", b"HELO", 4) + b"junk" + long_load):
        with socket.create_connection(("127.0.0.1", port), timeout=5) as stranger, suppress(ConnectionError):
            stranger.sendall(start)
            assert stranger.recv(1) == b""
    caller, memory = nixl.nixl_agent("caller"), torch.ones(2000, 1)
    last = caller.register_memory(list(memory)).trim()
    assert len(caller.get_agent_metadata()) > 100_000
    caller.send_local_metadata("127.0.0.1", port)
    eventually(lambda: target.check_remote_metadata("caller", last))


def test_a_strided_list_stays_compact_and_may_span_regions():
    agent, memory = nixl.nixl_agent("agent"), np.arange(256, dtype=np.uint8).reshape(4, 64)
    agent.register_memory([(row.ctypes.data, 64, 0, "") for row in memory], "DRAM")
    base = memory.ctypes.data
    # Expanded, the first run would take 24 TB.
    runs = np.array([[base + 1, 2, 0, 0, 10**12], [base, 2, 0, 9, 0], [base + 4, 2, 0, 32, 6]], np.uint64)
    theirs = agent.prep_xfer_dlist("agent", runs, "DRAM")
    own = agent.prep_xfer_dlist("", np.array([[base + 200, 2, 0, 2, 4]], np.uint64), "DRAM")
    indices = [10**12 + 5, 7, 10**12, 10**12 + 2]
    assert finish(agent, agent.make_prepped_xfer("READ", own, range(4), theirs, indices)) == "DONE"
    assert memory.ravel()[200:208].tolist() == [164, 165, 1, 2, 4, 5, 68, 69]
    for index in (-1, 10**12 + 6):
        with pytest.raises(nixl.nixlInvalidParamError, match=f"index {index} is out of bounds"):
            agent.make_prepped_xfer("READ", own, [0], theirs, [index])
    for run, words in [([base, 2, 0, 32, 9], "block 8 "), ([base, 2, 0, 63, 2], "block 1 ")]:
        with pytest.raises(nixl.nixlNotFoundError, match=words):
            agent.prep_xfer_dlist("", np.array([run], np.uint64), "DRAM")


def test_the_listener_outlasts_a_default_timeout_and_a_forked_child():
    port = free_port()

    def program(place):
        socket.setdefaulttimeout(0.01)
        agent = nixl.nixl_agent("target", nixl.nixl_agent_config(True, True, port))
        socket.setdefaulttimeout(None)
        if not (child := os.fork()):
            del agent
            os._exit(0)
        os.waitpid(child, 0)
        time.sleep(0.05)
        caller = nixl.nixl_agent("caller")
        caller.fetch_remote_metadata("target", "127.0.0.1", port)
        eventually(lambda: caller.check_remote_metadata("target"))

    run_ranks(program, 1)


def test_a_handle_under_way_cannot_be_posted_but_can_be_released_and_an_exit_is_err():
    def program(api, place):
        agent, tensor = api.nixl_agent(f"agent{place.rank}"), torch.ones(1 << 20)
        own = agent.register_memory(tensor).trim()
        place.post(f"pid{place.rank}", os.getpid())
        name, base = exchange(place, agent, tensor.data_ptr())
        if place.rank == 1:
            time.sleep(60)
        handles = [
            agent.initialize_xfer("WRITE", own, agent.get_xfer_descs([(base, 4 << 20, 0)], "DRAM"), name)
            for _ in range(2)
        ]
        with stopped(place, 1) as process:
            assert [agent.transfer(handle) for handle in handles] == ["PROC", "PROC"]
            with pytest.raises(api.nixlRepostActiveError):
                agent.transfer(handles[0])
            handles[0].release()
            process.kill()
        eventually(lambda: agent.check_xfer_state(handles[1]) == "ERR", 2)
        return "has exited" in str(handles[1].error)

    assert run_ranks(lambda place: program(nixl, place), 2, may_die=[1]) == [True, DIED]


@pytest.mark.parametrize("device", ["made up", pytest.param("cuda", marks=needs_gpu)])
def test_vram_by_address(device):
    def program(api, place):
        tensor = torch.full(
            (1 << 20,), place.rank + 1, dtype=torch.uint8, device="cuda" if device == "cuda" else "cpu"
        )
        if device == "cuda":
            torch.cuda.synchronize()
        else:
            _memory.device_bytes = lambda address, nbytes: Remote(tensor)
        agent = api.nixl_agent(f"agent{place.rank}")
        own = agent.register_memory([(tensor.data_ptr(), 1 << 20, 0, "")], "VRAM").trim()
        name, base = exchange(place, agent, tensor.data_ptr())
        assert not agent.check_remote_metadata(name, agent.get_xfer_descs([(base, 8, 0)], "DRAM"))
        if place.rank == 0:
            assert (
                finish(
                    agent,
                    agent.initialize_xfer(
                        "WRITE", own, agent.get_xfer_descs([(base, 1 << 20, 0)], "VRAM"), name
                    ),
                )
                == "DONE"
            )
        place.meet()
        assert tensor.eq(1).all()

    run_with("shoal.compat.nixl", program)


@pytest.fixture
def pair():
    """Two agents of this process, and 64 registered bytes of the first."""
    here, there, own = nixl.nixl_agent("here"), nixl.nixl_agent("there"), torch.ones(64, dtype=torch.uint8)
    with here.agent, there.agent:
        yield here, there, here.register_memory(own).trim()


def test_a_read_only_mapping_can_be_read_but_not_written(pair):
    here, there, own = pair
    weights = np.frombuffer(mmap.mmap(-1, 64, prot=mmap.PROT_READ), np.uint8)
    theirs = there.register_memory([(weights.ctypes.data, 64, 0, "")], "DRAM").trim()
    here.add_remote_agent(there.get_agent_metadata())
    assert finish(here, here.initialize_xfer("READ", own, theirs, "there")) == "DONE"
    with pytest.raises(nixl.nixlInvalidParamError, match="read-only"):
        here.initialize_xfer("WRITE", own, theirs, "there")


def test_a_range_that_is_registered_twice_lasts_until_it_is_deregistered_twice(pair):
    here, there, own = pair
    tied = torch.zeros(64, dtype=torch.uint8)
    first, second = there.register_memory([tied, tied]), there.register_memory(tied)
    here.add_remote_agent(there.get_agent_metadata())
    handle = here.initialize_xfer("WRITE", own, second.trim(), "there")
    there.deregister_memory(first)
    assert finish(here, handle) == "DONE"
    assert tied.all()
    there.deregister_memory(second)
    assert finish(here, handle) == "ERR"
    with pytest.raises(nixl.nixlNotFoundError):
        there.deregister_memory(second)


def test_descriptor_lists_are_edited_and_serialized_without_pickle():
    agent, descs = nixl.nixl_agent("agent"), nixl.nixlXferDList(nixl.VRAM_SEG)
    for number in range(3):
        descs.addDesc((number, 10, 1))
    descs.remDesc(descs.index((1, 10, 1)))
    descs[0] = (7, 8, 0)
    assert list(descs) == [(7, 8, 0), (2, 10, 1)]
    data = agent.get_serialized_descs(descs)
    assert agent.deserialize_descs(data) == descs == pickle.loads(pickle.dumps(descs))
    for damaged in (pickle.dumps(descs), data[:-1], data[:-1] + b"\1", b""):
        with pytest.raises(nixl.nixlMismatchError):
            agent.deserialize_descs(damaged)
    for call, cause in [
        (lambda: agent.get_xfer_descs([(1, 2, 3)]), "need mem_type"),
        (lambda: agent.get_reg_descs([(1, 2, 3)], "DRAM"), "must have 4 items"),
        (lambda: agent.get_xfer_descs(torch.ones(3, 3).T), "contiguous"),
        (lambda: agent.register_memory([(0, 10, 3, "/file")], "FILE"), "FILE is storage"),
        (lambda: agent.create_backend("GDS"), "no backend"),
        (lambda: agent.send_local_metadata(), "etcd"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
    agent.agent.close()
