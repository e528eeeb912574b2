"""The kernels that end one rank's writing and begin its reading. They use the flags of ../_protocol.py.

A rank has two outboxes and two inboxes for each peer, which the exchanges use in turn. It writes an exchange only
after it has read the one before, so it never writes to a box that is still being read. Within a host, an outbox is
the peer's inbox. Between hosts both are in pinned memory, and native/direct/proxy.h carries one to the other.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from shoal.device._memory import acquire, pointer
from shoal.device._protocol import HEADER, differs, give_up, post, wait

# The words of `Entry` in native/direct/expert_mailboxes.cpp, and of `Header` in proxy.h.
_STEP, _OUTBOX, _INBOX, _NEXT_OUTBOX, _NEXT_INBOX, _MEMBER = map(constexpr, range(6))
_SIZE, _TOKENS, _ROWS_AT = map(constexpr, (4, 5, 6))


@triton.jit
def _entry(state: tensor, peer: tensor) -> tensor:
    return pointer(state + 64 * (peer + 1), tl.int64)


@triton.jit
def has_failed(state: tensor) -> tensor:
    """Once this is true it stays so, and no routing may be trusted."""
    return acquire(state, tl.int32) != 0


@triton.jit
def refuse(state: tensor, status: tensor, FAULT: constexpr, found: tensor, limit: tensor) -> None:
    """Gives up because of this rank's own input."""
    zero = state * 0
    give_up(state, status, zero + FAULT, zero, zero, zero, found.to(tl.int64), limit.to(tl.int64), state)


@triton.jit
def last_step(state: tensor) -> tensor:
    return tl.load(_entry(state, state * 0) + _STEP)


@triton.jit
def outbox(state: tensor, peer: tensor) -> tensor:
    return tl.load(_entry(state, peer) + _OUTBOX) + HEADER


@triton.jit
def inbox(state: tensor, peer: tensor) -> tensor:
    """Returns its address, the peer's number of tokens, and the address of the rows."""
    header = tl.load(_entry(state, peer) + _INBOX)
    tokens = tl.load(pointer(header, tl.int64) + _TOKENS, volatile=True)
    rows_at = tl.load(pointer(header, tl.int64) + _ROWS_AT, volatile=True)
    return header + HEADER, tokens, header + HEADER + rows_at


@triton.jit
def _with_routing(shape: tensor, name: tensor) -> tensor:
    """A routing's name is on the device, because one rank may replay a graph while another does not."""
    return shape | tl.load(pointer(name, tl.int32), name != 0, 0).to(tl.int64) << 32


@triton.jit
def post_all(
    state: tensor,
    kind: tensor,
    count: tensor,
    shape: tensor,
    name: tensor,
    tokens: tensor,
    rows_at: tensor,
    prefixes: tensor,
    length: tensor,
    start: tensor,
    end: tensor,
    shift: tensor,
    pitch: tensor,
) -> None:
    """One program for each peer. The outbox has the window's rows, as that half of its prefix counts them."""
    if has_failed(state):
        return
    peer = tl.program_id(0).to(tl.int64)
    entry = _entry(state, peer)
    step = tl.load(entry + _STEP) + 2
    header = tl.load(entry + _OUTBOX)
    read = tl.load(entry + _INBOX)
    next_outbox = tl.load(entry + _NEXT_OUTBOX)
    next_inbox = tl.load(entry + _NEXT_INBOX)
    prefix = pointer(prefixes, tl.int64) + peer * (length + 1)
    rows = (tl.load(prefix + end) - tl.load(prefix + start)) >> shift & 0x7FFFFFFF
    tl.debug_barrier()  # All threads have read the entry.
    tl.store(entry + _STEP, step)
    tl.store(entry + _OUTBOX, next_outbox)
    tl.store(entry + _INBOX, next_inbox)
    tl.store(entry + _NEXT_OUTBOX, header)
    tl.store(entry + _NEXT_INBOX, read)
    tl.store(pointer(header, tl.int64) + _SIZE, rows_at + rows * pitch)
    tl.store(pointer(header, tl.int64) + _TOKENS, tokens)
    tl.store(pointer(header, tl.int64) + _ROWS_AT, rows_at)
    # The release also covers the earlier kernels of the stream, which have written the outbox.
    post(header, step.to(tl.int32), kind, count, _with_routing(shape, name))


@triton.jit
def wait_for_all(
    state: tensor, status: tensor, limit: tensor, kind: tensor, count: tensor, shape: tensor, name: tensor
) -> None:
    """One program for each peer. No other kernel waits, so none needs its programs to run at the same time."""
    if has_failed(state):
        return
    peer = tl.program_id(0).to(tl.int64)
    entry = _entry(state, peer)
    header = tl.load(entry + _INBOX)
    step = tl.load(entry + _STEP).to(tl.int32)
    fault, _, _ = wait(header, step, peer * 0 + 1, tl.load(entry + _MEMBER), status, limit, 1)
    shape = _with_routing(shape, name)
    if (fault != 0) | differs(header, kind, count, shape):
        give_up(state, status, fault, peer, limit, kind, count, shape, header)
