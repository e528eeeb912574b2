"""Makes the calls through torch.distributed, as a training script does."""

import gc
import os
import warnings
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist

from shoal._backends import queues_on_a_stream
from shoal.bench._backends import describe_algorithms
from shoal.bench._task import Task
from shoal.bench.ranks._buffers import Buffers
from shoal.bench.ranks._driver import BoundCalls, Driver
from shoal.bench.ranks._timer import Call, do_nothing
from shoal.errors import UsageError
from shoal.ops import COLLECTIVES, TABLE
from shoal.torch import backend_of

_VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")


def torch_name(backend: str) -> str:
    """Returns torch's name for a backend. Raises UsageError if the installed torch lacks it."""
    if backend == "ccl":
        with suppress(ImportError):
            __import__("intel_extension_for_pytorch")
        with suppress(ImportError):
            __import__("oneccl_bindings_for_pytorch")
            return backend
    name = {"rccl": "nccl", "ccl": "xccl"}.get(backend, backend)
    if not dist.is_backend_available(name):
        real = (name for name in dist.Backend.backend_list if name not in ("undefined", "fake"))
        usable = filter(dist.is_backend_available, real)
        raise UsageError(
            f"torch {torch.__version__} was built without {backend}; "
            f"choose from {', '.join(usable)}, or use --shrink"
        )
    return name


def _accelerator(device_id: int | None, local_index: int) -> torch.device:
    kind, count = torch.accelerator.current_accelerator(), torch.accelerator.device_count()
    if kind is None or not count:
        raise UsageError("torch sees no GPU; use --device cpu or --shrink")
    # If the launcher shows each rank only its own GPU, that GPU has the id 0.
    if device_id is None or (count == 1 and any(name in os.environ for name in _VISIBLE_DEVICES)):
        device_id = local_index % count
    if device_id >= count:
        raise UsageError(f"there is no GPU {device_id}; torch sees {count}")
    torch.accelerator.set_device_index(device_id)
    return torch.device(kind.type, device_id)


def wait_for_all(works: list[Any]) -> None:
    for work in works:
        work.wait()


def _exchange(operations: list[dist.P2POp], async_op: bool = False) -> Any:
    works = dist.batch_isend_irecv(operations)
    return works if async_op else wait_for_all(works)


def _send_and_receive(group: Any, buffers: Buffers, copy: int) -> Call:
    call, operations = buffers.call, []
    directions = (dist.isend, buffers.inputs, call.send_to), (dist.irecv, buffers.outputs, call.receive_from)
    for function, flat, offsets in directions:
        for index, offset in enumerate(offsets):
            block = flat[copy].narrow(0, index * call.elements, call.elements)
            peer = (buffers.rank + offset) % buffers.ranks
            operations.append(dist.P2POp(function, block, group=group, tag=call.tag, group_peer=peer))
    return partial(_exchange, operations)


def barrier_of(group: Any, device: torch.device) -> Call:
    if device.type != "cpu" and queues_on_a_stream(dist.get_backend(group)):
        return partial(dist.barrier, group, device_ids=[device.index])
    return partial(dist.barrier, group)


def call_of(group: Any, buffers: Buffers, copy: int) -> Any:
    """Returns the call on one copy of the buffers, with all its arguments bound. Only `async_op` is left."""
    call, ranks = buffers.call, buffers.ranks
    operation, output, input = TABLE[call.operation], buffers.outputs[copy], buffers.inputs[copy]
    function = next(getattr(dist, name) for name in operation.torch_functions if hasattr(dist, name))

    def blocks(flat: torch.Tensor) -> list[torch.Tensor]:
        return list(flat.view(ranks, -1))

    if operation.buffers == "none":
        return barrier_of(group, buffers.device)
    if operation.buffers == "pairs":
        return _send_and_receive(group, buffers, copy)
    if operation.name == "all_to_all" and call.as_lists:
        return partial(dist.all_to_all, blocks(output), blocks(input), group)
    arguments: list[object] = [output] if operation.buffers == "in_place" else [output, input]
    if operation.buffers == "exchange":
        splits = buffers.input_splits
        arguments += [[len(output) // ranks] * ranks, splits] if splits else [None, None]
    elif operation.is_rooted and operation.buffers != "in_place":  # torch takes the root's blocks as a list.
        single, many = (input, output) if operation.has_output_blocks else (output, input)
        arguments = [single, blocks(many) if buffers.rank == call.root else None]
    if operation.is_rooted:
        arguments.append(dist.get_global_rank(group, call.root))
    if operation.reduces:
        arguments.append(getattr(dist.ReduceOp, (call.reduction or "sum").upper()))
    return partial(function, *arguments, group)


class TorchDriver(Driver):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._timeout = timedelta(seconds=timeout)
        self._groups: dict[object, Any] = {}
        self._tracked: WeakSet[BoundCalls] = WeakSet()
        self._generation = 0  # counts the restarts, each of which needs new keys in the store
        warnings.filterwarnings("ignore", "barrier.*device")

    def device(self, task: Task, device_id: int | None, local_index: int) -> torch.device:
        return torch.device("cpu") if task.device == "cpu" else _accelerator(device_id, local_index)

    def device_name(self, device: torch.device) -> str:
        return "cpu" if device.type == "cpu" else str(torch.get_device_module(device).get_device_name(device))

    def group(self, backend: str, key: object, members: list[int], device: torch.device) -> Any:
        name = torch_name(backend)
        if not dist.is_initialized():
            store = dist.PrefixStore(f"torch-{self._generation}", self._store)
            rendezvous: Any = {"store": store, "rank": self._rank, "world_size": self._size}
            dist.init_process_group(name, timeout=self._timeout, **({} if name == "mpi" else rendezvous))
        if (key := (name, key)) not in self._groups:
            self._groups[key] = self._new_group(name, members)
            if members:
                barrier_of(self._groups[key], device)()  # NCCL connects on first use.
        return self._groups[key]

    def _new_group(self, name: str, members: list[int]) -> Any:
        if name == "mpi":
            return self._mpi_group(members)
        # Only the members take part, so the cost does not grow with the number of groups. torch derives a group's
        # name from how many groups the process has created, so an idle rank must create one too.
        return dist.new_group(members or [self._rank], self._timeout, name, use_local_synchronization=True)

    def _mpi_group(self, members: list[int]) -> Any:
        """MPI needs all ranks to take part in creating every group."""
        first = torch.tensor([members[0] if members else -1])
        firsts = [torch.empty_like(first) for _ in range(self._size)]
        dist.all_gather(firsts, first)
        groups: dict[int, list[int]] = {}
        for rank, leader in enumerate(map(int, firsts)):
            groups.setdefault(leader, []).append(rank)
        return dist.new_subgroups_by_enumeration(list(groups.values()), self._timeout, "mpi")[0]

    def bind(self, group: Any, buffers: Buffers) -> BoundCalls:
        calls = [call_of(group, buffers, copy) for copy in range(len(buffers.outputs))]
        return self.track(BoundCalls(calls, barrier_of(group, buffers.device)))

    def track(self, bound: BoundCalls) -> BoundCalls:
        self._tracked.add(bound)
        return bound

    def algorithm(self, group: Any, operation: str) -> str:
        backend, collective = backend_of(group, None), COLLECTIVES.find(operation)
        return describe_algorithms(*backend._native._taken(collective)) if backend and collective else ""

    def abort_groups(self) -> None:
        for group in self._groups.values():
            with suppress(RuntimeError):
                group.abort()
        group = None  # The loop's variable would keep the last group alive.
        for bound in self._tracked:
            bound.calls.clear()
            bound.barrier = do_nothing
        with suppress(RuntimeError):
            self.close()
        gc.collect()  # gloo closes its sockets only when nothing refers to the group.

    def restart(self) -> None:
        self._generation += 1

    def close(self) -> None:
        self._groups.clear()
        if dist.is_initialized():
            dist.destroy_process_group()
