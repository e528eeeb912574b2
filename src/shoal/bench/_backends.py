"""Knows each backend's name and devices, how to select its algorithms, and how to find them in its log."""

import re
from collections.abc import Sequence
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import NamedTuple

from shoal._algorithms import VARIABLES, Level, algorithms_of
from shoal._backends import is_nccl, queues_on_a_stream
from shoal._names import Names, normalize_name, quoted
from shoal.errors import UsageError
from shoal.ops import COLLECTIVES

FRAMEWORKS = Names(("pytorch", "jax"), torch="pytorch")
DEVICES = Names(("cpu", "gpu"), cuda="gpu", xpu="gpu", rocm="gpu")
_BACKENDS = ("nccl", "rccl", "xccl", "ccl", "gloo", "mpi", "shoal")
_ONECCL = ("ccl", "xccl")
# Older versions of NCCL log these by their index.
_NCCL_ALGORITHMS = ("tree", "ring", "collnetdirect", "collnetchain", "nvls", "nvlstree", "pat")
_NCCL_PROTOCOLS = ("ll", "ll128", "simple")
_NCCL_TUNABLE = ("all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter")
# The log lines that name an algorithm: (operation, bytes, algorithm, protocol) for NCCL,
# and (level, operation, count, algorithm) for oneCCL.
_NCCL_LINE = re.compile(r"(?:(\w+): )?(\d+) Bytes -> Algo (\w+) proto (\w+)")
_ONECCL_LINE = re.compile(r"selected (scale-out )?algo: coll (\w+), (?:count (\d+), )?algo (\w+)")

# The algorithms that a config requests within a node ("up") and between nodes ("out").
Algorithms = dict[Level, str]


class Target(NamedTuple):
    """What a task runs on."""

    framework: str
    backends: tuple[str, ...]
    device: str

    def check(self) -> None:
        for backend in self.backends:
            if queues_on_a_stream(backend) and self.device == "cpu":
                raise UsageError(
                    f"{backend} runs on GPUs only, and the device is cpu; choose gpu, or use --shrink"
                )
        jax_backends = ("nccl", "rccl", "xccl", "ccl") if self.device == "gpu" else ("gloo", "mpi")
        if self.framework == "jax" and (len(self.backends) > 1 or self.backends[0] not in jax_backends):
            given = ", ".join(self.backends)
            raise UsageError(
                f"jax on a {self.device} takes one backend of {', '.join(jax_backends)}, not {given}"
            )

    def on_this_cpu(self, notes: list[str]) -> "Target":
        """The closest target that runs on this machine's CPU, for --shrink. Each change is added to `notes`."""
        if self.framework == "jax" and find_spec("jax"):
            new = Target("jax", ("gloo",), "cpu")
        else:
            backends = ("gloo" if name == "gloo" else "shoal" for name in self.backends)
            new = Target("pytorch", tuple(dict.fromkeys(backends)), "cpu")
        changes = {
            "framework": (self.framework, new.framework),
            "backend": (",".join(self.backends), ",".join(new.backends)),
            "device": (self.device, new.device),
        }
        notes += [f"shrunk: {what} {old} -> {now}" for what, (old, now) in changes.items() if old != now]
        return new


def backend_named(text: object, where: str) -> str:
    if isinstance(text, str) and (name := Names(_BACKENDS, oneccl="ccl").find(text)):
        return name
    groups = ("torch.backends", "torch.distributed.backends")
    plugins = [point.name for group in groups for point in entry_points(group=group)]
    return Names(dict.fromkeys([*_BACKENDS, "ucc", *plugins])).get(text, where)


def algorithm_variables(backend: str, operation: str, requested: Algorithms, where: str) -> dict[str, str]:
    """The environment variables that select the algorithms. There are none if the backend offers no choice."""
    variables: dict[str, str] = {}
    for_nccl: dict[str, None] = {}  # an ordered set; NCCL takes one list for both levels
    for level, name in requested.items():
        key = f"{where}.scale_{level}_algorithm"
        if backend == "shoal" and (collective := COLLECTIVES.find(operation)):
            name = algorithms_of(collective, level).get(name, f"{key}, for shoal's {collective}")
            if name != "default":
                variables[VARIABLES[level]] = f"{collective}={name}"
        elif is_nccl(backend):
            # DLComm's examples say "topo", oneCCL's word for choosing by the topology, which NCCL does anyway.
            name = Names(("default", *_NCCL_ALGORITHMS), topo="default").get(name, f"{key}, for NCCL")
            if name != "default" and operation in _NCCL_TUNABLE:
                for_nccl[name] = None
        elif backend in _ONECCL:
            if not re.fullmatch(r"[\w:;,.-]{1,200}", name, re.ASCII):
                raise UsageError(f"{key}: {quoted(name)} is not the name of an algorithm")
            spelling = operation if operation == "reduce_scatter" else normalize_name(operation)
            variables[f"CCL_{spelling.upper()}{'_SCALEOUT' if level == 'out' else ''}"] = name
    if for_nccl:
        names = ("NCCL_ALGO", "RCCL_ALGO") if backend == "rccl" else ("NCCL_ALGO",)
        return dict.fromkeys(names, f"{normalize_name(operation)}:{','.join(for_nccl)}")
    return variables


def logging_variables(backends: Sequence[str]) -> dict[str, str]:
    variables = {"CCL_LOG_LEVEL": "debug"} if set(_ONECCL) & set(backends) else {}
    if any(map(is_nccl, backends)):
        variables |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "COLL,TUNING"}
    return variables


def _name_or_index(text: str, names: Sequence[str]) -> str:
    return names[int(text)] if text.isdecimal() and int(text) < len(names) else text.lower()


def algorithm_in_log(text: str, backend: str, operation: str) -> str:
    """The algorithm of the largest call in a backend's log. Smaller calls may be barriers."""
    wanted = normalize_name(operation).removesuffix("v")
    if is_nccl(backend):
        calls = [call for call in _NCCL_LINE.findall(text) if normalize_name(call[0]) in (wanted, "")]
        if not calls or operation not in _NCCL_TUNABLE:
            return ""
        _, _, algorithm, protocol = max(calls, key=lambda call: int(call[1]))
        return f"{_name_or_index(algorithm, _NCCL_ALGORITHMS)} ({_name_or_index(protocol, _NCCL_PROTOCOLS)})"
    spellings = (wanted, wanted + "v", "bcast" if operation == "broadcast" else "")
    calls = [call for call in _ONECCL_LINE.findall(text) if normalize_name(call[1]) in spellings]
    by_level = {call[0]: call[3] for call in sorted(calls, key=lambda call: int(call[2] or 1 << 62))}
    return ", ".join(level + name for level, name in sorted(by_level.items())) if backend in _ONECCL else ""


def describe_algorithms(up: str | None, out: str | None) -> str:
    levels = ("up", up), ("out", out)
    return ", ".join(f"{level} {name}" for level, name in levels if name not in (None, "default"))
