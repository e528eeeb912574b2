"""What is to be measured, whichever way it was asked for."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from shoal._names import Names
from shoal.bench._placement import OnNodes, Placement, Topology
from shoal.errors import UsageError
from shoal.ops import ELEMENT_BYTES, IN_BLOCKS
from shoal.results import Measurement, Scan, Status, Step
from shoal.units import format_size
from shoal.workloads import Action, Workload

MAX_ITERATIONS = 1_000_000
MAX_RANKS = 1 << 24
FRAMEWORKS = Names(("pytorch", "jax"), torch="pytorch")
DEVICES = Names(("cpu", "gpu"), cuda="gpu", xpu="gpu", rocm="gpu")
_JAX_OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")

Outcome = Measurement | Step | Scan


@dataclass(frozen=True)
class Traffic:
    """One call. Its root and peers count within the group."""

    operation: str
    dtype: str
    size_bytes: int
    reduction: str = ""
    root: int = 0
    as_lists: bool = False
    send_to: tuple[int, ...] = (1,)
    receive_from: tuple[int, ...] = (-1,)
    tag: int = 0

    @property
    def elements(self) -> int:
        return self.size_bytes // ELEMENT_BYTES[self.dtype]

    def block(self, ranks: int) -> int:
        return self.elements // ranks if self.operation in IN_BLOCKS else self.elements

    def uneven_start(self, rank: int, ranks: int) -> int:
        """Where all_to_all_v's block for `rank` begins. Blocks grow with their destination, like experts' loads."""
        return self.elements * rank * (rank + 1) // (ranks * (ranks + 1))

    def why_not(self, framework: str) -> str:
        if self.reduction == "avg" and (ELEMENT_BYTES[self.dtype] == 1 or "int" in self.dtype):
            return f"avg needs a float of 16 bits or more, not {self.dtype}"
        if framework != "jax":
            return ""
        if self.operation not in _JAX_OPERATIONS:
            return f"jax has no {self.operation}; choose from {', '.join(_JAX_OPERATIONS)}"
        allowed = ("sum", "max", "min", "avg") if self.operation == "all_reduce" else ("sum",)
        if self.reduction and self.reduction not in allowed:
            return f"jax has no {self.reduction} for {self.operation}; choose from {', '.join(allowed)}"
        return ""


@dataclass(frozen=True, kw_only=True)
class Task:
    """The backends of a task take turns."""

    name: str = ""
    backends: tuple[str, ...]
    framework: str = "pytorch"
    device: str = "cpu"
    placement: Placement
    iterations: int | None = None  # None: as many as a short time allows
    warmup: int | None = None
    verify: bool = True
    variables: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.name

    def outcome(self, backend: str, status: Status, detail: str = "") -> Outcome:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class CallTask(Task):
    traffic: Traffic
    barrier: bool = False
    from_host: bool = False
    matmul: bool = False
    variant: str = ""

    def __str__(self) -> str:
        size = "" if self.traffic.operation == "barrier" else f" of {format_size(self.traffic.size_bytes)}"
        return f"{self.name + ': ' if self.name else ''}{self.traffic.operation}{size}"

    def outcome(self, backend: str, status: Status, detail: str = "") -> Measurement:
        return Measurement(
            task=self.name,
            backend=backend,
            framework=self.framework,
            device=self.device,
            operation=self.traffic.operation,
            reduction=self.traffic.reduction,
            dtype=self.traffic.dtype,
            size_bytes=self.traffic.size_bytes,
            ranks=self.placement.size,
            groups=self.placement.groups,
            layout=self.placement.name,
            variant=self.variant,
            barrier=self.barrier,
            status=status,
            detail=detail,
        )


@dataclass(frozen=True, kw_only=True)
class TransferTask(CallTask):
    """In each pair, the lower rank reads or writes the other's memory."""

    block_bytes: int


@dataclass(frozen=True, kw_only=True)
class ExpertTask(CallTask):
    """A dispatch or a combine. Its size is that of one rank's tokens."""

    routing: str
    mode: str
    tokens: int
    hidden: int
    top_k: int
    experts: int


@dataclass(frozen=True, kw_only=True)
class ProgramTask(Task):
    """Many calls, which are timed as one step."""

    compute: bool

    def outcome(self, backend: str, status: Status, detail: str = "") -> Step:
        return Step(
            compute=self.compute,
            is_replay=isinstance(self, ReplayTask),
            task=self.name,
            backend=backend,
            device=self.device,
            ranks=self.placement.size,
            status=status,
            detail=detail,
        )


@dataclass(frozen=True, kw_only=True)
class StepTask(ProgramTask):
    workload: Workload


@dataclass(frozen=True, kw_only=True)
class ReplayTask(ProgramTask):
    programs: list[list[Action]]  # by rank
    groups: dict[str, list[int]]


@dataclass(frozen=True, kw_only=True)
class ScanTask(Task):
    traffic: Traffic

    def outcome(self, backend: str, status: Status, detail: str = "") -> Scan:
        return Scan(
            backend=backend,
            ranks=self.placement.size,
            size_bytes=self.traffic.size_bytes,
            status=status,
            detail=detail,
        )


@dataclass
class Run:
    tasks: list[Task]
    ranks: int
    ranks_per_node: int | None = None  # if nodes are simulated
    timeout: float = 300.0
    extended_logging: bool = False
    notes: list[str] = field(default_factory=list)

    def shortfalls_on_one_host(self) -> list[str]:
        """For each task, why it could not run."""
        ranks, per_node = range(self.ranks), self.ranks_per_node or self.ranks
        nodes: Any = [ranks[start : start + per_node] for start in ranks[::per_node]]
        return [task.placement.shortfall(Topology(nodes, [])) for task in self.tasks]

    def phases(self) -> list[list[Task]]:
        """Libraries read their variables once, and JAX takes its device once, so a change needs new processes."""

        def fixed_at_start(task: Task) -> object:
            on_chosen_devices = (
                task.framework == "jax" and task.device == "gpu" and isinstance(task.placement, OnNodes)
            )
            return task.variables, getattr(task.placement, "device_ids", None) if on_chosen_devices else None

        phases = [list(tasks) for _, tasks in groupby(self.tasks, fixed_at_start)]
        if len(phases) > 1 and any("mpi" in task.backends for task in self.tasks):
            raise UsageError(
                "these tasks need several processes per rank, and MPI starts only once; run mpi by itself"
            )
        return phases
