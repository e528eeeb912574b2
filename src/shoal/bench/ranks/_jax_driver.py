"""Makes the calls through JAX, with one process per device. Buffers are filled and verified on the host."""

import socket
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shoal.bench._call_task import CallSpec
from shoal.bench._task import Task
from shoal.bench.ranks._buffers import Buffers
from shoal.bench.ranks._control_plane import ControlPlane
from shoal.bench.ranks._driver import BoundCalls, Driver
from shoal.bench.ranks._patterns import BITS
from shoal.errors import UsageError
from shoal.ops import TABLE

_AXIS = "ranks"
_SPLIT = PartitionSpec(_AXIS)


def _collective(spec: CallSpec) -> Any:
    reductions = {"sum": jax.lax.psum, "max": jax.lax.pmax, "min": jax.lax.pmin, "avg": jax.lax.pmean}
    return {
        "all_reduce": partial(reductions[spec.reduction or "sum"], axis_name=_AXIS),
        "all_gather": partial(jax.lax.all_gather, axis_name=_AXIS, tiled=True),
        "reduce_scatter": partial(jax.lax.psum_scatter, axis_name=_AXIS, tiled=True),
        "all_to_all": partial(jax.lax.all_to_all, axis_name=_AXIS, split_axis=0, concat_axis=0, tiled=True),
    }[spec.operation]


def _on_host(tensor: torch.Tensor, dtype: str) -> Any:
    return tensor.view(BITS[tensor.element_size()]).numpy().view(jax.numpy.dtype(dtype))


def _shard(mesh: Mesh, own: Any) -> Any:
    """Returns a global array whose shard on this rank is a copy of `own`."""
    shape, sharding = (len(own) * mesh.size,), NamedSharding(mesh, _SPLIT)
    part = jax.device_put(own.copy(), jax.local_devices()[0])
    return jax.make_array_from_single_device_arrays(shape, sharding, [part]).block_until_ready()


def _compile(mesh: Mesh, collective: Any, *arguments: Any) -> Any:
    """The last argument is donated to hold the result, so that a call allocates no memory."""
    layout = {"mesh": mesh, "in_specs": _SPLIT, "out_specs": _SPLIT}
    mapped = jax.shard_map(lambda *parts: collective(parts[0]), **layout, check_vma=False)
    jitted = jax.jit(mapped, donate_argnums=len(arguments) - 1, keep_unused=True)
    return jitted.lower(*arguments).compile()


class _Compiled:
    def __init__(self, mesh: Mesh, buffers: Buffers) -> None:
        dtype, self._mesh = buffers.call.dtype, mesh
        in_place = TABLE[buffers.call.operation].buffers == "in_place"
        sides = [buffers.outputs] if in_place else [buffers.inputs, buffers.outputs]
        self._host = [[_on_host(tensor, dtype) for tensor in pair] for pair in zip(*sides, strict=True)]
        self.upload()
        self._function = _compile(mesh, _collective(buffers.call), *self._arrays[0])
        self._token = _shard(mesh, np.zeros(1, np.int32))  # The barrier is an all-reduce of this element.
        self._sum = _compile(mesh, partial(jax.lax.psum, axis_name=_AXIS), self._token)

    def upload(self) -> None:
        self._arrays = [[_shard(self._mesh, array) for array in arguments] for arguments in self._host]

    def call(self, copy: int) -> None:
        arrays = self._arrays[copy]
        arrays[-1] = self._function(*arrays).block_until_ready()

    def barrier(self) -> None:
        self._token = self._sum(self._token).block_until_ready()

    def download(self) -> None:
        for host, arrays in zip(self._host, self._arrays, strict=True):
            host[-1][:] = np.asarray(arrays[-1].addressable_data(0))


def _free_port(host: str) -> int:
    with socket.create_server((host, 0)) as listener:
        return int(listener.getsockname()[1])


class JaxDriver(Driver):
    def __init__(self, control: ControlPlane, task: Task, device_id: int, host: str, timeout: float) -> None:
        """All ranks must create their driver before JAX is used for anything else. `host` is rank 0's."""
        if task.device == "cpu":
            jax.config.update("jax_platforms", "cpu")
            jax.config.update("jax_cpu_collectives_implementation", task.backends[0])
        jax.config.update("jax_enable_x64", True)
        is_local = host == "127.0.0.1"
        port = control.broadcast(_free_port(host if is_local else "") if control.rank == 0 else 0)
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        jax.distributed.initialize(
            address,
            control.size,
            control.rank,
            local_device_ids=None if task.device == "cpu" else [device_id],
            cluster_detection_method="deactivate",
            initialization_timeout=max(int(timeout), 1),
            coordinator_bind_address=address if is_local else None,
        )
        if task.device == "gpu" and jax.default_backend() == "cpu":
            raise UsageError("JAX sees no GPU; use --device cpu or --shrink")
        self._devices = {device.process_index: device for device in reversed(jax.devices())}

    def device(self, task: Task, device_id: int | None, local_index: int) -> torch.device:
        return torch.device("cpu")

    def device_name(self, device: torch.device) -> str:
        return str(jax.local_devices()[0].device_kind)

    def group(self, backend: str, key: object, members: list[int], device: torch.device) -> object:
        devices = np.array([self._devices[rank] for rank in members])
        return Mesh(devices, (_AXIS,)) if members else None

    def bind(self, group: Any, buffers: Buffers) -> BoundCalls:
        compiled = _Compiled(group, buffers)
        calls: list[Any] = [partial(compiled.call, copy) for copy in range(len(buffers.outputs))]
        return BoundCalls(calls, compiled.barrier, compiled.upload, compiled.download)

    def close(self) -> None:
        jax.distributed.shutdown()
