"""A GPU for tests: tests/device/fake_driver.cpp, whose streams run the shipped kernels in Triton's interpreter."""

import ctypes
import functools
import json
import os
import re
import subprocess
import threading
import time
import traceback
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from shoal import device as gpu
from shoal.torch import _staging

ROOT = Path(__file__).parents[2]
_LIBRARIES = {"cuda": "libcuda.so.1", "hip": "libamdhip64.so.7"}
_KERNEL_RUNNER = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_uint, ctypes.POINTER(ctypes.c_int64))


def headers(backend):
    import triton

    return Path(triton.__file__).parent / "backends" / backend / "include"


def build(folder):
    """Builds both vendors' libraries into `folder`."""
    source, code = ROOT / "tests/device/fake_driver.cpp", folder / "fake.o"
    subprocess.run(
        ["g++", "-std=c++20", "-fPIC", f"-I{headers('nvidia')}", "-c", source, "-o", code], check=True
    )
    rows = re.findall(r"BOTH\(\w+, (\w+), (\w*), (\w+),", (ROOT / "native/device/functions.h").read_text())
    names = [f"-Wl,--defsym={hip}={cuda}{version}" for cuda, version, hip in rows]
    for library in _LIBRARIES.values():
        link = ["g++", "-shared", code, *names, f"-Wl,-Bsymbolic,-soname,{library}", "-o", folder / library]
        subprocess.run(link, check=True)


class _Interpreter:
    """Runs kernels on several threads at once, which Triton's own launcher cannot."""

    def __init__(self, translate):
        os.environ["TRITON_INTERPRET"] = "1"
        from triton.runtime import JITFunction, interpreter

        from shoal.device import _compile

        self._translate, self._triton, self._variants = translate, interpreter, {}
        self._per_member, self._builder = _compile.PER_MEMBER, interpreter.interpreter_builder
        _compile.for_device = lambda variant, _: _compile.Binary(self._image_of(variant), "kernel", 512, 0)
        interpreter._patch_lang(_compile.exchange.fn)
        interpreter._patch_lang = lambda _: None
        own = threading.local()
        for name in ("grid_idx", "grid_dim"):
            field = property(
                lambda _, n=name: getattr(own, n), lambda _, value, n=name: setattr(own, n, value)
            )
            setattr(type(self._builder), name, field)
        # A kernel that spins would keep the awaited rank from its core.
        atomic = self._builder.create_atomic_rmw

        def yielding(*arguments):
            os.sched_yield()
            return atomic(*arguments)

        self._builder.create_atomic_rmw = yielding
        # The host cannot touch the device's addresses, so each is translated when it becomes a pointer.
        self._builder.create_int_to_ptr = lambda address, kind: interpreter.TensorHandle(
            np.array([translate(int(address.data[0])) or 0], np.uint64), kind.scalar
        )
        # The interpreter would turn a scalar comparison's result into its operands' type.
        self._builder.create_splat = lambda kind, value: interpreter.TensorHandle(
            np.full(kind.shape, value.data.flat[0], value.data.dtype), value.dtype.scalar
        )
        # tl.sum and its like were defined before the interpreter was chosen.
        interpreted = functools.cache(interpreter.InterpretedFunction)
        JITFunction.__call__ = lambda self, *values, **named: interpreted(self.fn)(*values, **named)
        self.calls = {}  # functions that a graph replays in place of a kernel

    def _image_of(self, variant):
        names = [name for name in variant.kernel.arg_names if name not in variant.constants]
        count = sum(variant.members if name in self._per_member else 1 for name in names)
        described = json.dumps([variant.kernel.__name__, variant.constants, variant.members])
        image = f"{count} kernel {described}".encode()
        self._variants[image] = variant, names
        return image

    def _scalar(self, value):
        import triton.language as tl

        return tl.tensor(self._triton.TensorHandle(np.array([value], np.int64), tl.int64), tl.int64)

    def run(self, image, programs, parameters):
        try:
            with np.errstate(all="ignore"):
                call = self.calls.get(image)
                call() if call else self._run(*self._variants[image], programs, parameters)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def _run(self, variant, names, programs, parameters):
        values, arguments = (parameters[index] for index in range(1 << 10)), dict(variant.constants)
        for name in names:
            if name in self._per_member:
                arguments[name] = tuple(self._scalar(next(values)) for _ in range(variant.members))
            else:
                arguments[name] = self._scalar(next(values))
        self.last_arguments = arguments
        self._builder.set_grid_dim(programs, 1, 1)
        for program in range(programs):
            self._builder.set_grid_idx(program, 0, 0)
            variant.kernel.rewrite()(**arguments)


def view(address, nbytes):
    return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))


class FakeGpu:
    """Make it in a rank's own process. `fake["name"]` is one of the driver's counters or switches."""

    device = torch.device("cpu")

    def __init__(self, folder, vendor="cuda", ordinal=0):
        driver = self._driver = ctypes.CDLL(str(folder / _LIBRARIES[vendor]))
        address, integer = ctypes.c_void_p, ctypes.c_int64
        for name, result, *parameters in [
            ("get", integer, ctypes.c_char_p),
            ("set", None, ctypes.c_char_p, integer),
            ("translate", address, address),
            ("allocate", address, integer, integer, ctypes.c_bool),
            ("stream", address),
            ("sleep", None, address, integer),
            ("call", None, address, ctypes.c_char_p),
            ("record", address, address),
            ("wait", None, address, address),
            ("synchronize_all", None),
            *((name, None, address) for name in ("free", "synchronize", "begin_capture", "replay")),
        ]:
            function = getattr(driver, f"fake_{name}")
            function.restype, function.argtypes = result, parameters
        self._interpreter = _Interpreter(driver.fake_translate)
        self._runner = _KERNEL_RUNNER(self._interpreter.run)
        driver.fake_run_kernels_with(self._runner)
        self.stream, self._kept, self._ordinal, self.is_capturing = 0, [], ordinal, False
        gpu.vendor = gpu._streams.vendor = lambda: vendor

    def __getitem__(self, name):
        return self._driver.fake_get(name.encode())

    def __setitem__(self, name, value):
        self._driver.fake_set(name.encode(), value)

    def allocate(self, values, *, is_shareable=True):
        """Returns the device's address of a copy of `values`, and an array through which the test sees it."""
        address = self._driver.fake_allocate(values.nbytes, self._ordinal, is_shareable)
        seen = view(self._driver.fake_translate(address), values.nbytes)
        seen[:] = values
        return address, seen

    def last_argument(self, name):
        """Of the latest kernel. An address is one that the test can touch."""
        value = self._interpreter.last_arguments[name]
        parts = value if isinstance(value, tuple) else [value]
        numbers = [self._driver.fake_translate(int(each.handle.data[0])) for each in parts]
        return numbers if isinstance(value, tuple) else numbers[0]

    def free(self, address):
        self._driver.fake_free(address)

    def serve_cpu_tensors(self):
        """From now on, the backend takes every CPU tensor for one on this GPU."""
        from shoal.torch import _backend

        os.environ["SHOAL_FAST_PATHS"] = "0"
        _staging.as_raw = lambda tensor: None
        gpu.is_gpu = _backend.is_gpu = lambda device: device.type == "cpu"
        gpu.native_device = lambda _: gpu._streams.native_device(SimpleNamespace(index=self._ordinal))
        gpu.current_stream = lambda _: self.stream
        gpu.keep_until_done = lambda tensor, _: self._kept.append(tensor)
        gpu.torch_stream, gpu.using_stream = lambda _, stream: stream, self._using
        return self

    def serve_experts(self):
        """From now on, shoal.ep takes CPU tensors for ones on this GPU, and torch follows its streams."""
        from support import fake_torch

        fake_torch.install(self.serve_cpu_tensors())
        return self

    def call_in_stream(self, function):
        self._interpreter.calls[image := b"call %d" % len(self._interpreter.calls)] = function
        self._driver.fake_call(self.stream, image)

    def finish_queued_work(self):
        assert not self.is_capturing, "the host waits during a capture"
        self._driver.fake_synchronize(self.stream)

    # ---- What RealGpu has too

    def put(self, tensor):
        """torch's own operations on the result are not ordered with the streams, so it is kept alive."""
        self._kept.append(tensor := tensor.clone())
        return tensor

    def get(self, tensor):
        self.finish_queued_work()
        return tensor.clone()

    def sleep(self, seconds):
        self._driver.fake_sleep(self.stream, int(seconds * 1000))

    @contextmanager
    def _using(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before

    def other_stream(self):
        return self._using(self._driver.fake_stream())

    def capture(self, function):
        """Returns a function that replays the captured work."""
        with self.other_stream():
            self._driver.fake_begin_capture(self.stream)
            self.is_capturing = True
            try:
                function()
            finally:
                self.is_capturing = False
                self._driver.fake_end_capture()
        return lambda: self._driver.fake_replay(self.stream)

    def assert_nothing_is_left(self, **expected):
        names = ["violations", "allocations", "imports", "pinned", "streams", "events"]
        deadline = time.monotonic() + 5
        while (found := {name: self[name] for name in names if self[name]}) != expected:
            assert time.monotonic() < deadline, found
            time.sleep(0.01)
