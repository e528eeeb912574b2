"""Compiles the kernels ahead of their launch, which is the core's job.

Triton's own launcher would compile again whenever an argument's alignment changes, and it needs the GIL and a C
compiler. So every parameter here is a 64-bit integer, and a variant depends only on its constants.
"""

from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from shoal.device._blocks import copy_blocks
from shoal.device._exchange import PER_MEMBER, exchange
from shoal.device.experts import combine, dispatch, routing, signals

_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
_ON_BOOLEANS = {"sum": "bor", "max": "bor", "product": "band", "min": "band"}


class Variant(NamedTuple):
    kernel: Any
    constants: dict[str, Any]
    members: int = 0  # the length of the parameters that are tuples
    threads: int = 512


class Binary(NamedTuple):
    code: bytes
    name: str
    threads: int
    shared_bytes: int


def exchange_variant(members: int, dtype: str | None, reduction: str | None) -> Variant:
    if dtype is None or reduction is None:
        dtype, reduction = "uint8", "none"
    elif dtype == "bool":
        reduction = _ON_BOOLEANS.get(reduction, reduction)
    return Variant(exchange, {"DTYPE": _PARTS.get(dtype, dtype), "REDUCTION": reduction}, members)


def copy_blocks_variant() -> Variant:
    return Variant(copy_blocks, {})


def expert_variant(name: str, *constants: Any) -> Variant:
    """The `constants` are for the kernel's last parameters."""
    module = next(each for each in (signals, routing, dispatch, combine) if hasattr(each, name))
    kernel = getattr(module, name)
    named = dict(zip(filter(str.isupper, kernel.arg_names), constants, strict=True))
    # Signals are scalar work, and a program that waits should leave its SM to others.
    return Variant(kernel, named, threads=64) if module is signals else Variant(kernel, named)


def for_target(variant: Variant, target: GPUTarget) -> Any:
    signature = {
        name: "constexpr"
        if name in variant.constants
        else ("i64",) * variant.members
        if name in PER_MEMBER
        else "i64"
        for name in variant.kernel.arg_names
    }
    # A fused multiply-add would round differently from the CPU.
    options = {"num_warps": variant.threads // target.warp_size, "enable_fp_fusion": False}
    return triton.compile(ASTSource(variant.kernel, signature, variant.constants), target, options)


def _target_of(ordinal: int) -> GPUTarget:
    properties = torch.cuda.get_device_properties(ordinal)
    if torch.version.hip:
        return GPUTarget("hip", properties.gcnArchName.partition(":")[0], properties.warp_size)
    return GPUTarget("cuda", properties.major * 10 + properties.minor, 32)


def for_device(variant: Variant, ordinal: int) -> Binary:
    compiled = for_target(variant, _target_of(ordinal))
    return Binary(compiled.kernel, compiled.metadata.name, variant.threads, compiled.metadata.shared)
