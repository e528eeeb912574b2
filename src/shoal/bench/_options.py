"""What the command line says about any kind of run."""

from dataclasses import dataclass
from typing import TypedDict

from shoal.bench._libraries import backend_named, only_for_gpus
from shoal.bench._tasks import DEVICES, FRAMEWORKS
from shoal.errors import UsageError


def listed(text: str, flag: str) -> list[str]:
    if items := [item.strip() for item in text.split(",") if item.strip()]:
        return list(dict.fromkeys(items))
    raise UsageError(f"{flag} is empty")


class Timing(TypedDict):
    iterations: int | None
    warmup: int | None
    verify: bool


@dataclass(frozen=True)
class Options:
    """None stands for a flag that was not given."""

    ranks: int | None = None
    ranks_per_node: int | None = None
    backend: str | None = None
    framework: str | None = None
    device: str | None = None
    iterations: int | None = None
    warmup: int | None = None
    verify: bool | None = None
    barrier: bool | None = None
    shrink: bool = False

    def backends(self, *default: str) -> tuple[str, ...]:
        if self.backend is None:
            return default
        return tuple(
            dict.fromkeys(backend_named(name, "--backend") for name in listed(self.backend, "--backend"))
        )

    @property
    def timing(self) -> Timing:
        """As a Task's fields."""
        return Timing(iterations=self.iterations, warmup=self.warmup, verify=self.verify is not False)

    def framework_or(self, default: str) -> str:
        return default if self.framework is None else FRAMEWORKS.get(self.framework, "--framework")

    def device_or(self, default: str) -> str:
        return default if self.device is None else DEVICES.get(self.device, "--device")

    def target(self) -> tuple[str, tuple[str, ...], str]:
        """The framework, backends and device of a run that has no config."""
        framework = self.framework_or("pytorch")
        device = self.device_or("gpu" if any(map(only_for_gpus, self.backends())) else "cpu")
        usual = ("nccl",) if device == "gpu" else ("gloo",) if framework == "jax" else ("shoal", "gloo")
        return framework, self.backends(*usual), device
