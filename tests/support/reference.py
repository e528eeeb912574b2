"""What the collectives must give, in NumPy."""

import functools

import numpy as np

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
COMPLEX = ("complex64", "complex128")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
_FUNCTIONS = {
    "sum": np.add,
    "avg": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def reductions_of(dtype):
    if dtype in COMPLEX:
        return ["sum", "avg"]
    if dtype in FLOATS:
        return ["sum", "avg", "product", "min", "max"]
    return [name for name in _FUNCTIONS if name != "avg" or dtype != "bool"]


def storage_of(dtype):
    """NumPy lacks some dtypes, whose bits are kept in integers."""
    return np.dtype({"bfloat16": "uint16"}.get(dtype, "uint8" if dtype in FLOAT8 else dtype))


def widen(values, dtype):
    if dtype == "bfloat16":
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32) if dtype == "float16" else values


def narrow(values, dtype):
    if dtype != "bfloat16":
        return values.astype(dtype)
    # Eight significant bits, and rint() takes ties to even.
    fraction, exponent = np.frexp(values.astype(np.float64))
    rounded = np.ldexp(np.rint(fraction * 256) / 256, exponent).astype(np.float32)
    return (rounded.view(np.uint32) >> 16).astype(np.uint16)


def random_values(seed, count, dtype, exact):
    """With `exact`, floats are such that no order of up to five sums or products rounds."""
    random = np.random.default_rng(seed)
    if dtype in FLOATS or dtype in COMPLEX:
        parts = 2 * count if dtype in COMPLEX else count
        values = random.integers(-3, 4, parts).astype(float) if exact else random.standard_normal(parts)
        return narrow(values.view(complex) if dtype in COMPLEX else values, dtype)
    if dtype == "bool":
        return random.random(count) < 0.5
    return np.frombuffer(random.bytes(count * storage_of(dtype).itemsize), storage_of(dtype)).copy()


def reduced(inputs, dtype, reduction):
    """In rank order, with half types rounded once."""
    total = functools.reduce(_FUNCTIONS[reduction], [widen(values, dtype) for values in inputs])
    if reduction == "avg" and dtype in INTEGERS:
        total = (total - np.fmod(total, len(inputs))) // len(inputs)
    elif reduction == "avg":
        parts = total.view(total.real.dtype)
        total = (parts / parts.dtype.type(len(inputs))).view(total.dtype)
    return narrow(total, dtype)
