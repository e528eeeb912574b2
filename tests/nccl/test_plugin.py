"""The NCCL plugin, called as NCCL's proxy thread calls it. The offsets are those of ncclNet_v10_t."""

import ctypes
import os
import struct
import time
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p

import numpy as np
import pytest
import torch
import torch.distributed as dist

import shoal
from support.commands import need_namespaces, run
from support.ranks import run_ranks

OFFSETS = {
    "init": 8,
    "devices": 16,
    "getProperties": 24,
    "listen": 32,
    "connect": 40,
    "accept": 48,
    "regMr": 56,
}
OFFSETS |= {
    "deregMr": 72,
    "isend": 80,
    "irecv": 88,
    "test": 104,
    "closeSend": 112,
    "closeRecv": 120,
    "closeListen": 128,
}
INVALID_USAGE, REMOTE_ERROR = 5, 6
LOOPBACK = {"NCCL_SOCKET_IFNAME": "=lo"}
SIZES = [0, 1, 8, 1424, 70_000, 1_000_001, 3, 300_000] * 4


class Proxy:
    def __init__(self, expected=0):
        self.library, self.log = ctypes.CDLL(shoal.nccl_plugin_path()), []
        self.table = ctypes.addressof(c_void_p.in_dll(self.library, "ncclNetPlugin_v10"))
        kind = ctypes.CFUNCTYPE(None, c_int, c_size_t, c_char_p, c_int, c_char_p, c_char_p)
        self.logger = kind(lambda *arguments: self.log.append(arguments[-1].decode()))
        assert self.call("init", self.logger, None) == expected

    def call(self, name, *arguments):
        return ctypes.CFUNCTYPE(c_int)(c_void_p.from_address(self.table + OFFSETS[name]).value)(*arguments)

    def ring(self, place):
        """A connection to the next rank and one from the previous, made side by side by one thread."""
        handle, listener, out, into = ctypes.create_string_buffer(128), c_void_p(), c_void_p(), c_void_p()
        assert self.call("listen", 0, handle, byref(listener)) == 0
        place.post(f"handle{place.rank}", handle.raw.hex())
        theirs = ctypes.create_string_buffer(
            bytes.fromhex(place.read(f"handle{(place.rank + 1) % place.size}")), 128
        )
        while not (out and into):
            assert out or self.call("connect", 0, None, theirs, byref(out), byref(c_void_p())) == 0
            assert into or self.call("accept", listener, byref(into), byref(c_void_p())) == 0
        assert self.call("closeListen", listener) == 0
        place.meet()
        return out, into

    def post(self, name, comm, array):
        data, size, registration = c_void_p(array.ctypes.data), c_size_t(array.nbytes), c_void_p()
        assert self.call("regMr", comm, data, size, 1, byref(registration)) == 0
        request = c_void_p(1)  # as for NCCL's LL protocols
        if name == "isend":
            assert self.call(name, comm, data, size, 0, registration, None, byref(request)) == 0
        else:
            assert (
                self.call(
                    name,
                    comm,
                    1,
                    byref(data),
                    byref(size),
                    byref(c_int()),
                    byref(registration),
                    None,
                    byref(request),
                )
                == 0
            )
        assert request.value != 1
        return request

    def finish(self, request):
        """The result, and the size."""
        done, size = c_int(), c_int()
        while not (result := self.call("test", request, byref(done), byref(size))) and not done:
            pass
        return result, size.value


def message(rank, index):
    return np.random.default_rng([rank, index]).integers(0, 256, SIZES[index], np.uint8)


def test_it_needs_no_python_and_describes_one_device_for_host_memory():
    def body(place):
        proxy, count, properties = Proxy(), c_int(), ctypes.create_string_buffer(b"\xff" * 112, 112)
        assert proxy.call("devices", byref(count)) == proxy.call("getProperties", 0, properties) == 0
        names = [
            c_char_p.from_address(address).value for address in (proxy.table, ctypes.addressof(properties))
        ]
        return (
            count.value,
            names,
            struct.unpack_from("i", properties, 24),
            struct.unpack_from("i", properties, 52),
            struct.unpack_from("qqq", properties, 88),
        )

    assert run_ranks(body, 1, environment=LOOPBACK) == [
        (1, [b"Shoal", b"lo"], (1,), (1,), (2**31 - 1, 2**31 - 1, -1))
    ]
    assert "python" not in run(["ldd", shoal.rccl_plugin_path()]).stdout
    assert " Py" not in run(["nm", "-D", shoal.nccl_plugin_path()]).stdout


@pytest.mark.parametrize(
    ("ranks", "link"),
    [(1, "spray"), (2, "spray"), (3, "spray"), (1, "fabric tcp"), (3, "fabric tcp"), (2, "fabric shm")],
)
def test_32_requests_at_once_arrive_in_order_with_their_true_sizes(ranks, link):
    def body(place):
        out, into = (proxy := Proxy()).ring(place)
        assert ("spraying" if link == "spray" else f"libfabric's {link.split()[1]}") in proxy.log[0]
        for _ in range(3):
            sent, got = (
                [message(place.rank, index) for index in range(32)],
                [np.zeros(size + 100, np.uint8) for size in SIZES],
            )
            sends = [proxy.post("isend", out, array) for array in sent]
            receives = [proxy.post("irecv", into, array) for array in got]
            assert not proxy.post("isend", out, sent[0])
            assert list(map(proxy.finish, receives + sends)) == [(0, size) for size in SIZES * 2]
            assert all(
                np.array_equal(array[:-100], message((place.rank - 1) % ranks, index))
                for index, array in enumerate(got)
            )
        assert proxy.call("closeSend", out) == proxy.call("closeRecv", into) == 0
        return proxy.library.shoal_nccl_bytes_sent()

    assert run_ranks(body, ranks, link, LOOPBACK) == [3 * sum(SIZES)] * ranks


def test_a_send_ends_though_the_receiver_makes_no_call():
    def body(place):
        out, into = (proxy := Proxy()).ring(place)
        array = np.full(3_000_000, place.rank, np.uint8)
        request = proxy.post("isend", out, array) if place.rank else proxy.post("irecv", into, array)
        place.meet() if place.rank == 0 else None
        assert (proxy.finish(request), array.all()) == ((0, 3_000_000), True)
        place.meet() if place.rank else None

    run_ranks(body, 2, environment=LOOPBACK)


def test_a_short_receive_and_an_exit_are_errors_and_closing_frees_the_buffers():
    def body(place):
        out, into = (proxy := Proxy()).ring(place)
        long, short, unsent = np.ones(100, np.uint8), np.zeros(10, np.uint8), np.ones(50_000_000, np.uint8)
        send = proxy.post("isend", out, long)
        assert (proxy.finish(proxy.post("irecv", into, short))[0], proxy.finish(send)[0]) == (
            INVALID_USAGE,
            0,
        )
        proxy.post("isend", out, unsent)
        assert proxy.call("closeSend", out) == 0
        del unsent
        time.sleep(0.1)
        place.meet()
        place.die() if place.rank else None
        while (
            result := proxy.finish(proxy.post("irecv", into, long))[0]
        ) == REMOTE_ERROR and "exited" not in proxy.log[-1]:
            pass
        return result, place.seconds_since_death() < 2

    assert run_ranks(body, 2, environment=LOOPBACK, may_die=[1])[0] == (REMOTE_ERROR, True)


@pytest.mark.parametrize(
    "variable",
    ["NCCL_SOCKET_IFNAME", "SHOAL_SOCKET_IFNAME", "SHOAL_CONGESTION", "SHOAL_PATHS", "SHOAL_PORT_RANGE"],
)
def test_a_bad_setting_is_named(variable):
    (log,) = run_ranks(
        lambda place: Proxy(INVALID_USAGE).log, 1, environment=LOOPBACK | {variable: "nothing"}
    )
    assert f"{variable}=nothing is not valid" in log[0]


def test_it_warns_on_a_host_with_rdma_devices(capfd):
    def body(place):
        library = ctypes.CDLL(None)
        assert library.unshare(0x20000) == 0  # CLONE_NEWNS
        assert run(["sh", "-ec", "mount --make-rprivate /; mount -t tmpfs none /sys/class"]).returncode == 0
        os.makedirs("/sys/class/infiniband/mlx5_0")
        Proxy()

    need_namespaces()
    run_ranks(body, 1, environment=LOOPBACK)
    assert "has RDMA devices" in capfd.readouterr().err


@pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a GPU")
@pytest.mark.parametrize("protocol", ["Simple", "LL"])
def test_two_nccl_ranks_on_one_card(protocol):
    def body(place):
        # Different hosts, to NCCL, which then allows it and sends through the plugin.
        os.environ["NCCL_HOSTID"] = f"host{place.rank}"
        place.init("nccl")
        for count in (1, 3_000_000):
            pattern = torch.arange(count, device="cuda")
            dist.all_reduce(values := pattern * (place.rank + 1))
            assert torch.equal(values, 3 * pattern)
        dist.destroy_process_group()
        return ctypes.CDLL(shoal.nccl_plugin_path()).shoal_nccl_bytes_sent()

    settings = {
        "NET_PLUGIN": shoal.nccl_plugin_path(),
        "NET": "Shoal",
        "PROTO": protocol,
        "P2P_DISABLE": "1",
        "SHM_DISABLE": "1",
        "MAX_CTAS": "2",
    }
    environment = LOOPBACK | {f"NCCL_{name}": value for name, value in settings.items()}
    assert min(run_ranks(body, 2, environment=environment)) > 24_000_000
