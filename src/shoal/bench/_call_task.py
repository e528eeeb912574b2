"""The task that repeats one call, such as an all_reduce of 1 MiB. Most kinds of benchmark build on it."""

from dataclasses import dataclass

from shoal.bench._task import Outcome, Task
from shoal.ops import ELEMENT_BYTES, IN_BLOCKS, TABLE
from shoal.results import Measurement, Status
from shoal.units import MIB, format_size

MAX_CALLS_PER_ROUND = 32
_BYTES_PER_ROUND = {"cpu": 8 * MIB, "gpu": 256 * MIB}
_JAX_OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")


def buffers_per_round(size_bytes: int, device: str) -> int:
    return min(max(_BYTES_PER_ROUND[device] // max(size_bytes, 1), 1), MAX_CALLS_PER_ROUND)


def size_unit(operation: str, dtype: str, ranks: int) -> int:
    """A size must be a multiple of this many bytes, to give whole elements and equal blocks."""
    return ELEMENT_BYTES[dtype] * (ranks if operation in IN_BLOCKS else 1)


@dataclass(frozen=True)
class CallSpec:
    """The arguments of one call. The root is a rank within the group."""

    operation: str
    dtype: str
    size_bytes: int
    reduction: str = ""
    root: int = 0
    as_lists: bool = False  # whether all_to_all takes lists of tensors
    # The peers of send_recv, as offsets from the caller's rank in the group.
    send_to: tuple[int, ...] = (1,)
    receive_from: tuple[int, ...] = (-1,)
    tag: int = 0

    @property
    def elements(self) -> int:
        return self.size_bytes // ELEMENT_BYTES[self.dtype]

    def block_elements(self, ranks: int) -> int:
        return self.elements // ranks if self.operation in IN_BLOCKS else self.elements

    def uneven_start(self, rank: int, ranks: int) -> int:
        """Where all_to_all_v's block for `rank` begins. Higher ranks get larger blocks, as busy experts do."""
        return self.elements * rank * (rank + 1) // (ranks * (ranks + 1))

    def buffer_bytes(self, ranks: int) -> int:
        """The input and output together, on the rank that needs the most."""
        size = self.size_bytes
        buffers = TABLE[self.operation].buffers if self.operation in TABLE else "in_place"
        if buffers == "pairs":
            return size * (len(self.send_to) + len(self.receive_from))
        if buffers in ("gather", "scatter"):
            return size + size // ranks
        # The last rank of an all_to_all_v receives twice as much as it sends.
        return size * (3 if self.operation == "all_to_all_v" else 2 if buffers == "exchange" else 1)

    def why_unsupported(self, framework: str) -> str:
        """Returns an empty string if the framework can make this call."""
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
class CallTask(Task):
    measurer = "shoal.bench.ranks._call_measurer:CallMeasurer"

    call: CallSpec
    matmul: bool = False  # whether one matmul is timed beforehand
    variant: str = ""  # tells apart results of the same call, for example by their algorithm

    def __str__(self) -> str:
        size = "" if self.call.operation == "barrier" else f" of {format_size(self.call.size_bytes)}"
        return f"{self.name + ': ' if self.name else ''}{self.call.operation}{size}"

    @property
    def iterations_per_round(self) -> int:
        return 1 if self.barrier else min(self._max_calls_per_round(), self.iterations or MAX_CALLS_PER_ROUND)

    def _max_calls_per_round(self) -> int:
        """Each verified call of a round needs its own buffers, so a round of large calls is short."""
        return buffers_per_round(self.call.size_bytes, self.device) if self.verify else MAX_CALLS_PER_ROUND

    @property
    def buffer_copies(self) -> int:
        return self.iterations_per_round if self.verify else 1

    def bytes_per_rank(self) -> int:
        # JAX has arrays of its own, and never computes in place.
        copies = self.buffer_copies * (4 if self.framework == "jax" else 1)
        return self.call.buffer_bytes(self.placement.size) * copies

    def outcome(self, backend: str, status: Status, detail: str = "") -> Outcome:
        return Measurement(
            task=self.name,
            backend=backend,
            framework=self.framework,
            device=self.device,
            operation=self.call.operation,
            reduction=self.call.reduction,
            dtype=self.call.dtype,
            size_bytes=self.call.size_bytes,
            ranks=self.placement.size,
            groups=self.placement.groups,
            layout=self.placement.name,
            variant=self.variant,
            barrier=self.barrier,
            status=status,
            detail=detail,
        )

    def dry_run_cells(self) -> tuple[str, str, str, str]:
        call = self.call
        data = ("", "") if call.operation == "barrier" else (call.dtype, format_size(call.size_bytes))
        return self.name, f"{call.operation} {call.reduction}".strip(), *data
