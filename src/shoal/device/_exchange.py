"""The kernel of every collective, send and receive within a host. _protocol.py explains its words.

Each member has an input for every member and an output from every member, any of which may be empty. The kernel
either copies what arrives to the outputs, or reduces it in rank order into this member's own output.
native/direct/algorithms.cpp expresses each operation in these terms.

Tile t of a buffer always belongs to lane t % lanes. A lane reads a tile of all inputs before it writes that tile of
any output, so a call may work in place.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from shoal.device._memory import TILE, acquire, copy, fill, pointer
from shoal.device._numbers import reduce_slots
from shoal.device._protocol import HEADER, HEADERS, differs, give_up, post, wait

PER_MEMBER = ("bases", "inputs", "input_sizes", "outputs", "output_sizes")


@triton.jit
def _pick(values: tl.tuple, member: tensor) -> tensor:
    chosen = values[0].to(tl.int64)
    for index in tl.static_range(1, len(values)):
        chosen = tl.where(member == index, values[index].to(tl.int64), chosen)
    return chosen


@triton.jit
def _copy_tiles(
    buffer: tensor, size: tensor, slot: tensor, start: tensor, end: tensor, IS_OUTGOING: constexpr
) -> None:
    """Copies this lane's tiles between `start` and `end` of a buffer to a slot, or back."""
    while start < tl.minimum(end, size):
        if IS_OUTGOING:
            copy(slot, buffer + start, tl.minimum(size - start, TILE))
        else:
            copy(buffer + start, slot, tl.minimum(size - start, TILE))
        start += tl.num_programs(0) * TILE
        slot += TILE


@triton.jit
def _reduce_tiles(
    output: tensor,
    size: tensor,
    slot: tensor,
    pitch: tensor,
    start: tensor,
    end: tensor,
    divisor: tensor,
    MEMBERS: constexpr,
    DTYPE: constexpr,
    REDUCTION: constexpr,
) -> None:
    while start < tl.minimum(end, size):
        length = tl.minimum(size - start, TILE)
        # An unaligned result is written to the first slot, and copied from there.
        is_aligned = (output | length) % 16 == 0
        to = tl.where(is_aligned, output + start, slot)
        reduce_slots(to, slot, pitch, length, divisor, MEMBERS, DTYPE, REDUCTION)
        if not is_aligned:
            tl.debug_barrier()
            copy(output + start, slot, length)
        start += tl.num_programs(0) * TILE
        slot += TILE


@triton.jit
def exchange(
    bases: tl.tuple,
    inputs: tl.tuple,
    input_sizes: tl.tuple,
    outputs: tl.tuple,
    output_sizes: tl.tuple,
    me: tensor,
    members: tensor,
    stride: tensor,
    pitch: tensor,
    tiles: tensor,
    steps: tensor,
    control: tensor,
    status: tensor,
    limit: tensor,
    kind: tensor,
    count: tensor,
    shape: tensor,
    is_pairwise: tensor,
    divisor: tensor,
    DTYPE: constexpr,
    REDUCTION: constexpr,
) -> None:
    """Mailboxes::launch in native/direct/mailboxes.h describes the parameters."""
    MEMBERS: constexpr = len(bases)
    lane = tl.program_id(0).to(tl.int64)
    # The step lives on the device, so that a graph can replay the launch.
    step = tl.load(pointer(steps, tl.int32) + lane)
    longest = lane * 0
    for index in tl.static_range(MEMBERS):
        longest = tl.maximum(longest, input_sizes[index])

    start = lane * TILE
    has_failed = acquire(control, tl.int32) != 0
    goes_on = ~has_failed
    # Only the two members of a pair see that its sizes differ. The others find out in a further round.
    needs_second_round = (is_pairwise != 0) & (MEMBERS > 2)
    while goes_on:
        step += 2
        end = start + tiles * tl.num_programs(0) * TILE
        mailbox = (2 * lane + (step >> 1 & 1)) * stride
        own = _pick(bases, me) + mailbox

        # Each member starts with the next one, so that they do not all write to the same one first.
        distance = lane * 0
        while distance < MEMBERS:
            distance += 1
            to = (me + distance) % MEMBERS
            slot = _pick(bases, to) + mailbox + HEADERS + me * pitch
            _copy_tiles(_pick(inputs, to), _pick(input_sizes, to), slot, start, end, True)
        tl.debug_barrier()  # One thread's release must cover the stores of all.
        flag = step + ((end < longest) | needs_second_round).to(tl.int32)
        for index in tl.static_range(MEMBERS):
            if members >> index & 1:
                sent = tl.where(is_pairwise != 0, input_sizes[index], count)
                expected = tl.where(is_pairwise != 0, output_sizes[index], shape)
                post(bases[index] + mailbox + me * HEADER, flag, kind, sent, expected)

        fault, culprits, more = wait(own, step, members, lane * 0, status, limit, MEMBERS)
        other = me
        for index in tl.static_range(MEMBERS):
            sent = tl.where(is_pairwise != 0, output_sizes[index], count)
            expected = tl.where(is_pairwise != 0, input_sizes[index], shape)
            is_compared = (members >> index & 1 != 0) & (fault == 0)
            is_other = is_compared & differs(own + index * HEADER, kind, sent, expected)
            other = tl.where(is_other, index, other)
            culprits = tl.where(is_other, 1 << index, culprits)

        has_failed = culprits != 0
        if has_failed:
            sent = tl.where(is_pairwise != 0, _pick(input_sizes, other), count)
            expected = tl.where(is_pairwise != 0, _pick(output_sizes, other), shape)
            give_up(control, status, fault, culprits, limit, kind, sent, expected, own + other * HEADER)
        elif REDUCTION == "none":
            source = lane * 0
            while source < MEMBERS:
                slot = own + HEADERS + source * pitch
                _copy_tiles(_pick(outputs, source), _pick(output_sizes, source), slot, start, end, False)
                source += 1
        else:
            output = _pick(outputs, me)
            size = _pick(output_sizes, me)
            _reduce_tiles(output, size, own + HEADERS, pitch, start, end, divisor, MEMBERS, DTYPE, REDUCTION)
        start = end
        goes_on = ~has_failed & (more != 0)
        needs_second_round = needs_second_round & False

    tl.debug_barrier()  # All threads have read the step, and have written their results.
    tl.store(pointer(steps, tl.int32) + lane, step)
    source = tl.where(has_failed, lane * 0, MEMBERS)
    while source < MEMBERS:
        at = lane * TILE
        while at < _pick(output_sizes, source):
            fill(_pick(outputs, source) + at, tl.minimum(_pick(output_sizes, source) - at, TILE), -1)
            at += tl.num_programs(0) * TILE
        source += 1
