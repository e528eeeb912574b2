"""Loads, stores and copies at plain addresses, inside a kernel."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

TILE = constexpr(32 * 1024)  # bytes; native/direct/mailboxes.h has the same number
_BYTES_AT_ONCE = constexpr(4096)


@triton.jit
def pointer(address: tensor, TYPE: constexpr) -> tensor:
    return address.to(tl.int64).to(tl.pointer_type(TYPE))


@triton.jit
def aligned(address: tensor, TYPE: constexpr) -> tensor:
    """Promises that the address is a multiple of 16, so that each thread moves 16 bytes at a time."""
    # Before Triton 3.9, a promise about the result of a call such as pointer() is lost.
    return tl.multiple_of(address.to(tl.int64).to(tl.pointer_type(TYPE)), 16)


@triton.jit
def acquire(address: tensor, TYPE: constexpr) -> tensor:
    """Triton compiles this to one load with acquire semantics, and gives all threads the same value."""
    return tl.atomic_add(pointer(address, TYPE), 0, sem="acquire", scope="sys")


@triton.jit
def release(address: tensor, value: tensor) -> None:
    tl.atomic_xchg(pointer(address, value.dtype), value, sem="release", scope="sys")


@triton.jit
def copy(to: tensor, source: tensor, size: tensor) -> None:
    """Copies `size` bytes, up to a tile. The loads bypass the SM's cache, as a peer may have written them."""
    size = size.to(tl.int32)
    units = tl.where((to | source) % 16 == 0, size // 16, 0)
    words = tl.arange(0, TILE // 4)
    values = tl.load(aligned(source, tl.int32) + words, words < units * 4, cache_modifier=".cg")
    tl.store(aligned(to, tl.int32) + words, values, words < units * 4)
    done = units * 16
    while done < size:
        rest = done + tl.arange(0, _BYTES_AT_ONCE)
        some = tl.load(pointer(source, tl.int8) + rest, rest < size, cache_modifier=".cg")
        tl.store(pointer(to, tl.int8) + rest, some, rest < size)
        done += _BYTES_AT_ONCE


@triton.jit
def copy_long(to: tensor, source: tensor, size: tensor) -> None:
    done = size * 0
    while done < size:
        copy(to + done, source + done, tl.minimum(size - done, TILE))
        done += TILE


@triton.jit
def fill(to: tensor, size: tensor, BYTE: constexpr) -> None:
    """With a byte of -1, every float is a NaN."""
    done = size * 0
    while done < size:
        rest = done + tl.arange(0, _BYTES_AT_ONCE)
        tl.store(pointer(to, tl.int8) + rest, BYTE, rest < size)
        done += _BYTES_AT_ONCE
