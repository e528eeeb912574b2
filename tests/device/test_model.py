"""Model-checks the flag protocol, since the interpreter runs a lane as one thread and ignores all ordering.

The shipped kernel's accesses to its peers' mailboxes are recorded in a real run. The checker then tries every order
that a GPU may give them, and requires that each load sees what it saw in the run, and that no wait lasts for ever.
"""

import itertools
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from shoal import ep
from support.fake_gpu import view
from support.ranks import run_ranks

HEADER, HEADERS = 64, 1024


class Access(NamedTuple):
    kind: str  # load, store, barrier, wait or post; the last two are the atomics on a flag
    place: tuple = ()  # the owner of the mailbox, the mailbox, the sender, and "slot", "count" or "flag"
    value: int = 0
    is_ordered: bool = False  # whether a wait acquires, or a post releases
    is_by_one_thread: bool = False


def record(gpu, locate, calls, *, program, spans_kernels=False):
    """The accesses to the memory that two ranks share. `locate` gives an address's place, or None."""
    from triton._C.libtriton import ir

    builder, trace = gpu._interpreter._builder, []

    def note(kind, pointers, value, is_ordered=False):
        if where := locate(int(pointers.data.flat[0])):
            is_scalar = pointers.data.size == 1
            bits = int.from_bytes(value.data.flat[0].tobytes(), "little", signed=True)
            trace.append(Access(kind, where, bits, is_ordered, is_scalar and kind != "load"))

    load, store, atomic = builder.create_masked_load, builder.create_masked_store, builder.create_atomic_rmw

    def on_load(pointers, mask, *more):
        value = load(pointers, mask, *more)
        return (mask.data.any() and note("load", pointers, value), value)[1]

    def on_store(pointers, value, mask, *more):
        return (mask.data.any() and note("store", pointers, value), store(pointers, value, mask, *more))[1]

    def on_atomic(operation, pointer, value, mask, semantics, scope):
        old, is_post = (
            atomic(operation, pointer, value, mask, semantics, scope),
            operation == ir.ATOMIC_OP.XCHG,
        )
        needed = ir.MEM_SEMANTIC.RELEASE if is_post else ir.MEM_SEMANTIC.ACQUIRE
        is_ordered = semantics == needed and scope == ir.MEM_SYNC_SCOPE.SYSTEM
        note("post" if is_post else "wait", pointer, value if is_post else old, is_ordered)
        return old

    builder.create_masked_load, builder.create_masked_store, builder.create_atomic_rmw = (
        on_load,
        on_store,
        on_atomic,
    )
    builder.create_barrier = lambda: builder.grid_idx[0] != program or trace.append(Access("barrier"))
    if spans_kernels:  # The end of a kernel orders all its threads before those of the next.
        run = gpu._interpreter._run
        gpu._interpreter._run = lambda *launch: (run(*launch), trace.append(Access("barrier")))
    for call in calls:
        call()
    return without_failed_polls(trace)


def record_all_reduces(place, gpu, calls):
    """Of lane 0. A slot stands for its first word."""
    bases, stride, pitch = map(gpu.last_argument, ("bases", "stride", "pitch"))

    def locate(address):
        for owner, base in enumerate(bases):
            mailbox, offset = divmod(address - base, stride)
            sender, at = divmod(offset, HEADER) if offset < HEADERS else divmod(offset - HEADERS, pitch)
            part = {0: "flag", 16: "count"}.get(at) if offset < HEADERS else {0: "slot"}.get(at)
            if mailbox in (0, 1) and part and sender != owner:
                return owner, mailbox, sender, part
        return None

    def all_reduce(call):
        # Each call has other values and another count, so that a stale or an early one shows.
        values = torch.full((4 + 4 * call,), 10 * call + place.rank + 1, dtype=torch.int32)
        dist.all_reduce(tensor := gpu.put(values))
        gpu.get(tensor)

    return record(gpu, locate, [partial(all_reduce, call) for call in range(calls)], program=0)


def without_failed_polls(trace):
    kept = []
    for is_wait, run in itertools.groupby(trace, lambda access: access.kind == "wait"):
        accesses = list(run)
        kept += {access.place: access for access in accesses}.values() if is_wait else accesses
    return kept


def must_precede(earlier, later):
    """PTX's rules. Release and acquire order only their own thread's accesses, and a barrier those of all."""
    if "barrier" in (earlier.kind, later.kind):
        return True
    is_fenced = (later.kind == "post" and later.is_ordered) or (earlier.kind == "wait" and earlier.is_ordered)
    return earlier.is_by_one_thread and later.is_by_one_thread and (is_fenced or earlier.place == later.place)


def needs_of(trace):
    """For each access, the mask of those that must come first. Peers see a barrier's order only through a fence."""
    needs = []
    for index, later in enumerate(trace):
        mask = 0
        for before, earlier in enumerate(trace[:index]):
            is_relaxed = not all(
                each.is_ordered for each in (earlier, later) if each.kind in ("post", "wait")
            )
            if must_precede(earlier, later) and not (is_relaxed and earlier.place != later.place):
                mask |= 1 << before | needs[before]
        needs.append(mask)
    return needs


def find_flaw(traces):
    accesses = [access for trace in traces for access in trace]
    starts = itertools.accumulate(map(len, traces), initial=0)
    needs = [mask << start for trace, start in zip(traces, starts, strict=False) for mask in needs_of(trace)]
    places = {where: index for index, where in enumerate(dict.fromkeys(access.place for access in accesses))}
    seen, stack = set(), [(0, (None,) * len(places))]
    while stack:
        done, memory = stack.pop()
        ready = [
            (index, access)
            for index, access in enumerate(accesses)
            if not done >> index & 1 and not needs[index] & ~done
            if access.kind != "wait" or memory[places[access.place]] == access.value
        ]
        if not ready and done != (1 << len(accesses)) - 1:
            return "a wait never ends"
        # A barrier touches no memory, so the moment at which it is passed makes no difference.
        for index, access in [pair for pair in ready if pair[1].kind == "barrier"][:1] or ready:
            at, after = places[access.place], memory
            if access.kind == "load" and memory[at] != access.value:
                return f"a load of a {access.place[-1]} sees the wrong value"
            if access.kind in ("store", "post"):
                after = (*memory[:at], access.value, *memory[at + 1 :])
            if (state := (done | 1 << index, after)) not in seen:
                seen.add(state)
                stack.append(state)
    return None


def traces_of(fakes, ranks, calls):
    def body(place):
        gpu = fakes.join(place)
        dist.all_reduce(tensor := gpu.put(torch.ones(1)))
        gpu.get(tensor)
        steps = view(gpu.last_argument("steps"), 8).view(np.int32)
        steps[:] = 2**31 - 8 + steps % 4
        place.meet()
        return record_all_reduces(place, gpu, calls)

    return run_ranks(body, ranks)


def test_no_order_of_accesses_breaks_the_protocol_as_its_steps_wrap_around(fakes):
    traces = traces_of(fakes, 2, calls=6)
    steps = [access.value for access in traces[0] if access.kind == "post"]
    assert (len(steps), min(steps) < 0 < max(steps)) == (6, True)
    assert find_flaw(traces) is None

    def changed(change):
        return [
            [new for index, old in enumerate(trace) if (new := change(trace, index, old))] for trace in traces
        ]

    def without_barrier(neighbour, distance):
        def change(trace, index, access):
            is_beside = access.kind == "barrier" and trace[index + distance : index + distance + 1]
            return (
                None
                if is_beside and is_beside[0].place[-1:] == (neighbour,) and is_beside[0].kind != "load"
                else access
            )

        return changed(change)

    # The checker must notice when any one ingredient is missing.
    for kind in ("post", "wait"):
        assert find_flaw(
            changed(
                lambda _, __, old, kind=kind: old._replace(is_ordered=old.is_ordered and old.kind != kind)
            )
        )
    assert find_flaw(without_barrier("count", +1))
    assert find_flaw(without_barrier("flag", -1))
    assert find_flaw(
        changed(lambda _, __, old: old._replace(place=old.place[:1] + old.place[2:]))
    )  # one mailbox


def test_three_ranks_may_each_be_a_call_ahead(fakes):
    traces = traces_of(fakes, 3, calls=3)
    assert (
        find_flaw([[access for access in trace if access.place[-1:] != ("count",)] for trace in traces])
        is None
    )


def test_no_order_of_accesses_breaks_expert_dispatch_as_its_steps_wrap_around(fakes):
    def body(place):
        gpu, peer = fakes.for_experts(place), 1 - place.rank
        dispatcher, places = ep.Dispatcher(2), {}

        def layer(number):
            """Its second dispatch starts before the first has been read. Each has other values and sizes."""
            x, experts = (
                torch.full((1, 4 + 4 * number), 10.0 * number + place.rank + 1),
                torch.tensor([[peer]]),
            )
            pending = [dispatcher.low_latency_dispatch(each, experts, max_tokens=1) for each in (x, -x)]
            got = [each.wait() for each in pending][-1]
            gpu.get(dispatcher.low_latency_combine(3 * got.x, got.routing, torch.ones(1, 1)).wait().x)

        layer(5)
        entries = view(gpu.last_argument("state") + 64, 128).view(np.int64).reshape(2, 8)
        entries[:, 0] = 2**31 - 8
        outbox, inbox, next_outbox, next_inbox = map(gpu._driver.fake_translate, entries[peer, 1:5].tolist())
        for owner, boxes in [(peer, (outbox, next_outbox)), (place.rank, (next_inbox, inbox))]:
            # A row follows the header in a combine, and the table in a dispatch.
            for (turn, box), (offset, part) in itertools.product(
                enumerate(boxes), {0: "flag", 16: "count", HEADER: "slot", HEADER + 16: "row"}.items()
            ):
                places[box + offset] = owner, turn, 1 - owner, part
        place.meet()
        return record(
            gpu, places.get, [partial(layer, number) for number in range(2)], program=peer, spans_kernels=True
        )

    traces = run_ranks(body, 2)
    steps = [access.value for access in traces[0] if access.kind == "post"]
    assert (len(steps), min(steps) < 0 < max(steps)) == (6, True)
    assert {access.place[-1] for access in traces[0] if access.kind == "load"} == {"count", "slot", "row"}
    assert find_flaw(traces) is None
    for change in (
        lambda old: old._replace(is_ordered=old.is_ordered and old.kind != "post"),
        lambda old: old._replace(is_ordered=old.is_ordered and old.kind != "wait"),
        lambda old: old._replace(place=old.place[:1] + old.place[2:]),  # one box
    ):
        assert find_flaw([list(map(change, trace)) for trace in traces])
