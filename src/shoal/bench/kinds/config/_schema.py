"""Reads a DLComm config, and validates it key by key."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from shoal._names import Names, closest_name, normalize_name, parse_bool, printable, quoted
from shoal.bench._backends import DEVICES, FRAMEWORKS, Algorithms, Target, backend_named
from shoal.bench._placement import OnNodes
from shoal.bench._task import MAX_ITERATIONS, MAX_RANKS
from shoal.bench.kinds.config._compose import Override, compose
from shoal.bench.kinds.config._interpolation import Interpolation
from shoal.errors import UsageError
from shoal.ops import DTYPES, ELEMENT_BYTES, OPERATIONS, REDUCING, REDUCTIONS
from shoal.units import parse_size

# The keys that each level of a config may have.
_TOP = ["framework", "ccl_backend", "extended_logging", "barrier", "device_type", "memory_source"]
_TOP += ["order_of_run"]
_TASK = ["comm_group", "num_compute_nodes", "num_devices_per_node", "device_ids_per_node"]
_TASK += ["verify_correctness", "collective"]
_COLLECTIVE = ["collective_name", "iterations", "payload", "collective_op", "scale_up_algorithm"]
_COLLECTIVE += ["scale_out_algorithm", "warmup_iterations", "add_mxm_compute"]
_PAYLOAD = ["dtype", "count", "buffer_size"]
_OPTIONAL = [*_COLLECTIVE[3:], *_PAYLOAD[1:]]  # An override may set these even if the file lacks them.
_GROUPS = Names(("flatview", "within_node", "across_node"))
_SOURCES = Names(("gpu", "host"), cpu="host", device="gpu")
_COLLECTIVE_NAMES = Names([*map(normalize_name, OPERATIONS), "alltoallsingle"], bcast="broadcast")
_MAX_ELEMENTS = 1 << 40


@dataclass(frozen=True)
class TaskConfig:
    """One task as the config gives it. `count` is the number of elements in one rank's tensor."""

    name: str
    where: str  # the file and the key, for error messages
    placement: OnNodes
    verify: bool
    collective: str  # as DLComm spells it, such as "alltoallsingle"
    reduction: str
    algorithms: Algorithms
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
    target: Target
    extended_logging: bool
    barrier: bool
    from_host: bool
    tasks: list[TaskConfig]
    overridden_but_not_run: list[str]


def _whole_number(value: Any, where: str, minimum: int, maximum: int) -> int:
    text = str(value).replace("_", "").lower()  # such as 1000, 1000.0 or 1e3
    match = re.fullmatch(r"\+?(\d{1,18})(?:\.0{0,2})?(?:e\+?(\d{1,2}))?", text, re.ASCII)
    if not match or not minimum <= (number := int(match[1]) * 10 ** int(match[2] or 0)) <= maximum:
        raise UsageError(f"{where}: {quoted(value)} is not a whole number from {minimum} to {maximum}")
    return int(number)


class _Section:
    """A mapping in the config that may have only the given keys, in any spelling."""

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
        """Returns the value, and its file and key for error messages."""
        if self._values.get(key) is None:
            raise UsageError(f"{self._prefix}{key} is {'empty' if key in self._values else 'missing'}{hint}")
        return self._values[key], self._prefix + key

    def choice(self, key: str, names: Names) -> str:
        return names.get(*self.get(key, f"; choose from {', '.join(names)}"))

    def number(self, key: str, minimum: int, maximum: int) -> int:
        return _whole_number(*self.get(key), minimum, maximum)

    def items(self, key: str) -> list[Any]:
        value, _ = self.get(key)
        if isinstance(value, list) and len(value) != 1:
            return value
        text = str(value[0] if isinstance(value, list) else value)
        return [part.strip() for part in re.split("[,;]", text)]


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
        return payload.number("count", 1, _MAX_ELEMENTS)
    text, where = payload.get("buffer_size")
    count, remainder = divmod(parse_size(text, where), ELEMENT_BYTES[dtype])
    if remainder:
        raise UsageError(
            f"{where}: {quoted(text)} is not whole elements of {dtype}, {ELEMENT_BYTES[dtype]} B each"
        )
    if not 0 < count <= _MAX_ELEMENTS:
        raise UsageError(f"{where}: {quoted(text)} is not from 1 to {_MAX_ELEMENTS} elements")
    return count


def _algorithms(collective: _Section) -> Algorithms:
    algorithms: Algorithms = {}
    for level in ("up", "out"):
        key = f"scale_{level}_algorithm"
        if collective.has(key) and (name := str(collective.get(key)[0]).lower()) != "default":
            algorithms[level] = name
    return algorithms


def _task_config(name: str, content: Any, path: Path) -> TaskConfig:
    task = _Section(content, f"{path}: {printable(name)}", _TASK)
    collective = _Section(*task.get("collective"), _COLLECTIVE)
    collective_name = collective.choice("collective_name", _COLLECTIVE_NAMES)
    reduces = OPERATIONS.find(collective_name) in REDUCING
    reduction, dtype, count, warmup = "", "float32", 0, 0
    if reduces or collective.has("collective_op"):
        reduction = collective.choice("collective_op", REDUCTIONS)
    if collective.has("warmup_iterations"):
        warmup = collective.number("warmup_iterations", 0, MAX_ITERATIONS)
    if collective_name != "barrier" or collective.has("payload"):
        payload = _Section(*collective.get("payload"), _PAYLOAD)
        dtype = payload.choice("dtype", DTYPES)
        count = 0 if collective_name == "barrier" else _count(payload, dtype)
    return TaskConfig(
        name=printable(name),
        where=collective.where,
        placement=_placement(task),
        verify=parse_bool(*task.get("verify_correctness")),
        collective=collective_name,
        reduction=reduction if reduces else "",
        algorithms=_algorithms(collective),
        iterations=collective.number("iterations", 1, MAX_ITERATIONS),
        warmup=warmup,
        matmul=collective.has("add_mxm_compute") and parse_bool(*collective.get("add_mxm_compute")),
        dtype=dtype,
        count=count,
    )


def _order(top: _Section, tasks: list[str], path: Path) -> list[str]:
    where, known = f"{path}: order_of_run", Names(tasks)
    if not tasks:
        raise UsageError(f"{where}: the file defines no task")
    value, _ = top.get("order_of_run")
    only = value[0] if isinstance(value, list) and len(value) == 1 else value
    wanted = [only] if isinstance(only, str) and only in tasks else top.items("order_of_run")
    order = [name if isinstance(name, str) and name in tasks else known.get(name, where) for name in wanted]
    if not order:
        raise UsageError(f"{where}: it lists no task")
    if twice := [name for name, count in Counter(order).items() if count > 1]:
        raise UsageError(f"{where}: {quoted(twice[0])} is listed twice")
    return order


def _may_be_a_task(value: Any) -> bool:
    """A reference, which is still deferred as bytes, may resolve to a mapping."""
    return isinstance(value, dict) or (isinstance(value, bytes) and value.startswith(b"${"))


def _split_top_level(tree: dict[str, Any], path: Path) -> tuple[list[str], list[str]]:
    """Returns the keys that are settings, and those that may be tasks. The others exist only for `${...}`."""
    settings = [key for key in tree if Names(_TOP).find(key) and not isinstance(tree[key], dict)]
    tasks = [key for key in tree if key not in settings and _may_be_a_task(tree[key])]
    missing = [key for key in _TOP if normalize_name(key) not in map(normalize_name, settings)]
    for key in [key for key in tree if key not in tasks]:
        if Names([*_TASK, *_COLLECTIVE, *_PAYLOAD]).find(key) and f"${{{key}}}" not in str(tree):
            raise UsageError(f"{path}: {key} belongs inside a task; has it lost its indent?")
        if key not in settings and closest_name(key, missing, 0.75):
            settings.append(key)  # It looks like a misspelling of a missing setting, and is reported as one.
    return settings, tasks


def read_config(path: Path, arguments: Sequence[str]) -> Config:
    overrides = [Override.parse(word) for word in arguments if not re.match(r"[+~]*hydra[./]", word)]
    composed = compose(path, overrides, _OPTIONAL)
    tree: Any = OmegaConf.to_container(composed)
    settings, tasks = _split_top_level(tree, path)
    resolve = Interpolation(composed, path).resolve
    top = _Section({key: resolve(key) for key in settings}, str(path), _TOP, separator=": ")
    order = _order(top, tasks, path)
    overridden = dict.fromkeys(override.key.partition(".")[0] for override in overrides)
    not_run = [name for name in overridden if name in tasks and name not in order]
    framework, backend = top.choice("framework", FRAMEWORKS), backend_named(*top.get("ccl_backend"))
    return Config(
        target=Target(framework, (backend,), top.choice("device_type", DEVICES)),
        extended_logging=parse_bool(*top.get("extended_logging")),
        barrier=parse_bool(*top.get("barrier")),
        from_host=top.choice("memory_source", _SOURCES) == "host",
        tasks=[_task_config(name, resolve(name), path) for name in order],
        overridden_but_not_run=[name for name in not_run if f"${{{name}." not in str(tree)],
    )
