"""The table of operations, and the names of dtypes and reductions. Private.

The recorder, the benchmark, the predictor, the readers and the tests' reference all take what they know about an
operation from `TABLE`. Its twin in native/collectives/operations.h serves the core.

A size is bytes as nccl-tests counts them: the larger of one rank's send and receive buffer. For all_to_all_v,
whose receive buffers differ, it is the send buffer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from shoal._names import Names


def from_everyone(rank: int, root: int, ranks: int) -> Sequence[int]:
    return range(ranks)


def from_root(rank: int, root: int, ranks: int) -> Sequence[int]:
    return [root]


def to_root(rank: int, root: int, ranks: int) -> Sequence[int]:
    return range(ranks if rank == root else 0)


@dataclass(frozen=True)
class Operation:
    name: str
    # in_place: one buffer is both input and output.
    # gather: the input is one block, and the output has a block from each source.
    # scatter: the input has a block for each rank, and the output is one block.
    # exchange: the input has a block for each rank, and the output has a block from each source.
    # pairs: sends and receives between pairs of ranks, which is not a collective.
    buffers: Literal["none", "in_place", "gather", "scatter", "exchange", "pairs"]
    # The ranks whose input reaches the output of `rank`, in order. With none, that output stays as it is.
    sources: Callable[[int, int, int], Sequence[int]] = from_everyone
    # Whether the output is the reduction of the sources' data, and not that data side by side.
    reduces: bool = False
    # The first of these that torch.distributed has is called. An operation with none exists only on a
    # Communicator, so the benchmark, the recorder and the predictor leave it out.
    torch_functions: tuple[str, ...] = ()
    # The algorithms that users can choose within a host, and between hosts.
    scale_up: tuple[str, ...] = ("direct",)
    scale_out: tuple[str, ...] = ("direct",)
    # How often a ring algorithm sends the data round, which sets the bus bandwidth. It is 0 where nccl-tests
    # counts the plain size.
    ring_passes: int = 0
    # The operation whose measurements the predictor prefers when this one has none.
    predicted_like: str | None = None
    # The collective of the core that runs it, if that has another name.
    runs_as: str | None = None

    @property
    def is_rooted(self) -> bool:
        return self.sources in (from_root, to_root)

    @property
    def has_input_blocks(self) -> bool:
        return self.buffers in ("scatter", "exchange")

    @property
    def has_output_blocks(self) -> bool:
        return self.buffers in ("gather", "exchange")

    def sends_from(self, rank: int, root: int) -> bool:
        return self.sources is not from_root or rank == root


# fmt: off
_ROWS = [
    Operation("all_reduce", "in_place", reduces=True, torch_functions=("all_reduce",),
              scale_up=("direct", "scatter", "ring"), scale_out=("direct", "scatter", "ring", "recursive_doubling"),
              ring_passes=2, predicted_like="reduce_scatter"),
    Operation("reduce", "in_place", to_root, reduces=True, torch_functions=("reduce",),
              scale_out=("tree", "ring"), predicted_like="broadcast"),
    Operation("broadcast", "in_place", from_root, torch_functions=("broadcast",),
              scale_up=("direct", "tree", "ring"), scale_out=("direct", "tree", "ring"), predicted_like="reduce"),
    Operation("all_gather", "gather", torch_functions=("all_gather_single", "all_gather_into_tensor"),
              scale_up=("direct", "ring", "bruck"), scale_out=("direct", "ring", "bruck"), ring_passes=1),
    Operation("reduce_scatter", "scatter", reduces=True,
              torch_functions=("reduce_scatter_single", "reduce_scatter_tensor"),
              scale_up=("direct", "ring"), scale_out=("direct", "ring", "all_reduce"), ring_passes=1,
              predicted_like="all_gather"),
    Operation("gather", "gather", to_root, torch_functions=("gather",), ring_passes=1, predicted_like="scatter"),
    Operation("scatter", "scatter", from_root, torch_functions=("scatter",), ring_passes=1,
              predicted_like="gather"),
    Operation("all_to_all", "exchange", torch_functions=("all_to_all_single",), ring_passes=1),
    Operation("all_to_all_v", "exchange", torch_functions=("all_to_all_single",), ring_passes=1,
              runs_as="all_to_all"),
    Operation("send_recv", "pairs", torch_functions=("batch_isend_irecv",), predicted_like="all_to_all"),
    Operation("barrier", "none", torch_functions=("barrier",), scale_out=("recursive_doubling",),
              predicted_like="all_reduce"),
]
# fmt: on
TABLE = {row.name: row for row in _ROWS}

# The operations that the tools know, by any spelling.
OPERATIONS = Names([row.name for row in _ROWS if row.torch_functions], bcast="broadcast")
# The collectives of the core, by any spelling.
COLLECTIVES = Names(
    [row.name for row in _ROWS if row.buffers != "pairs" and not row.runs_as],
    bcast="broadcast",
    **{row.name: row.runs_as for row in _ROWS if row.runs_as},
)
REDUCING = frozenset(row.name for row in _ROWS if row.reduces)
ROOTED = frozenset(row.name for row in _ROWS if row.is_rooted)
# The size of these is the sum of a block for each rank.
IN_BLOCKS = frozenset(row.name for row in _ROWS if row.has_input_blocks or row.has_output_blocks)

# One-sided, between two processes. Their size is the bytes moved.
TRANSFERS = Names(("read", "write"))

Reduction = Literal["sum", "product", "min", "max", "avg", "band", "bor", "bxor"]

ELEMENT_BYTES = {
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
    "int8": 1,
    "uint8": 1,
    "int32": 4,
    "uint32": 4,
    "int64": 8,
    "uint64": 8,
}

REDUCTIONS = Names(("sum", "product", "min", "max", "avg"), prod="product", mean="avg")
DTYPES = Names(
    ELEMENT_BYTES,
    float8="float8_e4m3fn",
    float8_e4m3="float8_e4m3fn",
    fp8="float8_e4m3fn",
    f8e4m3="float8_e4m3fn",
    fp8_e4m3="float8_e4m3fn",
    f8e5m2="float8_e5m2",
    fp8_e5m2="float8_e5m2",
    half="float16",
    fp16="float16",
    bf16="bfloat16",
    float="float32",
    fp32="float32",
    double="float64",
    fp64="float64",
    char="int8",
    int="int32",
)


def bus_factor(operation: str, ranks: int) -> float:
    """Scales bytes per second as nccl-tests does, so that it compares with a link's speed at any rank count."""
    passes = TABLE[operation].ring_passes if operation in TABLE else 0
    return passes * (ranks - 1) / ranks if passes else 1.0


def bus_bandwidth(operation: str, nbytes: int, ranks: int, seconds: float) -> float:
    return bus_factor(operation, ranks) * nbytes / seconds
