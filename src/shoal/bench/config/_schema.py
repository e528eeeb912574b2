"""Checks a DLComm config, key by key."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal._names import Names, closest, folded, is_on, printable, quoted
from shoal.bench._libraries import Wishes, backend_named
from shoal.bench._placement import OnNodes
from shoal.bench._tasks import DEVICES, FRAMEWORKS, MAX_ITERATIONS, MAX_RANKS
from shoal.bench.config._hydra import compose
from shoal.bench.config._interpolation import Interpolation
from shoal.errors import UsageError
from shoal.ops import DTYPES, ELEMENT_BYTES, OPERATIONS, REDUCING, REDUCTIONS
from shoal.units import parse_size

_TOP = (
    "framework",
    "ccl_backend",
    "extended_logging",
    "barrier",
    "device_type",
    "memory_source",
    "order_of_run",
)
_TASK = (
    "comm_group",
    "num_compute_nodes",
    "num_devices_per_node",
    "device_ids_per_node",
    "verify_correctness",
    "collective",
)
_OPTIONAL = (
    "collective_op",
    "scale_up_algorithm",
    "scale_out_algorithm",
    "warmup_iterations",
    "add_mxm_compute",
    "count",
    "buffer_size",
)
_COLLECTIVE = ("collective_name", "iterations", "payload", *_OPTIONAL[:5])
_PAYLOAD = ("dtype", "count", "buffer_size")
_GROUPS = Names(("flatview", "within_node", "across_node"))
_SOURCES = Names(("gpu", "host"), cpu="host", device="gpu")
_COLLECTIVES = Names([*map(folded, OPERATIONS), "alltoallsingle"], bcast="broadcast")
_LARGEST = 1 << 40


@dataclass(frozen=True)
class Entry:
    """One task, in DLComm's terms."""

    name: str
    where: str
    placement: OnNodes
    verify: bool
    collective: str
    reduction: str
    wishes: Wishes
    iterations: int
    warmup: int
    matmul: bool
    dtype: str
    count: int

    @property
    def operation(self) -> str:
        return OPERATIONS.get(self.collective.removesuffix("single"))


@dataclass(frozen=True)
class Config:
    framework: str
    backend: str
    extended_logging: bool
    barrier: bool
    device: str
    from_host: bool
    entries: list[Entry]
    idle_overrides: list[str]  # tasks that are overridden, but not run


def _whole_number(value: Any, where: str, least: int, most: int) -> int:
    match = re.fullmatch(
        r"\+?(\d{1,18})(?:\.0{0,2})?(?:e\+?(\d{1,2}))?", str(value).replace("_", "").lower(), re.ASCII
    )
    if not match or not least <= (number := int(match[1]) * 10 ** int(match[2] or 0)) <= most:
        raise UsageError(f"{where}: {quoted(value)} is not a whole number from {least} to {most}")
    return int(number)


class _Section:
    def __init__(self, content: Any, where: str, keys: Sequence[str], separator: str = ".") -> None:
        if not isinstance(content, dict):
            raise UsageError(f"{where}: {quoted(content)} is not valid; it takes the keys {', '.join(keys)}")
        self.where, self._prefix = where, where + separator
        self._values: dict[str, Any] = {}
        for key, value in content.items():
            if (name := Names(keys).get(key, f"{where}: the key")) in self._values:
                raise UsageError(f"{where}: the key {name} appears twice")
            self._values[name] = value

    def has(self, key: str) -> bool:
        return self._values.get(key) not in (None, "", "None", "none")

    def get(self, key: str, hint: str = "") -> tuple[Any, str]:
        """The value, and where it stands."""
        if self._values.get(key) is None:
            raise UsageError(f"{self._prefix}{key} is {'empty' if key in self._values else 'missing'}{hint}")
        return self._values[key], self._prefix + key

    def choice(self, key: str, names: Names) -> str:
        return names.get(*self.get(key, f"; choose from {', '.join(names)}"))

    def number(self, key: str, least: int, most: int) -> int:
        return _whole_number(*self.get(key), least, most)

    def items(self, key: str) -> list[Any]:
        value, _ = self.get(key)
        if isinstance(value, list) and len(value) != 1:
            return value
        return [
            part.strip() for part in re.split("[,;]", str(value[0] if isinstance(value, list) else value))
        ]


def _placement(task: _Section) -> OnNodes:
    nodes = task.number("num_compute_nodes", 1, MAX_RANKS)
    per_node = task.number("num_devices_per_node", 1, MAX_RANKS // nodes)
    where = f"{task.where}.device_ids_per_node"
    ids = tuple(_whole_number(item, where, 0, 1 << 16) for item in task.items("device_ids_per_node"))
    if len(ids) != per_node or len(set(ids)) < len(ids):
        raise UsageError(
            f"{where}: {quoted(list(ids))} is not {per_node} different ids, as num_devices_per_node says"
        )
    return OnNodes(task.choice("comm_group", _GROUPS), nodes, ids)


def _count(payload: _Section, dtype: str) -> int:
    if payload.has("count") == payload.has("buffer_size"):
        raise UsageError(f"{payload.where}: set one of count and buffer_size, and leave the other empty")
    if payload.has("count"):
        return payload.number("count", 1, _LARGEST)
    text, where = payload.get("buffer_size")
    count, remainder = divmod(parse_size(text, where), ELEMENT_BYTES[dtype])
    if remainder:
        raise UsageError(
            f"{where}: {quoted(text)} is not whole elements of {dtype}, {ELEMENT_BYTES[dtype]} B each"
        )
    if not 0 < count <= _LARGEST:
        raise UsageError(f"{where}: {quoted(text)} is not from 1 to {_LARGEST} elements")
    return count


def _wishes(collective: _Section) -> Wishes:
    wishes: Wishes = {}
    for level in ("up", "out"):
        if (
            collective.has(key := f"scale_{level}_algorithm")
            and (wish := str(collective.get(key)[0]).lower()) != "default"
        ):
            wishes[level] = wish
    return wishes


def _entry(name: str, content: Any, path: Path) -> Entry:
    task = _Section(content, f"{path}: {printable(name)}", _TASK)
    collective = _Section(*task.get("collective"), _COLLECTIVE)
    kind = collective.choice("collective_name", _COLLECTIVES)
    reduces = OPERATIONS.find(kind) in REDUCING
    reduction = (
        collective.choice("collective_op", REDUCTIONS) if reduces or collective.has("collective_op") else ""
    )
    dtype, count = "float32", 0
    if kind != "barrier" or collective.has("payload"):
        payload = _Section(*collective.get("payload"), _PAYLOAD)
        dtype = payload.choice("dtype", DTYPES)
        count = 0 if kind == "barrier" else _count(payload, dtype)
    return Entry(
        name=printable(name),
        where=collective.where,
        placement=_placement(task),
        verify=is_on(*task.get("verify_correctness")),
        collective=kind,
        reduction=reduction if reduces else "",
        wishes=_wishes(collective),
        iterations=collective.number("iterations", 1, MAX_ITERATIONS),
        warmup=collective.number("warmup_iterations", 0, MAX_ITERATIONS)
        if collective.has("warmup_iterations")
        else 0,
        matmul=collective.has("add_mxm_compute") and is_on(*collective.get("add_mxm_compute")),
        dtype=dtype,
        count=count,
    )


def _order(top: _Section, tasks: dict[str, Any], path: Path) -> list[str]:
    where, known = f"{path}: order_of_run", Names(tasks)
    if not tasks:
        raise UsageError(f"{where}: the file defines no task")
    value, _ = top.get("order_of_run")
    only = value[0] if isinstance(value, list) and len(value) == 1 else value
    wanted = [only] if isinstance(only, str) and only in tasks else top.items("order_of_run")
    order = [name if isinstance(name, str) and name in tasks else known.get(name, where) for name in wanted]
    if len(set(order)) < len(order) or not order:
        twice = [name for index, name in enumerate(order) if name in order[:index]]
        raise UsageError(
            f"{where}: {quoted(twice[0])} is listed twice" if twice else f"{where}: it lists no task"
        )
    return order


def read_config(path: Path, overrides: Sequence[str]) -> Config:
    tree = compose(path, overrides, _OPTIONAL)
    settings = {
        key: value for key, value in tree.items() if Names(_TOP).find(key) and not isinstance(value, dict)
    }
    tasks = {
        key: value
        for key, value in tree.items()
        if key not in settings and (isinstance(value, dict) or str(value).startswith("${"))
    }
    # Other plain values serve interpolation, unless one looks like a missing key.
    missing = [key for key in _TOP if folded(key) not in map(folded, settings)]
    settings |= {
        key: value
        for key, value in tree.items()
        if key not in tasks and missing and closest(key, missing, 0.75)
    }
    for key in tree:
        if (
            key not in tasks
            and Names([*_TASK, *_COLLECTIVE, *_PAYLOAD]).find(key)
            and f"${{{key}}}" not in str(tree)
        ):
            raise UsageError(f"{path}: {key} belongs inside a task; has it lost its indent?")
    resolve = Interpolation(tree, path).of
    top = _Section({key: resolve(key) for key in settings}, str(path), _TOP, ": ")
    order = _order(top, tasks, path)
    overridden = dict.fromkeys(
        argument.lstrip("+~").partition("=")[0].partition(".")[0] for argument in overrides
    )
    return Config(
        idle_overrides=[
            name
            for name in overridden
            if name in tasks and name not in order and f"${{{name}." not in str(tree)
        ],
        framework=top.choice("framework", FRAMEWORKS),
        backend=backend_named(*top.get("ccl_backend")),
        extended_logging=is_on(*top.get("extended_logging")),
        barrier=is_on(*top.get("barrier")),
        device=top.choice("device_type", DEVICES),
        from_host=top.choice("memory_source", _SOURCES) == "host",
        entries=[_entry(name, resolve(name), path) for name in order],
    )
