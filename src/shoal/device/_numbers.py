"""The reductions, with the same bits as native/reduce/ gives on the CPU.

bfloat16 and float8 are converted with integer operations, because not every GPU has instructions for them.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from shoal.device._memory import aligned, pointer

_ELEMENTS_AT_ONCE = constexpr(8192)


@triton.constexpr_function
def _stored_as(dtype: str) -> tl.dtype:
    names = {"bool": "uint8", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8", "bfloat16": "uint16"}
    return getattr(tl, names.get(dtype, dtype))


@triton.constexpr_function
def size_of(dtype: str) -> int:
    return {"float32": 4, "float16": 2, "bfloat16": 2}[dtype]


@triton.jit
def _as_float(bits: tensor) -> tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _widen_float8(stored: tensor, SHIFT: constexpr, BIAS: constexpr, TOP: constexpr) -> tensor:
    """SHIFT is the number of fraction bits that float32 has more. TOP is the largest magnitude that is no NaN."""
    bits = stored.to(tl.int32)
    magnitude = bits & 0x7F
    # The product moves the exponent's bias to 127, and normalizes denormals.
    wide = (_as_float(magnitude << SHIFT) * 2.0 ** (127 - BIAS)).to(tl.int32, bitcast=True)
    if TOP == 0x7C:
        wide = tl.where(magnitude == TOP, 0x7F800000, wide)
    return _as_float((bits & 0x80) << 24 | tl.where(magnitude > TOP, 0x7FC00000, wide))


@triton.jit
def _narrow_float8(bits: tensor, SHIFT: constexpr, BIAS: constexpr, TOP: constexpr) -> tensor:
    magnitude = bits & 0x7FFFFFFF
    # At this power of two, a float32's last bit equals the smallest denormal, so adding it does the rounding.
    tiny = (_as_float(magnitude) + 2.0 ** (SHIFT + 1 - BIAS)).to(tl.int32, bitcast=True)
    tiny -= (SHIFT + 128 - BIAS) << 23
    rounding = (1 << (SHIFT - 1)) - 1 + (magnitude >> SHIFT & 1)
    normal = tl.minimum((magnitude - ((127 - BIAS) << 23) + rounding) >> SHIFT, TOP)
    code = tl.where(magnitude < (128 - BIAS) << 23, tiny, normal) | (bits >> 24 & 0x80)
    return tl.where(magnitude > 0x7F800000, 0x7F, code).to(tl.uint8)


@triton.jit
def _widen(stored: tensor, DTYPE: constexpr) -> tensor:
    if DTYPE == "bool":
        value = (stored != 0).to(tl.uint8)
    elif DTYPE == "float16":
        value = stored.to(tl.float32)
    elif DTYPE == "bfloat16":
        value = _as_float(stored.to(tl.int32) << 16)
    elif DTYPE == "float8_e4m3fn":
        value = _widen_float8(stored, 20, 7, 0x7E)
    elif DTYPE == "float8_e5m2":
        value = _widen_float8(stored, 21, 15, 0x7C)
    else:
        value = stored
    return value


@triton.jit
def narrow(value: tensor, DTYPE: constexpr) -> tensor:
    """Rounds to nearest, ties to even. Every NaN becomes the same NaN."""
    if DTYPE == "float64":
        bits = tl.where(value != value, 0x7FF8000000000000, value.to(tl.int64, bitcast=True))
        stored = bits.to(tl.float64, bitcast=True)
    elif DTYPE == "float16":
        bits = tl.where(value != value, 0x7E00, value.to(tl.float16).to(tl.int16, bitcast=True))
        stored = bits.to(tl.int16).to(tl.float16, bitcast=True)
    elif value.dtype == tl.float32:
        bits = tl.where(value != value, 0x7FC00000, value.to(tl.int32, bitcast=True))
        if DTYPE == "bfloat16":
            stored = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.uint16)
        elif DTYPE == "float8_e4m3fn":
            stored = _narrow_float8(bits, 20, 7, 0x7E)
        elif DTYPE == "float8_e5m2":
            stored = _narrow_float8(bits, 21, 15, 0x7C)
        else:
            stored = _as_float(bits)
    else:
        stored = value
    return stored


@triton.jit
def _elements(
    address: tensor, offset: tensor, at: tensor, count: tensor, DTYPE: constexpr, IS_ALIGNED: constexpr
) -> tensor:
    """IS_ALIGNED promises that the address, the offset and the count are multiples of 16."""
    start = address + offset * size_of(DTYPE)
    if IS_ALIGNED:
        places, is_used = aligned(start, _stored_as(DTYPE)) + at, at < (count // 16).to(tl.int32) * 16
    else:
        places, is_used = pointer(start, _stored_as(DTYPE)) + at, at < count
    return places, is_used


@triton.jit
def load_floats(
    address: tensor, offset: tensor, at: tensor, count: tensor, DTYPE: constexpr, IS_ALIGNED: constexpr
) -> tensor:
    """Of the `count` elements after the first `offset`, this returns those `at`, as float32. Others are 0."""
    places, is_used = _elements(address, offset, at, count, DTYPE, IS_ALIGNED)
    return _widen(tl.load(places, is_used, 0, cache_modifier=".cg"), DTYPE)


@triton.jit
def store_floats(
    address: tensor,
    offset: tensor,
    at: tensor,
    count: tensor,
    values: tensor,
    DTYPE: constexpr,
    IS_ALIGNED: constexpr,
) -> None:
    places, is_used = _elements(address, offset, at, count, DTYPE, IS_ALIGNED)
    tl.store(places, narrow(values, DTYPE), is_used)


@triton.jit
def _combine(a: tensor, b: tensor, REDUCTION: constexpr) -> tensor:
    if REDUCTION == "product":
        result = a * b
    elif REDUCTION == "min":
        result = tl.where((b < a) | (b != b), b, a)
    elif REDUCTION == "max":
        result = tl.where((b > a) | (b != b), b, a)
    elif REDUCTION == "band":
        result = a & b
    elif REDUCTION == "bor":
        result = a | b
    elif REDUCTION == "bxor":
        result = a ^ b
    else:
        result = a + b
    return result


@triton.jit
def _divide(total: tensor, divisor: tensor) -> tensor:
    if total.dtype == tl.float32:
        result = tl.div_rn(total, divisor.to(tl.float32))  # The operator only approximates.
    elif total.dtype == tl.float64:
        result = total / divisor.to(tl.float64)
    else:
        result = total // divisor.to(total.dtype)
    return result


@triton.jit
def reduce_slots(
    to: tensor,
    first: tensor,
    pitch: tensor,
    size: tensor,
    divisor: tensor,
    MEMBERS: constexpr,
    DTYPE: constexpr,
    REDUCTION: constexpr,
) -> None:
    """Reduces `size` bytes, rounded up to 16, from MEMBERS slots in order. All addresses are aligned."""
    TYPE: constexpr = _stored_as(DTYPE)
    count = ((size + 15) // 16).to(tl.int32) * (128 // TYPE.primitive_bitwidth)
    done = count * 0
    while done < count:
        at = tl.multiple_of(done, _ELEMENTS_AT_ONCE) + tl.arange(0, _ELEMENTS_AT_ONCE)
        total = _widen(tl.load(aligned(first, TYPE) + at, at < count, cache_modifier=".cg"), DTYPE)
        for member in tl.static_range(1, MEMBERS):
            term = tl.load(aligned(first + member * pitch, TYPE) + at, at < count, cache_modifier=".cg")
            total = _combine(total, _widen(term, DTYPE), REDUCTION)
        if REDUCTION == "avg":
            total = _divide(total, divisor)
        tl.store(aligned(to, TYPE) + at, narrow(total, DTYPE), at < count)
        done += _ELEMENTS_AT_ONCE
