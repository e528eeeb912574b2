import os

import pytest
import torch

from support import fake_gpu
from support.devices import GPUS, needs_gpu
from support.real_gpu import RealGpu

# Ranks inherit this import. They choose the interpreter or the compiler when they first import a kernel.
pytest.importorskip("triton")


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    if GPUS:
        pytest.skip("the real driver is loaded")
    fake_gpu.build(folder := tmp_path_factory.mktemp("driver"))
    return folder


class Gpus:
    """Gives each rank a GPU and a default group on the direct path."""

    def __init__(self, driver=None):
        self.driver = driver

    def open(self, place, **options):
        # Two lanes and the smallest buffer give short tensors several rounds.
        os.environ.update(SHOAL_DEVICE_PATH="direct", SHOAL_DEVICE_SMS="2", SHOAL_DEVICE_BUFFER_MIB="1")
        if not self.driver:
            return RealGpu(place.rank)
        return fake_gpu.FakeGpu(self.driver, ordinal=place.rank % 2, **options).serve_cpu_tensors()

    def for_experts(self, place, timeout=60):
        """The group is gloo's, as in vLLM."""
        gpu = self.open(place)
        place.init("gloo", timeout)
        return gpu.serve_experts() if self.driver else gpu

    def join(self, place, gpu=None, *, is_bound=False, timeout=60):
        gpu = gpu or self.open(place)
        group = place.init(timeout=timeout)
        gpu.backend = group._get_backend(torch.device("cpu"))
        if is_bound:  # torch would refuse the fake GPU's tensors' device as a `device_id`.
            gpu.backend.eager_connect_single_device(gpu.device)
        return gpu


@pytest.fixture
def fakes(fake_driver):
    return Gpus(fake_driver)


@pytest.fixture(params=["fake", pytest.param("real", marks=needs_gpu)])
def gpus(request):
    return request.getfixturevalue("fakes") if request.param == "fake" else Gpus()
