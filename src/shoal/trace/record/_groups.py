"""Records the creation and destruction of groups, monitored barriers, batches of messages, and store accesses."""

import functools
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from shoal._backends import is_nccl, queues_on_a_stream
from shoal.settings import replaces_gloo
from shoal.torch import HAS_PYTHON_BACKENDS, never_compiled
from shoal.trace._format import BLOCKS, HAS_TIMEOUT, as_ranges
from shoal.trace.record._hooks import hook_group
from shoal.trace.record._recorder import NO_GROUP, Description, GroupInfo, Recorder
from shoal.trace.record._threads import current


class Groups:
    def __init__(self, recorder: Recorder, rank: int, size: int) -> None:
        self._recorder, self._rank, self._size = recorder, rank, size
        self._times_created: Counter[str] = Counter()

    def _add(
        self, key: str, name: str, members: Sequence[int], backend: str, label: str, replace: bool
    ) -> GroupInfo:
        is_replaced = replace and backend == "gloo"
        line = {"group": key, "name": name, "label": label, "members": as_ranges(members), "backend": backend}
        with self._recorder.lock:
            self._recorder.add_group(line | ({"is_replaced": True} if is_replaced else {}))
        is_shoal = backend == "shoal" or is_replaced
        return GroupInfo(key, tuple(members), has_tags=not queues_on_a_stream(backend), is_shoal=is_shoal)

    def _register(
        self, name: str, members: Sequence[int], config: Any, label: str, stays_on_gloo: bool = False
    ) -> GroupInfo:
        """torch names groups by counting, so a name may be reused or differ between ranks. The key is unique."""
        identity = f"{name}/{zlib.crc32(str(as_ranges(members)).encode()):08x}"
        self._times_created[identity] += 1
        key = f"{identity}/{self._times_created[identity]}"
        backends = dist.BackendConfig(config).get_device_backend_map()
        first = backends.get("cpu") or next(iter(backends.values()))
        replace = replaces_gloo() and not stays_on_gloo and not any(map(is_nccl, backends.values()))
        info = self._add(key, name, members, first, label, replace)
        for device, backend in backends.items():
            if backend != first:
                info.by_device[device] = self._add(f"{key}/{backend}", name, members, backend, label, replace)
        return info

    def create(self, given: dict[str, Any], original: Callable[[], Any]) -> Any:
        """`given` has the arguments of torch's `_new_process_group_helper`, and `original` makes that call."""
        recorder, name = self._recorder, str(given["group_name"])
        members = given["global_ranks_in_group"] or range(given["group_size"])
        rank, size = given["group_rank"], given["group_size"]
        if not given["global_ranks_in_group"] and (rank, size) != (self._rank, self._size):
            # A trace has one rank for each process, so later calls would be attributed to the wrong rank.
            recorder.stop(
                ValueError(f"it was rank {self._rank} of {self._size}, and is now rank {rank} of {size}")
            )
        if not recorder.is_on:
            return original()
        label = "" if given.get("group_desc") in (None, "undefined") else given["group_desc"]
        stays_on_gloo = given.get("enable_reconfigure", False)
        try:
            info = self._register(name, members, given["backend"], label, stays_on_gloo)
        except Exception as error:
            recorder.stop(error)
            return original()
        if self._rank in members:
            recorder.name_group(name, info)
            made = recorder.run_and_record(info, Description("new_group"), BLOCKS, original)
            self._hook(made[0])
            return made
        return recorder.run_and_record(info, Description("skip_group"), 0, original)

    def split(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        group = original(*arguments, **named)
        if isinstance(group, dist.ProcessGroup) and self._recorder.is_on:
            try:
                name, members = group.group_name, dist.get_process_group_ranks(group)
                info = self._register(name, members, dist.get_backend_config(group), label="")
                self._recorder.groups_by_name[name] = info
            except Exception as error:
                self._recorder.stop(error)
            self._hook(group)
        return group

    def _hook(self, group: Any) -> None:
        if HAS_PYTHON_BACKENDS and isinstance(group, dist.ProcessGroup):
            try:
                hook_group(self._recorder, group)
            except Exception as error:
                self._recorder.stop(error)

    def _info(self, group: Any) -> GroupInfo | None:
        group = dist.group.WORLD if group is None else group
        return self._recorder.groups_by_name.get(getattr(group, "group_name", ""))

    def destroy(self, original: Callable[..., Any], group: Any = None) -> Any:
        if (info := self._info(group)) is None:
            return original(group)
        recorder, everything = self._recorder, group is None or group is dist.group.WORLD
        destroyed = {name: one for name, one in recorder.groups_by_name.items() if everything or one is info}
        keys = tuple(part.key for one in destroyed.values() for part in (one, *one.by_device.values()))
        call = functools.partial(original, group)
        result = recorder.run_and_record(info, Description("destroy", keys=keys), BLOCKS, call)
        with recorder.lock:
            for name in destroyed:
                recorder.name_group(name, None)
            for key in list(recorder.groups) if everything else keys:
                recorder.groups.pop(key, None)
        return result

    def monitored_barrier(self, original: Any, group: Any = None, *arguments: Any, **named: Any) -> Any:
        call = functools.partial(original, group, *arguments, **named)
        if (info := self._info(group)) is None:
            return call()
        state = BLOCKS | HAS_TIMEOUT * ((arguments[0] if arguments else named.get("timeout")) is not None)
        return self._recorder.run_and_record(info, Description("monitored_barrier"), state, call)

    def batch(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        thread = current.state
        thread.batch = self._recorder.serial
        try:
            return original(*arguments, **named)
        finally:
            thread.batch = -1


def _address(store: Any) -> object:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return getattr(store, "port", None) or getattr(store, "path", None) or store


def _is_default_store(store: Any) -> bool:
    """Another store may get its keys from a process that is not a rank, so a wait on it proves no deadlock."""
    try:
        return _address(store) == _address(dist.distributed_c10d._get_default_store())
    except Exception:
        return False


def _key(key: object) -> str:
    return (key.decode(errors="replace") if isinstance(key, bytes) else str(key))[:200]


def trace_store(recorder: Recorder) -> None:
    """Keys are recorded without their prefix, which a PrefixStore does not expose."""

    def traced(original: Any, operation: str) -> Any:
        @never_compiled
        @functools.wraps(original)
        def method(store: Any, *arguments: Any, **named: Any) -> Any:
            keys = arguments[0] if arguments else ()
            keys = tuple(map(_key, keys if isinstance(keys, list | tuple) else [keys]))
            state = 0
            if operation == "store_get":
                may_end_alone = len(arguments) + len(named) > 1 or not _is_default_store(store)
                state = BLOCKS | HAS_TIMEOUT * may_end_alone
            call = functools.partial(original, store, *arguments, **named)
            return recorder.run_and_record(NO_GROUP, Description(operation, keys=keys), state, call)

        return method

    for name in ("get", "wait", "multi_get"):
        setattr(dist.Store, name, traced(getattr(dist.Store, name), "store_get"))
    for name in ("set", "add", "append", "compare_set", "multi_set"):
        setattr(dist.Store, name, traced(getattr(dist.Store, name), "store_set"))
