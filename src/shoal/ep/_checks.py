"""Checks one rank's arguments, without communicating."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from shoal.ep._routing import Routing
from shoal.errors import UsageError

SUMMABLE = (torch.bfloat16, torch.float16, torch.float32)
FLOATS = (*SUMMABLE, torch.float64)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
INDICES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
BLOCK = 128  # FP8 tokens have one scale for this many elements of the hidden dimension.
MAX_EXPERTS = 1 << 20
MAX_ROWS = (1 << 31) - 1

Kind = TypeVar("Kind", bound=Routing)


@functools.cache
def name_of(dtype: torch.dtype) -> str:
    return str(dtype)[len("torch.") :]


def contiguous(tensor: Tensor) -> Tensor:
    if tensor.requires_grad or tensor.is_neg() or not tensor.is_contiguous():
        tensor = tensor.detach().resolve_neg().contiguous()
    # A last dimension of length 1 counts as contiguous with any stride, but cannot be viewed as bytes.
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def signature_of(call: str, x: Tensor, scales: Tensor | None = None) -> dict[str, object]:
    with_scales = "" if scales is None else f" with {scales.shape[1]} {name_of(scales.dtype)} scales"
    return {
        "call": call,
        "hidden size": x.shape[-1],
        "dtype": name_of(x.dtype) + with_scales,
        "device": "cpu" if x.is_cpu else x.device.type,
    }


def check_tensor(
    name: str, tensor: Any, shape: Sequence[int | str], dtypes: Sequence[torch.dtype], x: Tensor | None = None
) -> None:
    """A string in `shape` matches any length. The tensor must be on the device of `x`, if that is given."""
    if not isinstance(tensor, Tensor):
        raise UsageError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if type(tensor) is not Tensor and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise UsageError(f"{name} must be a plain tensor, not {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested:
        raise UsageError(f"{name} must be a dense tensor with values")
    if tensor.dtype not in dtypes:
        raise UsageError(f"{name} must be {' or '.join(map(name_of, dtypes))}, not {name_of(tensor.dtype)}")
    actual = tensor.shape
    if len(actual) != len(shape) or False in [
        expected == length or type(expected) is str for expected, length in zip(shape, actual, strict=True)
    ]:
        raise UsageError(f"{name} must have the shape [{', '.join(map(str, shape))}], not {list(actual)}")
    if x is not None and tensor.device != x.device:
        raise UsageError(f"{name} is on {tensor.device}, but x is on {x.device}")


def check_count(name: str, value: Any, minimum: int = 1, maximum: int = MAX_ROWS) -> int:
    try:
        if minimum <= (count := operator.index(value)) <= maximum:
            return count
    except TypeError:
        pass
    raise UsageError(f"{name} must be a whole number from {minimum} to {maximum}, not {value!r}")


def check_num_experts(num_experts: Any, ranks: int) -> int:
    if (count := check_count("the number of experts", num_experts, maximum=MAX_EXPERTS)) % ranks:
        raise UsageError(f"{count} experts cannot be shared evenly among {ranks} ranks")
    return count


def check_rows(x: Any, shape: Sequence[int | str], dtypes: Sequence[torch.dtype] = SUMMABLE) -> None:
    check_tensor("x", x, (*shape, "hidden"), dtypes)
    if x.shape[-1] == 0:
        raise UsageError("x has a hidden size of 0")


def check_tokens(x: Any, scales: Any, tokens: int | str = "tokens") -> None:
    if scales is None and getattr(x, "dtype", None) in FP8:
        raise UsageError("FP8 tokens need their scales")
    check_rows(x, (tokens,), SUMMABLE if scales is None else FP8)
    if scales is not None:
        # Scales travel as opaque words. An int32 holds four exponents, each for 128 elements or, in MXFP8, for 32.
        check_tensor("scales", scales, (x.shape[0], "scales"), (torch.float32, torch.int32), x)
        if not 0 < scales.shape[1] <= x.shape[1]:
            raise UsageError(f"a token of {x.shape[1]} elements cannot have {scales.shape[1]} scales")


def check_routing(routing: Any, kind: type[Kind], group: object) -> Kind:
    if not isinstance(routing, kind):
        found = "one of another mode or path" if isinstance(routing, Routing) else type(routing).__name__
        raise UsageError(f"this call needs the routing that its dispatch returned, not {found}")
    if routing._group is not group:
        raise UsageError("the routing is from a dispatch on another process group")
    return routing
