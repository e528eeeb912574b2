"""The kernels that move a window's tokens to their rows. In a message, each token is followed by its scales."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from shoal.device._memory import aligned, copy_long, fill, pointer
from shoal.device._numbers import load_floats, narrow
from shoal.device.experts.routing import end_before
from shoal.device.experts.signals import has_failed, inbox, outbox

NONE = constexpr(1 << 30)  # a key after all others
_BLOCK, _BLOCKS = constexpr(128), constexpr(64)  # elements with one scale, and such blocks at once
_WORDS = constexpr(512)


@triton.jit
def keys_of(own: tensor, token: tensor, top_k: tensor, unit: tensor, SLOTS: constexpr) -> tensor:
    """The token's experts, each divided by `unit`."""
    slot = tl.arange(0, SLOTS)
    expert = tl.load(pointer(own, tl.int32) + token * top_k + slot, slot < top_k, -1)
    return tl.where(expert >= 0, expert // unit.to(tl.int32), NONE)


@triton.jit
def key_after(keys: tensor, key: tensor) -> tensor:
    return tl.min(tl.where(keys > key, keys, NONE), 0)


@triton.jit
def count_between(prefixes: tensor, length: tensor, peer: tensor, start: tensor, end: tensor) -> tensor:
    prefix = pointer(prefixes, tl.int64) + peer * (length + 1)
    return tl.load(prefix + end) - tl.load(prefix + start)


@triton.jit
def share_of_window(
    got: tensor,
    source_ends: tensor,
    item: tensor,
    ranks: tensor,
    max_tokens: tensor,
    start: tensor,
    end: tensor,
) -> tensor:
    """Returns an item's source, and the range of received tokens that this source has in the window."""
    source = item % ranks
    first = end_before(source_ends, source, source >= 0)
    first += count_between(got, max_tokens, source, start * 0, start) & 0x7FFFFFFF
    return source, first, first + (count_between(got, max_tokens, source, start, end) & 0x7FFFFFFF)


@triton.jit
def fill_with_nans(to: tensor, size: tensor) -> None:
    """Each program fills its part."""
    part = tl.cdiv(size, tl.num_programs(0))
    start = tl.program_id(0) * part
    fill(to + start, tl.minimum(part, size - start), -1)


@triton.jit
def _quantize(values: tensor, IS_POWER_OF_TWO: constexpr) -> tensor:
    """It takes the same steps as native/reduce/quantize.h, so that both give the same bits."""
    # Magnitudes are compared as integers, so that NaN counts as the largest. The constant is 1e-4.
    largest = tl.maximum(tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1), 0x38D1B717)
    amax = largest.to(tl.float32, bitcast=True)
    one = tl.full(amax.shape, 1.0, tl.float32)
    scale = tl.div_rn(amax, one * 448.0).to(tl.int32, bitcast=True)
    if IS_POWER_OF_TWO:
        # A GPU's NaN has all bits set, and the carry would reach its sign.
        scale = (tl.minimum(scale, 0x7FC00000).to(tl.uint32) + 0x7FFFFF & 0x7F800000).to(tl.int32)
        factor = tl.div_rn(one, scale.to(tl.float32, bitcast=True))
    else:
        factor = tl.div_rn(one, amax) * 448.0
    return narrow(values * factor[:, None], "float8_e4m3fn"), scale


@triton.jit
def send_rows(
    state: tensor,
    own: tensor,
    sent: tensor,
    x: tensor,
    scales: tensor,
    tokens: tensor,
    top_k: tensor,
    local: tensor,
    start: tensor,
    end: tensor,
    rows_at: tensor,
    width: tensor,
    words: tensor,
    pitch: tensor,
    SLOTS: constexpr,
    DTYPE: constexpr,
    SCALES: constexpr,
    IS_ALIGNED: constexpr,
) -> None:
    """A token goes out as `width` bytes and `words` of scales.

    SCALES is "given", or how a token of DTYPE is quantized on its way: "exact", "power of two" or "exponents".
    """
    if has_failed(state):
        return
    scales_at = (width + 15) // 16 * 16
    token = start + tl.program_id(0)
    while token < end:
        peers = keys_of(own, token, top_k, local, SLOTS)
        done = token * 0
        while done < width:
            if SCALES != "given":
                block = (done // _BLOCK).to(tl.int32) + tl.arange(0, _BLOCKS)
                at = block[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
                values = load_floats(x, token * width, at, width, DTYPE, IS_ALIGNED)
                codes, scale = _quantize(values, SCALES != "exact")
            peer = tl.min(peers, 0)
            while peer < NONE:
                index = count_between(sent, tokens, peer, start, token) & 0x7FFFFFFF
                to = outbox(state, peer) + rows_at + index * pitch
                if SCALES == "given":
                    copy_long(to, x + token * width, width)
                    copy_long(to + scales_at, scales + token * words * 4, words * 4)
                else:
                    tl.store(aligned(to, tl.uint8) + at, codes, at < scales_at.to(tl.int32))
                    if SCALES == "exponents":
                        exponent = tl.where(block * _BLOCK < width, scale >> 23, 0)
                        tl.store(pointer(to + scales_at, tl.uint8) + block, exponent, block < words * 4)
                    else:
                        tl.store(pointer(to + scales_at, tl.int32) + block, scale, block < words)
                peer = key_after(peers, peer)
            done += width if SCALES == "given" else _BLOCKS * _BLOCK
        token += tl.num_programs(0)


@triton.jit
def _copy_scales(scales: tensor, row: tensor, source: tensor, words: tensor, batch: tensor) -> None:
    """Each `batch` rows are a matrix in column-major order. A batch of 1 thus gives the row-major order."""
    to = pointer(scales, tl.int32) + row // batch * batch * words + row % batch
    done = words * 0
    while done < words:
        word = done + tl.arange(0, _WORDS)
        value = tl.load(pointer(source, tl.int32) + word, word < words, cache_modifier=".cg")
        tl.store(to + word * batch, value, word < words)
        done += _WORDS


@triton.jit
def receive_rows(
    state: tensor,
    got: tensor,
    source_ends: tensor,
    row_indices: tensor,
    x: tensor,
    scales: tensor,
    rows: tensor,
    ranks: tensor,
    max_tokens: tensor,
    top_k: tensor,
    start: tensor,
    end: tensor,
    width: tensor,
    words: tensor,
    pitch: tensor,
    batch: tensor,
) -> None:
    """Without `row_indices`, received token i goes to row i. Programs share out the sources, and their tokens."""
    if has_failed(state):
        size = tl.where(end == max_tokens, rows, 0)
        fill_with_nans(x, size * width)
        fill_with_nans(scales, size * words * 4)
        return
    parts = tl.cdiv(tl.num_programs(0), ranks)
    item = tl.program_id(0).to(tl.int64)
    while item < ranks * parts:
        source, first, last = share_of_window(got, source_ends, item, ranks, max_tokens, start, end)
        _, _, message = inbox(state, source)
        index = first + item // ranks
        while index < last:
            token = message + (index - first) * pitch
            slot = item * 0
            while slot < tl.where(row_indices != 0, top_k, 1):
                row = tl.load(pointer(row_indices, tl.int32) + index * top_k + slot, row_indices != 0, 0)
                row = tl.where(row_indices != 0, row, index)
                if row >= 0:
                    copy_long(x + row * width, token, width)
                    _copy_scales(scales, row, token + (width + 15) // 16 * 16, words, batch)
                slot += 1
            index += parts
        item += tl.num_programs(0)


@triton.jit
def clear_padding(state: tensor, totals: tensor, ends: tensor, x: tensor, width: tensor) -> None:
    """One program for each expert."""
    if has_failed(state):
        return
    expert = tl.program_id(0).to(tl.int64)
    start = end_before(ends, expert, expert >= 0) + tl.load(pointer(totals, tl.int32) + expert)
    fill(x + start * width, (tl.load(pointer(ends, tl.int32) + expert) - start) * width, 0)
