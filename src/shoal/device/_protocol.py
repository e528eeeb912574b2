"""How the kernels of a host's ranks, the *members*, signal each other.

Each program of a kernel is a *lane*, which works only with the same lane of the other members, in *rounds*. For
each lane, a member's memory has two *mailboxes*, which the rounds use in turn. A mailbox has a header and a *slot*
for each member. In a round, a lane

1. writes its data into its slot in each member's mailbox,
2. writes the call's signature into its header there, and then the header's *flag* with release semantics,
3. waits with acquire semantics for all flags in its own mailbox, and compares the signatures, and
4. reads the slots of its own mailbox.

A member can be only one round ahead of another, so nobody writes to a mailbox that is still being read. A flag
holds the lane's *step*, which counts its rounds in twos and may wrap around. Its lowest bit says that the member
has more to send. tests/device/test_model.py checks this protocol under weak memory ordering.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from shoal.device._memory import acquire, pointer, release

HEADER = constexpr(64)  # bytes: the flag, and from byte 8 the signature's three words
HEADERS = constexpr(16 * 64)
# The offsets and faults of `Status` in native/direct/monitor.h.
_CLOCK, _GONE, _FAULT, _CULPRITS, _OURS, _THEIRS, _LIMIT = map(constexpr, (0, 8, 16, 24, 32, 56, 80))
_MISMATCH, _TIMEOUT, _PEER_GONE = map(constexpr, (1, 2, 3))
_SPINS_PER_CHECK = constexpr(256)  # The status is in host memory, which is slow to read.


@triton.jit
def _store_signature(address: tensor, kind: tensor, count: tensor, shape: tensor) -> None:
    words = pointer(address, tl.int64)
    tl.store(words, kind)
    tl.store(words + 1, count)
    tl.store(words + 2, shape)


@triton.jit
def post(header: tensor, flag: tensor, kind: tensor, count: tensor, shape: tensor) -> None:
    """One thread makes all scalar stores, so the release orders the signature too."""
    _store_signature(header + 8, kind, count, shape)
    release(header, flag)


@triton.jit
def wait(
    mailbox: tensor,
    step: tensor,
    members: tensor,
    first: tensor,
    status: tensor,
    limit: tensor,
    MEMBERS: constexpr,
) -> tensor:
    """Returns a fault or 0, the mask of the members to blame, and whether any member has more to send.

    Bit 0 of the masks stands for the member `first`.
    """
    pending = members
    fault = members * 0
    gone = members * 0
    start = members * 0 - 1
    more = step * 0
    spins = step * 0
    while (pending != 0) & (fault == 0):
        for member in tl.static_range(MEMBERS):
            if pending >> member & 1:
                flag = acquire(mailbox + member * HEADER, tl.int32)
                if flag & -2 == step:
                    pending ^= 1 << member
                    more |= flag & 1
        # `gone` was read before the flags, so these members have posted all that they ever will.
        fault = tl.where(gone & pending != 0, _PEER_GONE, fault)
        spins += 1
        if (spins % _SPINS_PER_CHECK == 0) & (pending != 0) & (fault == 0):
            gone = acquire(status + _GONE, tl.int64) >> first
            now = acquire(status + _CLOCK, tl.int64)
            start = tl.where(start < 0, now, start)
            fault = tl.where(now - start > limit, _TIMEOUT, fault)
    tl.debug_barrier()  # This extends one thread's acquire to all.
    return fault, tl.where(fault == _PEER_GONE, gone & pending, pending), more


@triton.jit
def differs(header: tensor, kind: tensor, count: tensor, shape: tensor) -> tensor:
    words = pointer(header + 8, tl.int64)
    is_other = tl.load(words, volatile=True) != kind
    return (
        is_other | (tl.load(words + 1, volatile=True) != count) | (tl.load(words + 2, volatile=True) != shape)
    )


@triton.jit
def give_up(
    control: tensor,
    status: tensor,
    fault: tensor,
    culprits: tensor,
    limit: tensor,
    kind: tensor,
    count: tensor,
    shape: tensor,
    their_header: tensor,
) -> None:
    """Makes all later kernels give up too. The first lane to do so tells the host why."""
    if tl.atomic_xchg(pointer(control, tl.int32), 1) == 0:
        theirs = pointer(their_header + 8, tl.int64)
        tl.store(pointer(status + _CULPRITS, tl.int64), culprits)
        tl.store(pointer(status + _LIMIT, tl.int64), limit)
        _store_signature(status + _OURS, kind, count, shape)
        _store_signature(status + _THEIRS, tl.load(theirs), tl.load(theirs + 1), tl.load(theirs + 2))
        release(status + _FAULT, tl.where(fault == 0, _MISMATCH, fault))
