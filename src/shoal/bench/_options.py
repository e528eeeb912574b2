"""The options that all kinds of benchmark share, and helpers to declare and parse a kind's own options."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import typer

from shoal._backends import queues_on_a_stream
from shoal._names import Names, parse_bool
from shoal.bench._backends import DEVICES, FRAMEWORKS, Target, backend_named
from shoal.bench._task import MAX_ITERATIONS, MAX_RANKS
from shoal.errors import UsageError
from shoal.units import MIB

NAMES = "NAME[,NAME]"
MAX_SHRUNK_BYTES = 4 * MIB  # the largest buffer under --shrink
_DEFAULT_TARGET = Target("pytorch", (), "cpu")


def option(flags: str, metavar: str | None, text: str, panel: str | None = None, **more: Any) -> Any:
    return typer.Option(
        *flags.split(), metavar=metavar, help=text, rich_help_panel=panel, show_default=False, **more
    )


def argument(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text, show_default=False)


def is_setting(word: str) -> bool:
    """Whether an argument is like `key=value` or `~key`, and not a path."""
    return ("=" in word and "/" not in word.partition("=")[0]) or (word.startswith("~") and "/" not in word)


def split_list(text: str, flag: str) -> list[str]:
    if items := [item.strip() for item in text.split(",") if item.strip()]:
        return list(dict.fromkeys(items))
    raise UsageError(f"{flag} is empty")


def says_all(text: str) -> bool:
    return "all" in (item.strip().lower() for item in text.split(","))


def parse_names(text: str, names: Names, flag: str) -> list[str]:
    """Returns the names in a comma-separated list, in which "all" stands for every name."""
    if says_all(text):
        return list(names)
    items, allowed = split_list(text, flag), Names([*names, "all"])
    return list(dict.fromkeys(allowed.get(names.find(item) or item, flag) for item in items))


# These declare an option in one of the help's panels.
_ranks = partial(option, panel="Ranks and backends")
_timing = partial(option, panel="Timing and verification")
_BACKEND_HELP = "Compare these torch.distributed backends. Default: shoal,gloo on a CPU, nccl on a GPU."
_DEVICE_HELP = "Use cpu or gpu. Default: gpu if a backend needs it."
_ITERS_HELP = "Time N iterations. Default: about a second's worth."
_TIMEOUT_HELP = "Fail a call after this long. Default: 300."


@dataclass(frozen=True)
class Options:
    """A field is None if its flag was not given."""

    label: str = ""  # how the user named the kind, for messages: "bench pairs" or "--pairs"
    ranks: Annotated[int | None, _ranks("-n --ranks", "N", "Start N local ranks.", min=1, max=MAX_RANKS)] = (
        None
    )
    ranks_per_node: Annotated[
        int | None, _ranks("--ranks-per-node", "N", "Simulate nodes of N ranks.", min=1)
    ] = None
    backend: Annotated[str | None, _ranks("--backend", NAMES, _BACKEND_HELP)] = None
    framework: Annotated[str | None, _ranks("--framework", "NAME", "Use pytorch (default) or jax.")] = None
    device: Annotated[str | None, _ranks("--device", "NAME", _DEVICE_HELP)] = None
    shrink: Annotated[bool, _ranks("--shrink", None, "Scale the run down to this machine's CPU.")] = False
    iterations: Annotated[int | None, _timing("--iters", "N", _ITERS_HELP, min=1, max=MAX_ITERATIONS)] = None
    warmup: Annotated[
        int | None,
        _timing(
            "-w --warmup --warmup_iters", "N", "Run N untimed iterations first.", min=0, max=MAX_ITERATIONS
        ),
    ] = None
    check: Annotated[str | None, _timing("-c --check", "0|1", "Verify the results (default), or not.")] = None
    barrier: Annotated[
        bool | None, _timing("--barrier/--no-barrier", None, "Run a barrier before every call.")
    ] = None
    timeout: Annotated[float, _timing("--timeout", "SECONDS", _TIMEOUT_HELP, min=0.1, max=1e6)] = 300.0

    def verify(self, default: bool) -> bool:
        if self.check is None:
            return default
        # In nccl-tests, -c is the number of iterations to check, so any number above 0 means yes.
        return int(self.check[:9]) > 0 if self.check.isdecimal() else parse_bool(self.check, "--check")

    def target(self, default: Target = _DEFAULT_TARGET) -> Target:
        """What the flags ask for, with `default` in place of the flags that were not given."""
        names = [] if self.backend is None else split_list(self.backend, "--backend")
        backends = tuple(dict.fromkeys(backend_named(name, "--backend") for name in names))
        framework = default.framework if self.framework is None else self.framework
        framework = FRAMEWORKS.get(framework, "--framework")
        device = "gpu" if any(map(queues_on_a_stream, backends)) else default.device
        device = DEVICES.get(device if self.device is None else self.device, "--device")
        usual = ("nccl",) if device == "gpu" else ("gloo",) if framework == "jax" else ("shoal", "gloo")
        return Target(framework, backends or default.backends or usual, device)

    def task_fields(self, notes: list[str], error_for_jax: str = "") -> dict[str, Any]:
        """The fields of a `Task` that these options set. What --shrink changes is added to `notes`."""
        target = self.target()
        if error_for_jax and target.framework == "jax":
            raise UsageError(error_for_jax)
        target = target.on_this_cpu(notes) if self.shrink else target
        target.check()
        timing = {"iterations": self.iterations, "warmup": self.warmup, "barrier": bool(self.barrier)}
        return target._asdict() | timing | {"verify": self.verify(default=True)}
