"""The backend that SHOAL_REPLACE=gloo creates: Shoal's, with the name, class and options of gloo's."""

import ctypes
import functools
import inspect
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shoal.torch._backend import ShoalBackend, backend_of
from shoal.torch._gloo_constructor import using_real_gloo
from shoal.torch._no_compile import methods_never_compiled
from shoal.torch._versions import unsupported

_Gloo: Any = getattr(dist, "ProcessGroupGloo", None)


@methods_never_compiled
class GlooReplacement(ShoalBackend):
    NAME = "gloo"

    @staticmethod
    def _new_options(timeout: timedelta) -> Any:
        return _Gloo._Options()

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """torch and other libraries use `isinstance` to tell whether a backend takes host tensors."""
        return _Gloo


for _name in ("create_device", "create_default_device", "Device", "_Options"):
    setattr(GlooReplacement, _name, inspect.getattr_static(_Gloo, _name, None))


@functools.cache
def _idle_gloo() -> Any:
    """A real gloo backend of one rank. It is never destroyed, because that would hang in a forked child."""
    options = _Gloo._Options()
    options._devices = [_Gloo.create_device(hostname="127.0.0.1")]
    with using_real_gloo():
        backend = _Gloo(dist.HashStore(), 0, 1, options)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))
    return backend


class _GroupForTheLogger(dist.ProcessGroup):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group.rank(), group.size())
        self._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, _idle_gloo())

    def getBackendName(self) -> str:
        return "gloo"


@functools.cache
def protect_ddp_logger() -> None:
    """Shows DDP a group with a real gloo backend until DDP's logger is set up.

    The logger casts the backend of any group named gloo to gloo's C++ class, which would crash on Shoal's backend.
    """
    ddp: Any = torch.nn.parallel.DistributedDataParallel
    original = ddp._ddp_init_helper
    is_known = "set_construction_data_and_log" in inspect.getsource(original)
    if not is_known or not hasattr(dist.Reducer, "_update_process_group"):
        raise unsupported("DDP sets up its logger in another way, so SHOAL_REPLACE=gloo is not safe")

    @functools.wraps(original)
    def set_up(self: Any, *args: Any, **kwargs: Any) -> Any:
        group = self.process_group
        if not backend_of(group, None) or group.name() != "gloo":
            return original(self, *args, **kwargs)
        self.process_group = shown = _GroupForTheLogger(group)
        try:
            result = original(self, *args, **kwargs)
        finally:
            self.process_group = group
        self.reducer._update_process_group(group)
        del shown  # The group had to live until here, since the reducer holds only its C++ base.
        return result

    ddp._ddp_init_helper = set_up
