"""Works out a routing for the throughput mode, with the other ranks.

Between hosts of several ranks a token takes two hops: once to each host that wants it, to the relay there, and on
to that host's ranks. Otherwise it takes one.
"""

from typing import NamedTuple

import numpy as np

from shoal import _core
from shoal.ep._hop import Array, Hop, sends_for, sends_to
from shoal.ep._routing import ThroughputRouting
from shoal.ep._wire import Terms, Wire


class Plan(NamedTuple):
    routing: ThroughputRouting
    weights: Array | None  # [received, K]
    needs_gradient: bool  # on any rank


def ranks_wanting(experts: Array, num_experts: int, ranks: int) -> Array:
    """bool [ranks, tokens]."""
    wanted = np.zeros((ranks + 1, len(experts)), bool)  # -1 lands in the last row
    wanted[experts.T // (num_experts // ranks), np.arange(len(experts))] = True
    return wanted[:ranks]


def _hop_from_relays(wire: Wire, wanted_bits: Array, source_counts: Array) -> Hop:
    hosts = wire.hosts
    wanted = np.unpackbits(wanted_bits, 1, wire.size).view(bool).T & hosts.is_local[:, None]
    relays = np.repeat(hosts.relays_here, source_counts)
    counts, places = np.bincount(relays, minlength=wire.size), np.argsort(relays, kind="stable")[:, None]
    return Hop(len(wanted_bits), *sends_for(wanted), counts, len(relays), places)


def plan(
    wire: Wire,
    experts: Array,
    weights: Array | None,
    num_experts: int,
    wanted: Array | None,
    terms: Terms,
    needs_gradient: bool,
) -> Plan:
    (tokens, top_k), hosts, local = experts.shape, wire.hosts, num_experts // wire.size
    if hosts.need_relays:
        wanted = ranks_wanting(experts, num_experts, wire.size) if wanted is None else wanted
        (sent, sent_counts), final_counts = sends_for(hosts.wanted_of_relays(wanted)), wanted.sum(1)
    else:
        sent, sent_counts = sends_to(experts, local, wire.size) if wanted is None else sends_for(wanted)
        final_counts = sent_counts
    numbers = [
        (*counts, needs_gradient) for counts in zip(sent_counts.tolist(), final_counts.tolist(), strict=True)
    ]
    arrivals, sources, flags = zip(*wire.agree("dispatch", terms, numbers), strict=True)
    arrival_counts, source_counts = np.array((arrivals, sources))
    hops = [Hop(tokens, sent, sent_counts, arrival_counts, sum(arrivals), None, hosts.are_several)]

    # A token's label is its position, its experts and the bits of its weights.
    parts = [np.arange(tokens, dtype=np.int32)[:, None], experts]
    labels = np.concatenate(parts if weights is None else [*parts, weights.view(np.int32)], 1)
    if hosts.need_relays and wanted is not None:
        labels = wire.carry(hops, labels)
        hops.append(_hop_from_relays(wire, wire.carry(hops, np.packbits(wanted.T, 1)), source_counts))
    labels = wire.carry(hops[-1:], labels)

    own, counts = np.empty((len(labels), top_k), np.int64), np.empty(local, np.int64)
    _core.keep_own(labels, labels.shape[1], top_k, wire.rank * local, own, counts)
    routing = ThroughputRouting(
        wire.group, wire.new_name(), tokens, hops, source_counts, labels[:, 0], own, counts
    )
    return Plan(routing, None if weights is None else labels[:, 1 + top_k :].view(np.float32), any(flags))
