"""Catches what surrounds the collectives: making and destroying groups, batches, and the store."""

import functools
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from shoal._backends import is_nccl, queues_on_a_stream
from shoal.settings import replaces_gloo
from shoal.torch import HAS_PYTHON_BACKENDS, never_compiled
from shoal.trace._format import BLOCKS, HAS_TIMEOUT, as_runs
from shoal.trace.record._hooks import hook_group
from shoal.trace.record._recorder import NO_GROUP, Description, GroupInfo, Recorder
from shoal.trace.record._threads import current


class Groups:
    def __init__(self, recorder: Recorder, rank: int, size: int) -> None:
        self._recorder, self._rank, self._size = recorder, rank, size
        self._made: Counter[str] = Counter()

    def _add(
        self, key: str, name: str, members: Sequence[int], backend: str, label: str, is_replaced: bool
    ) -> GroupInfo:
        with self._recorder.lock:
            self._recorder.add_group(
                {"group": key, "name": name, "label": label, "members": as_runs(members), "backend": backend}
                | ({"is_replaced": True} if is_replaced and backend == "gloo" else {})
            )
        is_shoal = backend == "shoal" or (is_replaced and backend == "gloo")
        return GroupInfo(key, tuple(members), not queues_on_a_stream(backend), {}, is_shoal)

    def _register(
        self, name: str, members: Sequence[int], asked: Any, label: str, stays_on_gloo: bool = False
    ) -> GroupInfo:
        """torch names a group by counting, so ranks can mean different ones by a name, or use it again."""
        identity = f"{name}/{zlib.crc32(str(as_runs(members)).encode()):08x}"
        self._made[identity] += 1
        key, backends = (
            f"{identity}/{self._made[identity]}",
            dist.BackendConfig(asked).get_device_backend_map(),
        )
        first = backends.get("cpu") or next(iter(backends.values()))
        is_replaced = replaces_gloo() and not stays_on_gloo and not any(map(is_nccl, backends.values()))
        info = self._add(key, name, members, first, label, is_replaced)
        for device, backend in backends.items():
            if backend != first:
                info.by_device[device] = self._add(
                    f"{key}/{backend}", name, members, backend, label, is_replaced
                )
        return info

    def create(self, given: dict[str, Any], original: Callable[[], Any]) -> Any:
        recorder, name = self._recorder, str(given["group_name"])
        members = given["global_ranks_in_group"] or range(given["group_size"])
        place = given["group_rank"], given["group_size"]
        if not given["global_ranks_in_group"] and place != (self._rank, self._size):
            # The trace knows a process by one rank, so its calls would be taken for another's.
            recorder.stop(
                ValueError(
                    f"it was rank {self._rank} of {self._size}, and is now rank {place[0]} of {place[1]}"
                )
            )
        if not recorder.is_on:
            return original()
        try:
            label = given.get("group_desc") or "undefined"
            label = "" if label == "undefined" else label
            info = self._register(
                name, members, given["backend"], label, given.get("enable_reconfigure", False)
            )
        except Exception as error:
            recorder.stop(error)
            return original()
        if self._rank in members:
            recorder.name_group(name, info)
            made = recorder.around(info, Description("new_group"), BLOCKS, original)
            self._hook(made[0])
            return made
        return recorder.around(info, Description("skip_group"), 0, original)

    def split(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        group = original(*arguments, **named)
        if isinstance(group, dist.ProcessGroup) and self._recorder.is_on:
            try:
                members, backend = dist.get_process_group_ranks(group), dist.get_backend_config(group)
                self._recorder.by_name[group.group_name] = self._register(
                    group.group_name, members, backend, ""
                )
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
        return self._recorder.by_name.get(
            getattr(dist.group.WORLD if group is None else group, "group_name", "")
        )

    def destroy(self, original: Callable[..., Any], group: Any = None) -> Any:
        if (info := self._info(group)) is None:
            return original(group)
        recorder, everything = self._recorder, group is None or group is dist.group.WORLD
        going = {name: known for name, known in recorder.by_name.items() if everything or known is info}
        keys = tuple(part.key for known in going.values() for part in (known, *known.by_device.values()))
        result = recorder.around(info, Description("destroy", keys=keys), BLOCKS, lambda: original(group))
        with recorder.lock:
            for name in going:
                recorder.name_group(name, None)
            for key in list(recorder.groups) if everything else keys:
                recorder.groups.pop(key, None)
        return result

    def monitored_barrier(
        self, original: Callable[..., Any], group: Any = None, *arguments: Any, **named: Any
    ) -> Any:
        call = functools.partial(original, group, *arguments, **named)
        info = self._info(group)
        state = BLOCKS | HAS_TIMEOUT * ((arguments[0] if arguments else named.get("timeout")) is not None)
        return self._recorder.around(info, Description("monitored_barrier"), state, call) if info else call()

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


def _is_the_jobs(store: Any) -> bool:
    """Another store may well get its keys from a process that is no rank."""
    try:
        return _address(store) == _address(dist.distributed_c10d._get_default_store())
    except Exception:
        return False


def _key(key: object) -> str:
    return (key.decode(errors="replace") if isinstance(key, bytes) else str(key))[:200]


def trace_store(recorder: Recorder) -> None:
    """A key is known without its prefix, which a store does not tell."""

    def traced(original: Any, operation: str) -> Any:
        @never_compiled
        @functools.wraps(original)
        def method(store: Any, *arguments: Any, **named: Any) -> Any:
            keys = arguments[0] if arguments else ()
            keys = tuple(map(_key, keys if isinstance(keys, list | tuple) else [keys]))
            state = 0
            if operation == "store_get":
                state = BLOCKS | HAS_TIMEOUT * (len(arguments) + len(named) > 1 or not _is_the_jobs(store))
            return recorder.around(
                NO_GROUP,
                Description(operation, keys=keys),
                state,
                lambda: original(store, *arguments, **named),
            )

        return method

    for operation, names in {
        "store_get": "get wait multi_get",
        "store_set": "set add append compare_set multi_set",
    }.items():
        for name in names.split():
            setattr(dist.Store, name, traced(getattr(dist.Store, name), operation))
