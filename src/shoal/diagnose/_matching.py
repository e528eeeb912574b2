"""Says whom a call still needs."""

import operator
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shoal.diagnose._rules import has_streams, rules_of
from shoal.trace import DONE, FAILED, Call, Event, RankTrace, Trace, channel_of

_ANY_NUMBER = 1 << 62


@dataclass(frozen=True, eq=False)
class Need:
    ranks: tuple[int, ...]
    any_will_do: bool = False
    left: frozenset[int] = frozenset()  # those of them that have destroyed the group
    is_guess: bool = False  # A receive from any source may have settled it.


class Matching:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._has_streams = not trace.from_dumps and has_streams(trace.groups.values())
        self._needs: dict[object, Need | None] = {}
        self._completed: dict[str, int] = {}
        self._receives: dict[int, dict[tuple[str, int], list[Call]]] = {}

    def _count(self, rank: int, channel: str) -> int:
        """A rank whose trace ends early may have made any number. So may one without a trace, where only the trace
        could tell whether a call has ended."""
        if known := self._trace.ranks.get(rank):
            return _ANY_NUMBER if known.status.stopped else known.counters.get(channel, 0)
        return _ANY_NUMBER if self._has_streams else self._ended_somewhere.get(channel, 0)

    @cached_property
    def _ended_somewhere(self) -> dict[str, int]:
        """By group: how many calls a rank whose dump is missing has evidently made."""
        counts: dict[str, int] = {}
        for rank in self._trace.ranks.values() if self._trace.from_dumps else ():
            for event in rank.events_at(rank.events["state"] & DONE != 0):
                counts[event.call.channel] = max(counts.get(event.call.channel, 0), event.position + 1)
        return counts

    @cached_property
    def _stored(self) -> set[str]:
        calls = (call for rank in self._trace.ranks.values() for call in rank.calls)
        return {key for call in calls if call.operation == "store_set" for key in call.keys}

    @cached_property
    def _destroyers(self) -> dict[str, set[int]]:
        """By group."""
        found = defaultdict(set)
        for rank in self._trace.ranks.values():
            for call in rank.calls:
                for key in call.keys if call.operation == "destroy" else ():
                    found[key].add(rank.rank)
        return dict(found)

    def _need(self, group: str, ranks: tuple[int, ...]) -> Need:
        return Need(ranks, left=frozenset(self._destroyers.get(group, set()).intersection(ranks)))

    def _open_receives(self, number: int, call: Call) -> list[Call]:
        """On the call's group and tag, from the first that takes any source on. Whose message that has is not known
        until it has been waited for."""
        if number not in self._receives:
            boxes: dict[tuple[str, int], list[Call]] = defaultdict(list)
            self._receives[number] = boxes
            rank = self._trace.ranks.get(number)
            if rank and any(own.is_any_source for own in rank.calls):
                for event in rank.events_at(rank.events["state"] & (DONE | FAILED) == 0):
                    own, box = event.call, boxes[event.call.group, event.call.tag]
                    if own.operation == "recv" and own.role != "wait" and (box or own.is_any_source):
                        box.append(own)
        return self._receives[number][call.group, call.tag]

    def _matched(self, rank: int, call: Call) -> int:
        """How many calls on its channel every other side has made."""
        if call.is_collective:
            if call.group not in self._completed:
                members = self._trace.groups[call.group].members
                self._completed[call.group] = min(self._count(member, call.group) for member in members)
            return self._completed[call.group]
        other = "recv" if call.operation == "send" else "send"
        return self._count(call.peer or 0, channel_of(other, call.group, rank, call.tag))

    def unmatched(self, rank: RankTrace) -> list[Event]:
        """In order, the first of each kind of call: those that follow it on its channel are unmatched too."""
        matched = np.array(
            [self._matched(rank.rank, call) if call.channel else _ANY_NUMBER for call in rank.calls], np.int64
        )
        found = np.flatnonzero(rank.events["position"] >= matched[rank.events["call"]])
        firsts = np.unique(rank.events["call"][found], return_index=True)[1]
        return rank.events_at(np.sort(found[firsts]))

    def _of_message(self, rank: int, call: Call, position: int) -> Need | None:
        group, tag, peer = call.group, call.tag, call.peer or 0
        receives = self._open_receives(peer if call.operation == "send" else rank, call)
        if call.is_any_source:
            others = tuple(member for member in self._trace.groups[group].members if member != rank)
            later = Counter(receive.peer for receive in receives)
            sent = (self._count(other, channel_of("send", group, rank, tag)) for other in others)
            read = (
                self._count(rank, channel_of("recv", group, other, tag)) - later[other] for other in others
            )
            return replace(
                self._need(group, others), any_will_do=True, is_guess=any(map(operator.gt, sent, read))
            )
        is_matched = self._matched(rank, call) > position
        if is_matched and not (receives and call.operation == "recv"):
            return None
        return replace(
            self._need(group, (peer,)), is_guess=is_matched or (bool(receives) and call.operation == "send")
        )

    def _of_many(self, call: Call, position: int) -> Need | None:
        if call.operation == "store_get":
            is_set = self._stored.issuperset(call.keys)
            return None if is_set else Need(tuple(range(self._trace.size)), any_will_do=True)
        group = self._trace.groups[call.group]
        if call.operation == "destroy":
            absent = tuple(member for member in group.members if member not in self._destroyers[call.group])
            return Need(absent) if absent and rules_of(group.backend).destroying_a_group_blocks else None
        absent = tuple(member for member in group.members if self._count(member, call.group) <= position)
        return self._need(call.group, absent) if absent else None

    def need(self, rank: int, event: Event) -> Need | None:
        """None if all that it takes has been issued. Ranks that wait in one collective share their Need."""
        call = event.call
        if call.operation in ("send", "recv"):
            return self._of_message(rank, call, event.position)
        if (key := (call.group, event.position, call.keys)) not in self._needs:
            self._needs[key] = self._of_many(call, event.position)
        return self._needs[key]

    def is_certain(self, rank: int, call: Call, need: Need) -> bool:
        """Whether the call cannot end without all that it needs, on any backend of its kind."""
        if not call.group or need.is_guess:
            return not need.is_guess
        rules = rules_of(self._trace.groups[call.group].backend)
        if call.operation in rules.root_suffices and call.peer != rank:
            return call.peer in need.ranks
        if call.operation == "new_group":
            return rules.making_a_group_blocks
        return call.operation != "destroy" and not (call.operation == "send" and rules.send_may_end_early)
