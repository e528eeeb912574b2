"""A trace's communication, matched up over the ranks.

An *exchange* is one collective or one message, and a rank's call is its *part* in that.
"""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.errors import UsageError
from shoal.ops import OPERATIONS
from shoal.trace._format import FAILED, POINT_TO_POINT
from shoal.trace._model import Call, RankTrace, Trace

# Those that end on all ranks at about the same time.
_SYMMETRIC = ("all_reduce", "all_gather", "barrier")


def element_bytes(dtype: str) -> int:
    bits = re.search(r"\d{1,3}", dtype)
    return max(int(bits[0]) // 8, 1) if bits else 1


def size_of(call: Call, ranks: int) -> int:
    """In bytes: the larger of the send and the receive buffer, as on a root."""
    sent, received = (sum(map(math.prod, shapes)) for shapes in (call.inputs, call.outputs))
    elements = {"gather": sent * ranks, "scatter": received * ranks}.get(call.operation, max(sent, received))
    return min(max(elements, 0) * element_bytes(call.dtype), 1 << 60)


def moves_data(call: Call) -> bool:
    return call.role != "wait" and (call.operation in POINT_TO_POINT or call.operation in OPERATIONS)


@dataclass
class Parts:
    """One rank's, in order. Times are nanoseconds on the first rank's clock, and an `end` of 0 is not known."""

    rank: RankTrace
    events: Any  # indices
    exchanges: Any
    start: Any
    end: Any

    @property
    def calls(self) -> Any:
        return self.rank.events["call"][self.events]


@dataclass
class Exchanges:
    """Only those that all their ranks have recorded."""

    parts: dict[int, Parts]
    last_start: Any  # by exchange, as is the next
    size_bytes: Any  # the largest of its parts
    notes: list[str]


def _parts_by_channel(trace: Trace, rank: RankTrace) -> dict[tuple[Any, ...], Any]:
    """The events' indices. A channel starts with its number of parts."""
    events = rank.events
    channels: dict[tuple[Any, ...], list[Any]] = defaultdict(list)
    usable = np.flatnonzero((events["position"] >= 0) & (events["state"] & FAILED == 0))
    order = usable[np.argsort(events["call"][usable], kind="stable")]
    numbers, starts = np.unique(events["call"][order], return_index=True)
    for number, own in zip(numbers.tolist(), np.split(order, starts[1:]), strict=False):
        if not moves_data(call := rank.calls[number]):
            continue
        if call.is_collective:
            channels[len(trace.groups[call.group].members), call.group].append(own)
            continue
        peers = events["ref"][own] if call.is_any_source else np.full(len(own), call.peer)
        for peer in np.unique(peers).tolist():
            ends = (rank.rank, peer) if call.operation == "send" else (peer, rank.rank)
            channels[2, call.group, ends, call.tag].append(own[peers == peer])
    return {channel: np.concatenate(indices) for channel, indices in channels.items()}


def _align_clocks(parts: dict[int, Parts], count: int) -> None:
    """A host's clock is set by the collectives that it ends together with a host that has been set."""
    by_host, ends = defaultdict(list), np.zeros(count, np.int64)
    for own in parts.values():
        by_host[own.rank.host].append(own)
    for ranks in by_host.values() if len(by_host) > 1 else ():
        marks = [
            np.array([call.operation in _SYMMETRIC for call in own.rank.calls], bool)[own.calls]
            & (own.end > 0)
            for own in ranks
        ]
        pairs = [(own.end[mark], ends[own.exchanges[mark]]) for own, mark in zip(ranks, marks, strict=True)]
        differences = np.concatenate([(ours - theirs)[theirs > 0] for ours, theirs in pairs])
        offset = int(np.median(differences)) if len(differences) else 0
        for own, mark in zip(ranks, marks, strict=True):
            own.start -= offset
            own.end[own.end > 0] -= offset
            ends[own.exchanges[mark]] = own.end[mark]


def match_up(trace: Trace) -> Exchanges:
    by_channel = defaultdict(list)
    for rank in trace.ranks.values():
        for channel, indices in _parts_by_channel(trace, rank).items():
            by_channel[channel].append((rank, indices))
    found: dict[int, list[Any]] = defaultdict(list)
    count = unmatched = 0
    for (needed, *_), sides in by_channel.items():
        positions, present = np.unique(
            np.concatenate([rank.events["position"][own] for rank, own in sides]), return_counts=True
        )
        whole = positions[present == needed] if needed > 1 else positions[:0]
        unmatched += int(present[present != needed].sum())
        for rank, own in sides:
            own = own[np.isin(rank.events["position"][own], whole)]
            found[rank.rank].append(
                np.stack([own, count + np.searchsorted(whole, rank.events["position"][own])])
            )
        count += len(whole)
    notes = [f"{unmatched} calls are left out, as not all their ranks recorded them"] * bool(unmatched)
    if any(rank.has_failed for rank in trace.ranks.values()):
        notes.append("the job did not reach its end; `shoal diagnose` says why")
    if not count:
        why = (
            "the job had one rank, so it communicated with no other"
            if trace.size == 1
            else "the trace has no collective or message that all its ranks recorded"
        )
        raise UsageError("; ".join([why, *trace.all_notes, *notes]))
    parts = {}
    for number, pieces in sorted(found.items()):
        rank, (events, exchanges) = trace.ranks[number], np.concatenate(pieces, 1)
        order = np.argsort(events)
        parts[number] = Parts(
            rank,
            events[order],
            exchanges[order],
            *(rank.events[side][events[order]] for side in ("start", "end")),
        )
    _align_clocks(parts, count)
    last_start, sizes = np.zeros((2, count), np.int64)
    for own in parts.values():
        last_start[own.exchanges] = np.maximum(last_start[own.exchanges], own.start)
        of_calls = [
            size_of(call, len(trace.groups[call.group].members)) if moves_data(call) else 0
            for call in own.rank.calls
        ]
        sizes[own.exchanges] = np.maximum(sizes[own.exchanges], np.array(of_calls, np.int64)[own.calls])
    return Exchanges(parts, last_start, sizes, notes)
