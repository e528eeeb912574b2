"""The kernels that compute a routing. A *table* is int32 [tokens, top-k], with one rank's local experts or -1."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from shoal.device._memory import pointer
from shoal.device.experts.signals import has_failed, inbox, last_step, outbox, refuse

_ENTRIES = constexpr(512)  # of a table that are handled at once
_EXPERTS = constexpr(16)  # With more, a kernel would need over 48 KiB of shared memory.
_RANKS = constexpr(64)
_BAD_EXPERT, _OVERFLOW = constexpr(4), constexpr(5)  # Status::Fault in native/direct/monitor.h


@triton.jit
def _extend(prefix: tensor, token: tensor, tokens: tensor, table: tensor, total: tensor) -> tensor:
    """Writes the prefix after each of these tokens, and returns the last value."""
    experts = tl.sum((table >= 0).to(tl.int64), 1)
    counts = experts << 32 | (experts > 0).to(tl.int64)
    tl.store(prefix + token + 1, total + tl.cumsum(counts, 0), token < tokens)
    return total + tl.sum(counts, 0)


@triton.jit
def send_routing(
    state: tensor,
    status: tensor,
    experts: tensor,
    weights: tensor,
    own: tensor,
    sent: tensor,
    tokens: tensor,
    top_k: tensor,
    local: tensor,
    INDEX: constexpr,
    SLOTS: constexpr,
    IS_DISTINCT: constexpr,
) -> None:
    """One program for each peer, which gets its table and then the weights. `own` gets a copy of the experts."""
    if has_failed(state):
        return
    peer = tl.program_id(0).to(tl.int64)
    num_experts = local * tl.num_programs(0)
    given = pointer(experts, tl.int64 if INDEX == "int64" else tl.int32)
    to = pointer(outbox(state, peer), tl.int32)
    prefix = pointer(sent, tl.int64) + peer * (tokens + 1)
    total = peer * 0
    tl.store(prefix, total)
    start = peer * 0
    while start < tokens:
        token = start + tl.arange(0, _ENTRIES // SLOTS)
        slot = tl.arange(0, SLOTS)[None, :]
        at = token[:, None] * top_k + slot
        is_used = (token[:, None] < tokens) & (slot < top_k)
        expert = tl.load(given + at, is_used, -1).to(tl.int64)
        is_bad = (expert < -1) | (expert >= num_experts)
        last_bad = tl.max(tl.max(tl.where(is_bad, at, -1), 1), 0)
        if (last_bad >= 0) & (peer == 0):
            refuse(state, status, _BAD_EXPERT, tl.load(given + last_bad), num_experts)
        tl.store(pointer(own, tl.int32) + at, expert.to(tl.int32), is_used & (peer == 0))
        is_theirs = (expert >= peer * local) & (expert < (peer + 1) * local)
        if IS_DISTINCT:
            earlier = peer * 0
            while earlier < top_k:
                other = tl.load(given + token * top_k + earlier, token < tokens, -1).to(tl.int64)
                is_theirs &= (expert != other[:, None]) | (slot <= earlier)
                earlier += 1
        table = tl.where(is_theirs, expert - peer * local, -1).to(tl.int32)
        tl.store(to + at, table, is_used)
        has_weight = is_used & (weights != 0)
        tl.store(to + tokens * top_k + at, tl.load(pointer(weights, tl.int32) + at, has_weight), has_weight)
        total = _extend(prefix, token, tokens, table, total)
        start += _ENTRIES // SLOTS


@triton.jit
def _matches(table: tensor, entry: tensor, entries: tensor, expert: tensor) -> tensor:
    """Returns int32 [entries, experts], with 1 where an entry of the table names the expert."""
    named = tl.load(table + entry, entry < entries, -1, cache_modifier=".cg")
    return (named[:, None] == expert[None, :]).to(tl.int32)


@triton.jit
def count_tokens(
    state: tensor,
    got: tensor,
    counts: tensor,
    max_tokens: tensor,
    top_k: tensor,
    local: tensor,
    SLOTS: constexpr,
) -> None:
    """One program for each source. `counts` is int32 [ranks, local experts]."""
    if has_failed(state):
        return
    source = tl.program_id(0).to(tl.int64)
    address, tokens, _ = inbox(state, source)
    table = pointer(address, tl.int32)
    prefix = pointer(got, tl.int64) + source * (max_tokens + 1)
    total = source * 0
    tl.store(prefix, total)
    start = source * 0
    while start < max_tokens:
        token = start + tl.arange(0, _ENTRIES // SLOTS)
        slot = tl.arange(0, SLOTS)[None, :]
        is_used = (token[:, None] < tokens) & (slot < top_k)
        part = tl.load(table + token[:, None] * top_k + slot, is_used, -1, cache_modifier=".cg")
        total = _extend(prefix, token, max_tokens, part, total)
        start += _ENTRIES // SLOTS
    first = source * 0
    while first < local:
        expert = (first + tl.arange(0, _EXPERTS)).to(tl.int32)
        count = expert * 0
        done = source * 0
        while done < tokens * top_k:
            count += tl.sum(_matches(table, done + tl.arange(0, _ENTRIES), tokens * top_k, expert), 0)
            done += _ENTRIES
        tl.store(pointer(counts, tl.int32) + source * local + expert, count, expert < local)
        first += _EXPERTS


@triton.jit
def sum_counts(
    state: tensor,
    status: tensor,
    got: tensor,
    counts: tensor,
    source_ends: tensor,
    totals: tensor,
    ends: tensor,
    spans: tensor,
    name: tensor,
    ranks: tensor,
    max_tokens: tensor,
    local: tensor,
    align: tensor,
    capacity: tensor,
) -> None:
    """A single program. It replaces each of the `counts` with the sum of those of the earlier sources.

    `totals` and `ends` get each expert's number of rows, and where they end after their padding. `spans` is
    DeepEP's `layout_range`. After a failure the counts are 0, so that later kernels stay within their tensors.
    """
    is_sound = ~has_failed(state)
    tl.store(pointer(name, tl.int32), last_step(state).to(tl.int32))
    received = ranks * 0
    done = ranks * 0
    while done < ranks:
        source = done + tl.arange(0, _RANKS)
        last = pointer(got, tl.int64) + source * (max_tokens + 1) + max_tokens
        tokens = tl.load(last, (source < ranks) & is_sound, 0) & 0x7FFFFFFF
        tl.store(pointer(source_ends, tl.int32) + source, received + tl.cumsum(tokens, 0), source < ranks)
        received += tl.sum(tokens, 0)
        done += _RANKS

    rows = ranks * 0
    first = ranks * 0
    while first < local:
        expert = first + tl.arange(0, _EXPERTS)
        total = expert * 0
        done = ranks * 0
        while done < ranks:
            sources = done + tl.arange(0, _RANKS)[:, None]
            is_used = (sources < ranks) & (expert[None, :] < local)
            at = pointer(counts, tl.int32) + sources * local + expert[None, :]
            count = tl.load(at, is_used & is_sound, 0).to(tl.int64)
            before = total[None, :] + tl.cumsum(count, 0) - count
            tl.debug_barrier()  # Several threads may have to read a count before one of them replaces it.
            tl.store(at, before, is_used)
            span = pointer(spans, tl.int64) + expert[None, :] * ranks + sources
            tl.store(span, before << 32 | count, is_used & (spans != 0))
            total += tl.sum(count, 0)
            done += _RANKS
        padded = (total + align - 1) // align * align
        end = rows + tl.cumsum(padded, 0)
        tl.store(pointer(totals, tl.int32) + expert, tl.where(end > capacity, 0, total), expert < local)
        tl.store(pointer(ends, tl.int32) + expert, tl.minimum(end, capacity), expert < local)
        rows += tl.sum(padded, 0)
        first += _EXPERTS
    if rows > capacity:
        refuse(state, status, _OVERFLOW, rows, capacity)


@triton.jit
def end_before(ends: tensor, index: tensor, is_used: tensor) -> tensor:
    return tl.load(pointer(ends, tl.int32) + index - 1, is_used & (index > 0), 0).to(tl.int64)


@triton.jit
def place_tokens(
    state: tensor,
    got: tensor,
    counts: tensor,
    source_ends: tensor,
    ends: tensor,
    positions: tensor,
    experts: tensor,
    weights: tensor,
    row_indices: tensor,
    row_positions: tensor,
    length: tensor,
    max_tokens: tensor,
    top_k: tensor,
    local: tensor,
    batch: tensor,
) -> None:
    """One program for each source. It fills the routing's tensors, which have `length` entries.

    The tokens that did not come fill the entries after those that did, with -1. An expert's rows start where the
    previous expert's end, or at a multiple of `batch` if that is not 0.
    """
    is_sound = ~has_failed(state)
    source = tl.program_id(0).to(tl.int64)
    address, tokens, _ = inbox(state, source)
    entries = tl.where(is_sound, tokens * top_k, 0)
    table = pointer(address, tl.int32)
    prefix = pointer(got, tl.int64) + source * (max_tokens + 1)
    base = end_before(source_ends, source, is_sound)
    spare = end_before(source_ends, source * 0 + tl.num_programs(0), is_sound) + source * max_tokens - base
    done = source * 0
    while done < max_tokens * top_k:
        entry = done + tl.arange(0, _ENTRIES)
        token = entry // top_k
        is_used = token < max_tokens
        before = tl.load(prefix + token, is_used & is_sound, 0) & 0x7FFFFFFF
        has_come = tl.load(prefix + token + 1, is_used & is_sound, 0) & 0x7FFFFFFF > before
        index = tl.where(has_come, base + before, spare + token - before)
        at = index * top_k + entry % top_k
        is_used &= index < length
        expert = tl.load(table + entry, has_come, -1, cache_modifier=".cg")
        weight = tl.load(table + entries + entry, has_come & (weights != 0), 0, cache_modifier=".cg")
        position = tl.where(has_come, token, -1)
        tl.store(pointer(positions, tl.int32) + index, position, is_used & (entry % top_k == 0))
        tl.store(pointer(experts, tl.int64) + at, expert, is_used & (experts != 0))
        tl.store(pointer(weights, tl.int32) + at, weight, is_used & (weights != 0))
        tl.store(pointer(row_indices, tl.int32) + at, -1, is_used & (expert < 0) & (row_indices != 0))
        done += _ENTRIES

    first = tl.where(row_indices != 0, 0, local)
    while first < local:
        number = first + tl.arange(0, _EXPERTS)
        free = tl.where(batch != 0, number * batch, end_before(ends, number, number < local)).to(tl.int32)
        free += tl.load(pointer(counts, tl.int32) + source * local + number, number < local, 0)
        done = source * 0
        while done < entries:
            entry = done + tl.arange(0, _ENTRIES)
            matches = _matches(table, entry, entries, number.to(tl.int32))
            row = tl.sum(matches * (free[None, :] + tl.cumsum(matches, 0)), 1) - 1
            index = base + (tl.load(prefix + entry // top_k, row >= 0, 0) & 0x7FFFFFFF)
            tl.store(pointer(row_indices, tl.int32) + index * top_k + entry % top_k, row, row >= 0)
            tl.store(
                pointer(row_positions, tl.int32) + row, entry // top_k, (row >= 0) & (row_positions != 0)
            )
            free += tl.sum(matches, 0)
            done += _ENTRIES
        first += _EXPERTS
