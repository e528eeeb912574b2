"""Matches calls across ranks by their positions, and so finds the ranks that a call still depends on."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shoal.diagnose._rules import has_streams, rules_of
from shoal.trace import DONE, FAILED, Call, Event, RankTrace, Trace, channel_of

_UNKNOWN_COUNT = 1 << 62  # This exceeds every position, so a rank with this count keeps nobody waiting.


@dataclass(frozen=True, eq=False)
class Dependency:
    """The ranks that have yet to make their side of a call."""

    ranks: tuple[int, ...]
    any_suffices: bool = False  # One of the ranks is enough, as for a receive from any source.
    destroyed_group: frozenset[int] = frozenset()  # those of `ranks` that have destroyed the call's group
    is_uncertain: bool = False  # A pending receive from any source may already have taken the message.


def peers_channel(call: Call, rank: int) -> str:
    """The channel on which the peer counts the counterparts of a send or receive of `rank`."""
    return channel_of("recv" if call.operation == "send" else "send", call.group, rank, call.tag)


def stored_keys(trace: Trace) -> set[str]:
    calls = (call for rank in trace.ranks.values() for call in rank.calls)
    return {key for call in calls if call.operation == "store_set" for key in call.keys}


class Matching:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._has_streams = not trace.from_dumps and has_streams(trace.groups.values())
        self._dependencies: dict[object, Dependency | None] = {}
        self._group_counts: dict[str, int] = {}
        self._receives: dict[int, dict[tuple[str, int], list[Call]]] = {}

    def _count(self, rank: int, channel: str) -> int:
        """How many calls the rank has made on the channel."""
        if known := self._trace.ranks.get(rank):
            return _UNKNOWN_COUNT if known.status.stopped else known.counters.get(channel, 0)
        return _UNKNOWN_COUNT if self._has_streams else self._completed_in_dumps.get(channel, 0)

    @cached_property
    def _completed_in_dumps(self) -> dict[str, int]:
        """For each group, the calls that completed on some rank. A rank without a dump has made those too."""
        counts: dict[str, int] = {}
        for rank in self._trace.ranks.values() if self._trace.from_dumps else ():
            for event in rank.events_at(rank.events["state"] & DONE != 0):
                counts[event.call.channel] = max(counts.get(event.call.channel, 0), event.position + 1)
        return counts

    @cached_property
    def _stored(self) -> set[str]:
        return stored_keys(self._trace)

    @cached_property
    def _destroyers(self) -> dict[str, set[int]]:
        """For each group, the ranks that have destroyed it."""
        found = defaultdict(set)
        for rank in self._trace.ranks.values():
            for call in rank.calls:
                for key in call.keys if call.operation == "destroy" else ():
                    found[key].add(rank.rank)
        return dict(found)

    def _depends_on(self, group: str, ranks: tuple[int, ...], **flags: bool) -> Dependency:
        destroyers = frozenset(self._destroyers.get(group, set()).intersection(ranks))
        return Dependency(ranks, destroyed_group=destroyers, **flags)

    def _open_receives(self, rank_id: int, call: Call) -> list[Call]:
        """A rank's pending receives on the call's group and tag, starting at the first one from any source.

        The trace learns which sender such a receive took only when the program waits for it.
        """
        if rank_id not in self._receives:
            queues: dict[tuple[str, int], list[Call]] = defaultdict(list)
            self._receives[rank_id] = queues
            rank = self._trace.ranks.get(rank_id)
            if rank and any(own.is_any_source for own in rank.calls):
                for event in rank.events_at(rank.events["state"] & (DONE | FAILED) == 0):
                    own, queue = event.call, queues[event.call.group, event.call.tag]
                    if own.operation == "recv" and own.role != "wait" and (queue or own.is_any_source):
                        queue.append(own)
        return self._receives[rank_id][call.group, call.tag]

    def _peers_count(self, rank: int, call: Call) -> int:
        """How many calls all the other participants have made on the call's channel."""
        if call.is_collective:
            if call.group not in self._group_counts:
                members = self._trace.groups[call.group].members
                self._group_counts[call.group] = min(self._count(member, call.group) for member in members)
            return self._group_counts[call.group]
        return self._count(call.peer or 0, peers_channel(call, rank)) if call.channel else _UNKNOWN_COUNT

    def unmatched(self, rank: RankTrace) -> list[Event]:
        """For each distinct `Call`, the first event that a peer has not matched yet. The events are in order."""
        counts = rank.map(lambda call: self._peers_count(rank.rank, call), np.int64)
        found = np.flatnonzero(rank.events["position"] >= counts)
        firsts = np.unique(rank.events["call"][found], return_index=True)[1]
        return rank.events_at(np.sort(found[firsts]))

    def _message_dependency(self, rank: int, call: Call, position: int) -> Dependency | None:
        group, tag, peer = call.group, call.tag, call.peer or 0
        receives = self._open_receives(peer if call.operation == "send" else rank, call)
        if call.is_any_source:
            others = tuple(member for member in self._trace.groups[group].members if member != rank)
            # Receives that were posted after this one cannot have taken a message yet.
            later = Counter(receive.peer for receive in receives)
            has_unread = any(
                self._count(other, channel_of("send", group, rank, tag))
                > self._count(rank, channel_of("recv", group, other, tag)) - later[other]
                for other in others
            )
            return self._depends_on(group, others, any_suffices=True, is_uncertain=has_unread)
        is_matched = self._peers_count(rank, call) > position
        if is_matched and not (receives and call.operation == "recv"):
            return None
        is_uncertain = is_matched or (bool(receives) and call.operation == "send")
        return self._depends_on(group, (peer,), is_uncertain=is_uncertain)

    def _group_dependency(self, call: Call, position: int) -> Dependency | None:
        if call.operation == "store_get":
            is_set = self._stored.issuperset(call.keys)
            return None if is_set else Dependency(tuple(range(self._trace.size)), any_suffices=True)
        group = self._trace.groups[call.group]
        if call.operation == "destroy":
            absent = tuple(member for member in group.members if member not in self._destroyers[call.group])
            blocks = rules_of(group.backend).destroying_a_group_blocks
            return Dependency(absent) if absent and blocks else None
        absent = tuple(member for member in group.members if self._count(member, call.group) <= position)
        return self._depends_on(call.group, absent) if absent else None

    def dependency(self, rank: int, event: Event) -> Dependency | None:
        """Returns None if all participants have made the call. The ranks in one collective share the result."""
        call = event.call
        if call.operation in ("send", "recv"):
            return self._message_dependency(rank, call, event.position)
        if (key := (call.group, event.position, call.keys)) not in self._dependencies:
            self._dependencies[key] = self._group_dependency(call, event.position)
        return self._dependencies[key]

    def is_certain(self, rank: int, call: Call, dependency: Dependency) -> bool:
        """Whether the backend's rules make it impossible for the call to return before its dependency is met."""
        if not call.group or dependency.is_uncertain:
            return not dependency.is_uncertain
        rules = rules_of(self._trace.groups[call.group].backend)
        if call.operation in rules.root_suffices and call.peer != rank:
            return call.peer in dependency.ranks
        if call.operation == "new_group":
            return rules.making_a_group_blocks
        return call.operation != "destroy" and not (call.operation == "send" and rules.send_may_end_early)
