"""Says whom a call still needs."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shoal.diagnose._rules import rules_of
from shoal.trace._format import DONE, channel_of
from shoal.trace._model import Call, Event, RankTrace, Trace


@dataclass(frozen=True, eq=False)
class Need:
    ranks: tuple[int, ...]
    any_will_do: bool = False
    left: frozenset[int] = frozenset()  # those of them that have destroyed the group


class Matching:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._needs: dict[object, Need | None] = {}
        self._completed: dict[str, int] = {}
        self._listening: dict[int, set[tuple[str, int]]] = {}

    def _count(self, rank: int, channel: str) -> int:
        known = self._trace.ranks.get(rank)
        return known.counters.get(channel, 0) if known else 0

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

    def _need(self, group: str, ranks: tuple[int, ...], any_will_do: bool = False) -> Need:
        return Need(ranks, any_will_do, frozenset(self._destroyers.get(group, set()).intersection(ranks)))

    def _listens_to_anyone(self, number: int, call: Call) -> bool:
        if number not in self._listening and (rank := self._trace.ranks.get(number)):
            events = rank.events
            open_calls = events["call"][(events["state"] & DONE == 0) & (events["position"] < 0)]
            calls = (rank.calls[index] for index in set(open_calls.tolist()))
            self._listening[number] = {(own.group, own.tag) for own in calls if own.is_any_source}
        return (call.group, call.tag) in self._listening.get(number, ())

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
        never = np.iinfo(np.int64).max
        matched = np.array(
            [self._matched(rank.rank, call) if call.channel else never for call in rank.calls], np.int64
        )
        found = np.flatnonzero(rank.events["position"] >= matched[rank.events["call"]])
        firsts = np.unique(rank.events["call"][found], return_index=True)[1]
        return rank.events_at(np.sort(found[firsts]))

    def _of_message(self, rank: int, call: Call, position: int) -> Need | None:
        group, tag, peer = call.group, call.tag, call.peer or 0
        if call.is_any_source:
            others = tuple(member for member in self._trace.groups[group].members if member != rank)
            sent = channel_of("send", group, rank, tag)
            read = (self._count(rank, channel_of("recv", group, other, tag)) for other in others)
            has_mail = any(
                self._count(other, sent) > count for other, count in zip(others, read, strict=True)
            )
            return None if has_mail else self._need(group, others, any_will_do=True)
        if self._matched(rank, call) > position or (
            call.operation == "send" and self._listens_to_anyone(peer, call)
        ):
            return None
        return self._need(group, (peer,))

    def _of_many(self, call: Call, position: int) -> Need | None:
        if call.operation == "store_get":
            return None if self._stored.issuperset(call.keys) else Need(tuple(range(self._trace.size)), True)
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
        if not call.group:
            return True
        rules = rules_of(self._trace.groups[call.group].backend)
        if call.operation in rules.root_suffices and call.peer != rank:
            return call.peer in need.ranks
        if call.operation == "new_group":
            return rules.making_a_group_blocks
        return call.operation != "destroy" and not (call.operation == "send" and rules.send_may_end_early)
