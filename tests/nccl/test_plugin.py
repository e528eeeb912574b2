"""The NCCL plugin, called as NCCL's proxy thread calls it. The offsets are those of ncclNet_v10_t."""

import ctypes
import faulthandler
import mmap
import os
import resource
import signal
import struct
import time
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

import shoal
from support.agents import eventually
from support.commands import need_namespaces, run
from support.ranks import DIED, run_ranks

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
OPTIONAL_COMPLETION = 1  # in irecv's request, under the LL and LL128 protocols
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

    def listen(self, place):
        handle, listener = ctypes.create_string_buffer(128), c_void_p()
        assert self.call("listen", 0, handle, byref(listener)) == 0
        place.post(f"handle{place.rank}", handle.raw.hex())
        return listener

    def connect(self, handle):
        """The result, once there is an error or a comm."""
        comm = c_void_p()
        while not (result := self.call("connect", 0, None, handle, byref(comm), None)) and not comm:
            time.sleep(0.001)
        return result

    def ring(self, place):
        """A connection to the next rank and one from the previous, made side by side by one thread."""
        listener, out, into = self.listen(place), c_void_p(), c_void_p()
        theirs = handle_of(place, (place.rank + 1) % place.size)
        while not (out and into):
            assert out or self.call("connect", 0, None, theirs, byref(out), byref(c_void_p())) == 0
            assert into or self.call("accept", listener, byref(into), byref(c_void_p())) == 0
        assert self.call("closeListen", listener) == 0
        place.meet()
        return out, into

    def post(self, name, comm, array, hint=None):
        data, size, registration = c_void_p(array.ctypes.data), c_size_t(array.nbytes), c_void_p()
        assert self.call("regMr", comm, data, size, 1, byref(registration)) == 0
        request = c_void_p(hint)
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
        assert request.value != OPTIONAL_COMPLETION
        return request

    def finish(self, request):
        """The result, and the size."""
        done, size = c_int(), c_int()
        while not (result := self.call("test", request, byref(done), byref(size))) and not done:
            pass
        return result, size.value


def handle_of(place, rank):
    return ctypes.create_string_buffer(bytes.fromhex(place.read(f"handle{rank}")), 128)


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
        for hint in (None, OPTIONAL_COMPLETION, None):
            sent, got = (
                [message(place.rank, index) for index in range(32)],
                [np.zeros(size + 100, np.uint8) for size in SIZES],
            )
            sends = [proxy.post("isend", out, array) for array in sent]
            receives = [proxy.post("irecv", into, array, hint) for array in got]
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


@pytest.mark.parametrize("hint", [None, OPTIONAL_COMPLETION])
def test_a_short_receive_and_an_exit_are_errors_and_closing_frees_the_buffers(hint):
    def body(place):
        out, into = (proxy := Proxy()).ring(place)
        long, short, unsent = np.ones(100, np.uint8), np.zeros(10, np.uint8), np.ones(50_000_000, np.uint8)
        send = proxy.post("isend", out, long)
        assert (proxy.finish(proxy.post("irecv", into, short, hint))[0], proxy.finish(send)[0]) == (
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


@pytest.mark.parametrize("link", ["spray", "fabric tcp"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("exit", "exited"), ("close", "no longer listens"), ("stop", "no answer came within 1 s")],
)
def test_a_connection_that_is_not_answered_fails_and_names_the_address(link, fault, cause):
    def body(place):
        proxy = Proxy()
        if place.rank == 1:
            listener = proxy.listen(place)
            place.post("pid", os.getpid())
            assert fault != "close" or proxy.call("closeListen", listener) == 0
            place.meet()
            place.die() if fault == "exit" else None
            return
        handle, peer = handle_of(place, 1), psutil.Process(int(place.read("pid")))
        sockets = peer.net_connections("tcp")
        place.meet()
        if fault == "stop":
            peer.send_signal(signal.SIGSTOP)
        while fault != "close" and peer.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
            time.sleep(0.005)
        assert proxy.connect(handle) == REMOTE_ERROR
        assert any(f"connect to 127.0.0.1:{socket.laddr.port}:" in proxy.log[-1] for socket in sockets)
        assert cause in proxy.log[-1]
        if fault == "stop":  # An answer needs no call of accept.
            peer.send_signal(signal.SIGCONT)
            assert proxy.connect(handle) == 0

    environment = LOOPBACK | {"SHOAL_NCCL_CONNECT_TIMEOUT": "1" if fault == "stop" else "20"}
    run_ranks(body, 2, link, environment, may_die=[1] if fault == "exit" else [], timeout=30)


@pytest.mark.parametrize("link", ["spray", "fabric tcp"])
@pytest.mark.parametrize("hints", ["1", "0"])
def test_the_data_of_an_ll128_line_is_in_place_before_its_flag_is_written(link, hints):
    """The last flag lies on a read-only page, so the process dies just as it writes that flag."""
    shared = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint64)
    sent = np.arange(1, 2 * 16 + 1, dtype=np.uint64)
    got = shared[len(shared) // 2 + 1 - len(sent) :][: len(sent)]

    def body(place):
        out, into = (proxy := Proxy()).ring(place)
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        assert ctypes.CDLL(None).mprotect(c_void_p(got[-1:].ctypes.data), c_size_t(8), mmap.PROT_READ) == 0
        receive = proxy.post("irecv", into, got, OPTIONAL_COMPLETION if hints == "1" else None)
        proxy.post("isend", out, sent)
        proxy.finish(receive)

    environment = LOOPBACK | {"NCCL_NET_OPTIONAL_RECV_COMPLETION": hints}
    assert run_ranks(body, 1, link, environment, may_die=[0], timeout=30) == [DIED]
    assert np.array_equal(got.reshape(-1, 16)[:, :15], sent.reshape(-1, 16)[:, :15])


def test_only_a_buffer_that_the_gpu_polls_is_filled_by_a_copy_in_test():
    def body(place):
        out, into = (proxy := Proxy()).ring(place)
        sent, polled, plain = np.ones(100_000, np.uint8), *np.zeros((2, 100_000), np.uint8)
        first, second = (
            proxy.post("irecv", into, polled, OPTIONAL_COMPLETION),
            proxy.post("irecv", into, plain),
        )
        for _ in range(2):
            proxy.finish(proxy.post("isend", out, sent))
        eventually(plain.all)
        assert not polled.any()
        assert proxy.finish(first) == proxy.finish(second) == (0, 100_000)
        assert polled.all()

    run_ranks(body, 1, environment=LOOPBACK)


@pytest.mark.parametrize(
    ("present", "settings", "expected"),
    [
        ("eth0 ib0 ib1", {"COMM_ID": "10.0.0.9:1"}, "ib0 (10.0.1.1)"),
        ("eth0 eth1", {"COMM_ID": "10.0.1.9:1"}, "eth1 (10.0.1.1)"),
        ("eth0 eth1", {"COMM_ID": "[fd00:1::9]:1"}, "eth1 (fd00:1::1)"),
        ("docker0 eth0 eth1", {"COMM_ID": "10.9.9.9:1"}, "eth0 (10.0.1.1)"),
        ("virbr0 docker0", {}, "docker0 (10.0.1.1)"),
        ("virbr0", {}, "lo (127.0.0.1)"),
        ("eth0", {"SOCKET_FAMILY": "AF_INET6"}, "eth0 (fd00::1)"),
        ("eth0 ib0 eth1", {"SOCKET_IFNAME": "eth"}, "eth0+eth1 (10.0.0.1)"),
        ("eth0 ib0 eth1", {"SOCKET_IFNAME": "^=lo,eth0"}, "ib0+eth1 (10.0.1.1)"),
        ("e0 e1 e2 e3 e4 e5 e6 e7 e8", {"SOCKET_IFNAME": "e"}, "e0+e1+e2+e3+e4+e5+e6+e7 (10.0.0.1)"),
    ],
)
def test_interfaces_are_chosen_in_nccls_order(present, settings, expected):
    def body(place):
        assert ctypes.CDLL(None).unshare(0x40000000) == 0  # CLONE_NEWNET
        commands = ["ip link set lo up"]
        for index, name in enumerate(present.split()):
            commands += [
                f"ip link add {name} up type veth peer name far{index}",
                f"ip link set far{index} up",
                f"ip address add 10.0.{index}.1/24 dev {name}",
                f"ip address add fd00:{index}::1/64 dev {name} nodad",
                f"ip link show {name}",  # This makes the kernel notice the carrier at once.
            ]
        assert run(["sh", "-ec", ";".join(commands)]).returncode == 0
        eventually(lambda: all(psutil.net_if_stats()[name].isup for name in present.split()))
        return Proxy().log[0]

    need_namespaces()
    environment = {f"NCCL_{name}": value for name, value in ({"SOCKET_IFNAME": ""} | settings).items()}
    assert run_ranks(body, 1, environment=environment | {"SHOAL_SOCKET_IFNAME": ""})[0].endswith(
        f" on {expected}"
    )


def test_a_comm_id_without_a_host_is_named():
    def body(place):
        assert ctypes.CDLL(None).unshare(0x40000000) == 0  # CLONE_NEWNET, so that no ib0 comes first
        return Proxy(INVALID_USAGE).log[0]

    need_namespaces()
    environment = {"NCCL_SOCKET_IFNAME": "", "NCCL_COMM_ID": ":1234"}
    assert "NCCL_COMM_ID=:1234 is not valid" in run_ranks(body, 1, environment=environment)[0]


@pytest.mark.parametrize(
    "variable",
    [
        "NCCL_SOCKET_IFNAME",
        "SHOAL_SOCKET_IFNAME",
        "SHOAL_CONGESTION",
        "SHOAL_PATHS",
        "SHOAL_PORT_RANGE",
        "SHOAL_NCCL_CONNECT_TIMEOUT",
    ],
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
