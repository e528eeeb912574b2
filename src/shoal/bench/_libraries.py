"""What each communication library is called, how it is told an algorithm, and how it says which it took."""

import re
from collections.abc import Sequence
from importlib.metadata import entry_points

from shoal._algorithms import VARIABLES, Level, algorithms_of
from shoal._backends import is_nccl, queues_on_a_stream
from shoal._names import Names, folded, quoted
from shoal.errors import UsageError
from shoal.ops import COLLECTIVES

_BACKENDS = ("nccl", "rccl", "xccl", "ccl", "gloo", "mpi", "shoal")
_NCCL_ALGORITHMS = (
    "tree",
    "ring",
    "collnetdirect",
    "collnetchain",
    "nvls",
    "nvlstree",
    "pat",
)  # as NCCL numbers them
_NCCL_PROTOCOLS = ("ll", "ll128", "simple")
_NCCL_TUNES = ("all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter")
_NCCL_LINE = re.compile(r"(?:(\w+): )?(\d+) Bytes -> Algo (\w+) proto (\w+)")
_CCL_LINE = re.compile(r"selected (scale-out )?algo: coll (\w+), (?:count (\d+), )?algo (\w+)")
_LEVEL_NAMES: dict[Level, str] = {"up": "scale_up_algorithm", "out": "scale_out_algorithm"}

Wishes = dict[Level, str]


def backend_named(text: object, where: str) -> str:
    if isinstance(text, str) and (name := Names(_BACKENDS, oneccl="ccl").find(text)):
        return name
    plugins = [
        point.name
        for group in ("torch.backends", "torch.distributed.backends")
        for point in entry_points(group=group)
    ]
    return Names(dict.fromkeys([*_BACKENDS, "ucc", *plugins])).get(text, where)


def only_for_gpus(backend: str) -> bool:
    return queues_on_a_stream(backend)


def check_target(framework: str, backends: Sequence[str], device: str) -> None:
    for backend in backends:
        if only_for_gpus(backend) and device == "cpu":
            raise UsageError(
                f"{backend} runs on GPUs only, and the device is cpu; choose gpu, or use --shrink"
            )
    if framework == "jax":
        own = ("nccl", "rccl", "xccl", "ccl") if device == "gpu" else ("gloo", "mpi")
        if len(backends) > 1 or backends[0] not in own:
            raise UsageError(
                f"jax on a {device} takes one backend of {', '.join(own)}, not {', '.join(backends)}"
            )


def _for_shoal(operation: str, wishes: Wishes, where: str) -> dict[str, str]:
    operation = COLLECTIVES.get(operation)
    names = {
        level: algorithms_of(operation, level).get(
            wish, f"{where}.{_LEVEL_NAMES[level]}, for shoal's {operation}"
        )
        for level, wish in wishes.items()
    }
    return {VARIABLES[level]: f"{operation}={name}" for level, name in names.items() if name != "default"}


def _for_nccl(operation: str, wishes: Wishes, where: str) -> dict[str, str]:
    # DLComm's examples say "topo", which is oneCCL's word for choosing by the topology, as NCCL does anyway.
    allowed = Names(("default", *_NCCL_ALGORITHMS), topo="default")
    names = [allowed.get(wish, f"{where}.{_LEVEL_NAMES[level]}, for NCCL") for level, wish in wishes.items()]
    chosen = ",".join(dict.fromkeys(name for name in names if name != "default"))
    return {"NCCL_ALGO": f"{folded(operation)}:{chosen}"} if chosen and operation in _NCCL_TUNES else {}


def _for_ccl(operation: str, wishes: Wishes, where: str) -> dict[str, str]:
    name = {"reduce_scatter": "REDUCE_SCATTER", "all_to_all_v": "ALLTOALLV"}.get(
        operation, folded(operation).upper()
    )
    for level, wish in wishes.items():
        if not re.fullmatch(r"[\w:;,.-]{1,200}", wish, re.ASCII):
            raise UsageError(f"{where}.{_LEVEL_NAMES[level]}: {quoted(wish)} is not the name of an algorithm")
    return {f"CCL_{name}{'_SCALEOUT' if level == 'out' else ''}": wish for level, wish in wishes.items()}


def algorithm_variables(backend: str, operation: str, wishes: Wishes, where: str) -> dict[str, str]:
    """Empty if the backend has no such choice."""
    if not wishes:
        return {}
    if backend == "shoal" and COLLECTIVES.find(operation):
        return _for_shoal(operation, wishes, where)
    if is_nccl(backend):
        variables = _for_nccl(operation, wishes, where)
        return (
            variables | {"RCCL_ALGO": variables["NCCL_ALGO"]}
            if variables and backend == "rccl"
            else variables
        )
    return _for_ccl(operation, wishes, where) if backend in ("ccl", "xccl") else {}


def logging_variables(backends: Sequence[str]) -> dict[str, str]:
    variables = {"CCL_LOG_LEVEL": "debug"} if {"ccl", "xccl"} & set(backends) else {}
    if any(map(is_nccl, backends)):
        variables |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "COLL,TUNING"}
    return variables


def _named(text: str, names: Sequence[str]) -> str:
    return names[int(text)] if text.isdecimal() and int(text) < len(names) else text.lower()


def algorithm_in_log(text: str, backend: str, operation: str) -> str:
    """Barriers show up as small calls, so the largest counts."""
    wanted = folded(operation).removesuffix("v")
    if is_nccl(backend):
        calls = [call for call in _NCCL_LINE.findall(text) if folded(call[0]) in (wanted, "")]
        if not calls or operation not in _NCCL_TUNES:
            return ""
        _, _, algorithm, protocol = max(calls, key=lambda call: int(call[1]))
        return f"{_named(algorithm, _NCCL_ALGORITHMS)} ({_named(protocol, _NCCL_PROTOCOLS)})"
    spellings = (wanted, wanted + "v", "bcast" if operation == "broadcast" else "")
    calls = [call for call in _CCL_LINE.findall(text) if folded(call[1]) in spellings]
    by_level = {call[0]: call[3] for call in sorted(calls, key=lambda call: int(call[2] or 1 << 62))}
    return (
        ", ".join(level + name for level, name in sorted(by_level.items()))
        if backend in ("ccl", "xccl")
        else ""
    )


def describe_choice(up: str, out: str) -> str:
    return ", ".join(f"{level} {name}" for level, name in (("up", up), ("out", out)) if name != "default")
