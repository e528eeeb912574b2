"""The kernels that sum a window's rows back into their tokens, in float32 and in a fixed order.

In the throughput mode a rank returns one row for each token, which may be a partial sum of type WIRE. In the
low-latency mode only the token's owner knows the weights, so each expert's row returns *separately*.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from shoal.device._memory import copy_long, pointer
from shoal.device._numbers import load_floats, size_of, store_floats
from shoal.device.experts.dispatch import (
    NONE,
    count_between,
    fill_with_nans,
    key_after,
    keys_of,
    share_of_window,
)
from shoal.device.experts.signals import has_failed, inbox, outbox, refuse

_ELEMENTS = constexpr(8192)
_NOT_DISPATCHED = constexpr(6)  # Status::Fault in native/direct/monitor.h


@triton.jit
def _sum_own_rows(
    to: tensor,
    x: tensor,
    weights: tensor,
    row_indices: tensor,
    index: tensor,
    top_k: tensor,
    hidden: tensor,
    DTYPE: constexpr,
    WIRE: constexpr,
    IS_ALIGNED: constexpr,
) -> None:
    done = index * 0
    while done < hidden:
        at = tl.multiple_of(done.to(tl.int32), _ELEMENTS) + tl.arange(0, _ELEMENTS)
        total = tl.full([_ELEMENTS], 0.0, tl.float32)
        slot = index * 0
        while slot < tl.where(row_indices != 0, top_k, 1):
            row = tl.load(pointer(row_indices, tl.int32) + index * top_k + slot, row_indices != 0, 0)
            row = tl.where(row_indices != 0, row, index)
            if row >= 0:
                weight = tl.load(pointer(weights, tl.float32) + row, weights != 0, 1.0)
                total += load_floats(x, row * hidden, at, hidden, DTYPE, IS_ALIGNED) * weight
            slot += 1
        store_floats(to, index * 0, at, hidden, total, WIRE, IS_ALIGNED)
        done += _ELEMENTS


@triton.jit
def return_rows(
    state: tensor,
    got: tensor,
    source_ends: tensor,
    positions: tensor,
    row_indices: tensor,
    x: tensor,
    weights: tensor,
    ranks: tensor,
    max_tokens: tensor,
    top_k: tensor,
    start: tensor,
    end: tensor,
    hidden: tensor,
    pitch: tensor,
    SLOTS: constexpr,
    DTYPE: constexpr,
    WIRE: constexpr,
    IS_SEPARATE: constexpr,
    IS_ALIGNED: constexpr,
) -> None:
    if has_failed(state):
        return
    width = hidden * size_of(DTYPE)
    parts = tl.cdiv(tl.num_programs(0), ranks)
    item = tl.program_id(0).to(tl.int64)
    while item < ranks * parts:
        source, first, last = share_of_window(got, source_ends, item, ranks, max_tokens, start, end)
        message = outbox(state, source)
        index = first + item // ranks
        while index < last:
            if IS_SEPARATE:
                token = tl.load(pointer(positions, tl.int32) + index)
                to = message + (count_between(got, max_tokens, source, start, token) >> 32) * pitch
                rows = keys_of(row_indices, index, top_k, index * 0 + 1, SLOTS)
                row = tl.min(rows, 0)
                while row < NONE:
                    copy_long(to, x + row * width, width)
                    to += pitch
                    row = key_after(rows, row)
            else:
                to = message + (index - first) * pitch
                _sum_own_rows(to, x, weights, row_indices, index, top_k, hidden, DTYPE, WIRE, IS_ALIGNED)
            index += parts
        item += tl.num_programs(0)


@triton.jit
def sum_rows(
    state: tensor,
    status: tensor,
    own: tensor,
    sent: tensor,
    x: tensor,
    first_bias: tensor,
    second_bias: tensor,
    experts: tensor,
    weights: tensor,
    columns: tensor,
    tokens: tensor,
    top_k: tensor,
    local: tensor,
    start: tensor,
    end: tensor,
    hidden: tensor,
    pitch: tensor,
    INDEX: constexpr,
    SLOTS: constexpr,
    DTYPE: constexpr,
    WIRE: constexpr,
    IS_SEPARATE: constexpr,
    IS_ALIGNED: constexpr,
) -> None:
    """Separate rows are multiplied by the `weights` of their `experts`. Both are [tokens, columns]."""
    if has_failed(state):
        fill_with_nans(x + start * hidden * size_of(DTYPE), (end - start) * hidden * size_of(DTYPE))
        return
    unit = local * 0 + 1 if IS_SEPARATE else local
    token = start + tl.program_id(0)
    while token < end:
        keys = keys_of(own, token, top_k, unit, SLOTS)
        if IS_SEPARATE:
            column = tl.arange(0, SLOTS)
            given = pointer(experts, tl.int64 if INDEX == "int64" else tl.int32)
            named = tl.load(given + token * columns + column, column < columns, -1)
            factors = tl.load(pointer(weights, tl.float32) + token * columns + column, column < columns, 0.0)
        done = token * 0
        while done < hidden:
            at = tl.multiple_of(done.to(tl.int32), _ELEMENTS) + tl.arange(0, _ELEMENTS)
            total = tl.full([_ELEMENTS], 0.0, tl.float32)
            if first_bias != 0:
                total += load_floats(first_bias, token * hidden, at, hidden, DTYPE, IS_ALIGNED)
            if second_bias != 0:
                total += load_floats(second_bias, token * hidden, at, hidden, DTYPE, IS_ALIGNED)
            if IS_SEPARATE:
                is_missing = named != -1
            key = tl.min(keys, 0)
            while key < NONE:
                peer = key * unit // local
                before = count_between(sent, tokens, peer, start, token)
                index = before >> 32 if IS_SEPARATE else before & 0x7FFFFFFF
                _, _, message = inbox(state, peer)
                while (key < NONE) & (key * unit // local == peer):
                    term = load_floats(message + index * pitch, index * 0, at, hidden, WIRE, IS_ALIGNED)
                    if IS_SEPARATE:
                        term *= tl.sum(tl.where(named == key, factors, 0.0), 0)
                        is_missing &= named != key
                    total += term
                    index += 1
                    key = key_after(keys, key)
            if IS_SEPARATE:  # noqa: SIM102
                if tl.max(is_missing.to(tl.int32), 0) != 0:
                    refuse(state, status, _NOT_DISPATCHED, token, token)
                    total += float("nan")
            store_floats(x, token * hidden, at, hidden, total, DTYPE, IS_ALIGNED)
            done += _ELEMENTS
        token += tl.num_programs(0)
