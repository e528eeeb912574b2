"""The one vocabulary for operations, dtypes, reductions and sizes. Private.

A size is bytes as nccl-tests counts them: the larger of one rank's send and receive buffer. For all_to_all_v,
whose receive buffers differ, it is the send buffer.
"""

from typing import Literal, get_args

from shoal._names import Names

Operation = Literal[
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather",
    "reduce_scatter",
    "gather",
    "scatter",
    "all_to_all",
    "all_to_all_v",
    "send_recv",
    "barrier",
]
Reduction = Literal["sum", "product", "min", "max", "avg", "band", "bor", "bxor"]

# One-sided, between two processes. Their size is the bytes moved.
TRANSFERS = Names(("read", "write"))

REDUCING = frozenset({"all_reduce", "reduce", "reduce_scatter"})
ROOTED = frozenset({"reduce", "broadcast", "gather", "scatter"})
# Their size is a block for each rank.
IN_BLOCKS = frozenset({"all_gather", "reduce_scatter", "gather", "scatter", "all_to_all", "all_to_all_v"})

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

OPERATIONS = Names(get_args(Operation), bcast="broadcast")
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
    if operation == "all_reduce":
        return 2 * (ranks - 1) / ranks
    return (ranks - 1) / ranks if operation in IN_BLOCKS else 1.0


def bus_bandwidth(operation: str, nbytes: int, ranks: int, seconds: float) -> float:
    return bus_factor(operation, ranks) * nbytes / seconds
