"""Works out a routing for the throughput mode, with the other ranks.

Between hosts of several ranks a token takes two hops: once to each host that wants it, to the relay there, and on
to that host's ranks. Otherwise it takes one.
"""

from dataclasses import replace

import numpy as np
import torch

from shoal.ep._hop import Array, Hop, hop_for
from shoal.ep._routing import ThroughputRouting
from shoal.ep._wire import Terms, Wire


def ranks_wanting(experts: Array, num_experts: int, ranks: int) -> Array:
    """bool [ranks, tokens]."""
    wanted = np.zeros((ranks + 1, len(experts)), bool)  # -1 lands in the last row
    wanted[experts.T // (num_experts // ranks), np.arange(len(experts))] = True
    return wanted[:ranks]


def _carry(wire: Wire, hop: Hop, *tables: Array) -> list[Array]:
    sent = [torch.from_numpy(table).to(wire.device) for table in tables]
    received = [table.new_empty((hop.rows, table.shape[1])) for table in sent]
    wire.mover(wire.device).spread(hop, list(zip(sent, received, strict=True)))
    return [table.numpy(force=True) for table in received]


def _hop_from_relays(wire: Wire, wanted_bits: Array, source_counts: Array) -> Hop:
    hosts = wire.hosts
    wanted = np.unpackbits(wanted_bits, 1, wire.size).view(bool).T & hosts.is_local[:, None]
    relays = np.repeat(hosts.relays_here, source_counts)
    hop = hop_for(wanted, np.bincount(relays, minlength=wire.size), crosses_hosts=False)
    return replace(hop, places=np.argsort(relays, kind="stable")[:, None])


def plan(
    wire: Wire, experts: Array, num_experts: int, wanted: Array | None, terms: Terms, flag: bool
) -> tuple[ThroughputRouting, bool]:
    """Also says whether any rank has raised its `flag`."""
    tokens, hosts, local = len(experts), wire.hosts, num_experts // wire.size
    wanted = ranks_wanting(experts, num_experts, wire.size) if wanted is None else wanted
    first = hosts.wanted_of_relays(wanted) if hosts.need_relays else wanted
    numbers = np.empty((wire.size, 3), np.int64)
    numbers[:, 0], numbers[:, 1], numbers[:, 2] = first.sum(1), wanted.sum(1), flag
    arrival_counts, source_counts, flags = wire.agree("dispatch", terms, numbers).T

    labels = np.empty((tokens, 1 + experts.shape[1]), np.int32)
    labels[:, 0], labels[:, 1:] = np.arange(tokens), experts
    hops = [hop_for(first, arrival_counts, hosts.are_several)]
    if hosts.need_relays:
        labels, bits = _carry(wire, hops[0], labels, np.ascontiguousarray(np.packbits(wanted.T, 1)))
        hops.append(_hop_from_relays(wire, bits, source_counts))
    (labels,) = _carry(wire, hops[-1], labels)

    own = labels[:, 1:].astype(np.int64)
    own -= wire.rank * local
    own = np.where(own.view(np.uint64) < local, own, -1)
    counts = np.bincount(own.ravel() + 1, minlength=local + 1)[1:]
    routing = ThroughputRouting(
        wire.group, wire.new_name(), tokens, hops, source_counts, labels[:, 0], own, counts
    )
    return routing, bool(flags.any())
