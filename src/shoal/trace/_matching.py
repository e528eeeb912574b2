"""Matches the calls that different ranks made for the same collective or message.

A *match* is such a set of calls: one from each member of the group, or a send and its receive.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.errors import UsageError
from shoal.ops import OPERATIONS
from shoal.trace._format import FAILED, POINT_TO_POINT
from shoal.trace._model import Call, RankTrace, Trace

# These collectives end on all ranks at about the same time.
_END_TOGETHER = ("all_reduce", "all_gather", "barrier")


def _element_bytes(dtype: str) -> int:
    bits = re.search(r"\d{1,3}", dtype)
    return max(int(bits[0]) // 8, 1) if bits else 1


def _size_bytes(call: Call, trace: Trace) -> int:
    """Returns the larger of the send and the receive buffer. For gather and scatter, it is that of the root."""
    ranks = len(trace.groups[call.group].members)
    sent, received = (sum(map(math.prod, shapes)) for shapes in (call.inputs, call.outputs))
    elements = {"gather": sent * ranks, "scatter": received * ranks}.get(call.operation, max(sent, received))
    return min(max(elements, 0) * _element_bytes(call.dtype), 1 << 60)


def _moves_data(call: Call) -> bool:
    return call.role != "wait" and (call.operation in POINT_TO_POINT or call.operation in OPERATIONS)


@dataclass
class RankCalls:
    """One rank's matched calls, in order, as arrays with an entry for each call."""

    rank: RankTrace
    events: Any  # indices into `rank.events`
    match_ids: Any  # the index of each call's match
    start: Any  # in nanoseconds on the first rank's clock
    end: Any  # 0 if it is not known

    @property
    def calls(self) -> Any:
        return self.rank.events["call"][self.events]

    def map(self, function: Callable[[Call], object], dtype: type = bool) -> Any:
        """Returns an array of `function`'s value for each call. The function runs once per distinct `Call`."""
        return np.array([function(call) for call in self.rank.calls], dtype)[self.calls]


@dataclass
class MatchedCalls:
    """The collectives and messages that all of their ranks have recorded."""

    by_rank: dict[int, RankCalls]
    last_start: Any  # for each match, when its last rank made the call
    size_bytes: Any  # for each match, the size of its largest call
    notes: list[str]


def _events_by_channel(trace: Trace, rank: RankTrace) -> dict[tuple[Any, ...], Any]:
    """Returns indices of events. The first item of a channel's key is the number of calls in a match."""
    events = rank.events
    channels: dict[tuple[Any, ...], list[Any]] = defaultdict(list)
    usable = np.flatnonzero((events["position"] >= 0) & (events["state"] & FAILED == 0))
    order = usable[np.argsort(events["call"][usable], kind="stable")]
    numbers, starts = np.unique(events["call"][order], return_index=True)
    for number, own in zip(numbers.tolist(), np.split(order, starts[1:]), strict=False):
        if not _moves_data(call := rank.calls[number]):
            continue
        if call.is_collective:
            channels[len(trace.groups[call.group].members), call.group].append(own)
            continue
        peers = events["ref"][own] if call.is_any_source else np.full(len(own), call.peer)
        for peer in np.unique(peers).tolist():
            ends = (rank.rank, peer) if call.operation == "send" else (peer, rank.rank)
            channels[2, call.group, ends, call.tag].append(own[peers == peer])
    return {channel: np.concatenate(indices) for channel, indices in channels.items()}


def _align_clocks(by_rank: dict[int, RankCalls], count: int) -> None:
    """Shifts each host's times, so that its collectives end at the same time as those of the hosts before it."""
    by_host, ends = defaultdict(list), np.zeros(count, np.int64)
    for own in by_rank.values():
        by_host[own.rank.host].append(own)
    for ranks in by_host.values() if len(by_host) > 1 else ():
        masks = [own.map(lambda call: call.operation in _END_TOGETHER) & (own.end > 0) for own in ranks]
        pairs = [(own.end[mask], ends[own.match_ids[mask]]) for own, mask in zip(ranks, masks, strict=True)]
        differences = np.concatenate([(ours - theirs)[theirs > 0] for ours, theirs in pairs])
        offset = int(np.median(differences)) if len(differences) else 0
        for own, mask in zip(ranks, masks, strict=True):
            own.start -= offset
            own.end[own.end > 0] -= offset
            ends[own.match_ids[mask]] = own.end[mask]


def match_calls(trace: Trace) -> MatchedCalls:
    by_channel = defaultdict(list)
    for rank in trace.ranks.values():
        for channel, indices in _events_by_channel(trace, rank).items():
            by_channel[channel].append((rank, indices))
    found: dict[int, list[Any]] = defaultdict(list)
    count = unmatched = 0
    for (needed, *_), sides in by_channel.items():
        recorded = np.concatenate([rank.events["position"][own] for rank, own in sides])
        positions, present = np.unique(recorded, return_counts=True)
        complete = positions[present == needed] if needed > 1 else positions[:0]
        unmatched += int(present[present != needed].sum())
        for rank, own in sides:
            own = own[np.isin(rank.events["position"][own], complete)]
            matches = count + np.searchsorted(complete, rank.events["position"][own])
            found[rank.rank].append(np.stack([own, matches]))
        count += len(complete)
    notes = [f"{unmatched} calls are left out, as not all their ranks recorded them"] * bool(unmatched)
    if any(rank.has_failed for rank in trace.ranks.values()):
        notes.append("the job did not reach its end; `shoal diagnose` says why")
    if not count:
        why = "the trace has no collective or message that all its ranks recorded"
        if trace.size == 1:
            why = "the job had one rank, so it communicated with no other"
        raise UsageError("; ".join([why, *trace.all_notes, *notes]))
    by_rank = {}
    for number, pieces in sorted(found.items()):
        rank, (events, matches) = trace.ranks[number], np.concatenate(pieces, 1)
        order = np.argsort(events)
        events = events[order]
        times = rank.events["start"][events], rank.events["end"][events]
        by_rank[number] = RankCalls(rank, events, matches[order], *times)
    _align_clocks(by_rank, count)
    last_start, sizes = np.zeros((2, count), np.int64)
    for own in by_rank.values():
        last_start[own.match_ids] = np.maximum(last_start[own.match_ids], own.start)
        own_sizes = own.map(lambda call: _size_bytes(call, trace) if _moves_data(call) else 0, np.int64)
        sizes[own.match_ids] = np.maximum(sizes[own.match_ids], own_sizes)
    return MatchedCalls(by_rank, last_start, sizes, notes)
