"""Simulates an execution graph under a backend's rules, as far as it gets without a choice.

A choice is which of two racing threads calls first, or which sender a receive from any source takes. Delaying
choices until nothing else can progress loses no outcome, and shows all the candidates at once.
"""

import copy
import sys
from collections.abc import Callable
from typing import NamedTuple

from shoal.diagnose._actions import Action, ExecutionGraph, Invocation
from shoal.trace import Group

MessageQueue = tuple[str, int, int]  # group, receiver, tag
OnMatch = Callable[[tuple[Invocation, ...]], None]


class Choice(NamedTuple):
    invocation: Invocation
    thread: int | None = None  # the racing thread that posts it next
    send: Invocation | None = None  # the send that a receive from any source takes


class Conflict(Exception):
    """Calls that do not fit together were matched, or the backend does not support a call."""

    def __init__(self, invocations: tuple[Invocation, ...]) -> None:
        self.invocations = invocations


class Simulator:
    def __init__(
        self, graph: ExecutionGraph, groups: dict[str, Group], on_match: OnMatch | None = None
    ) -> None:
        self.graph, self._groups, self._on_match = graph, groups, on_match
        self.done = [0] * len(graph)  # how many actions each thread has run
        self.cost = 0  # a measure of the time spent, which limits the search
        self.senders: dict[Invocation, int] = {}  # the sender that each receive from any source took
        self._positions: dict[tuple[int, str], int] = {}
        self._collectives: dict[tuple[str, int], tuple[Invocation, ...]] = {}
        self._sends: dict[MessageQueue, tuple[Invocation, ...]] = {}
        self._receives: dict[MessageQueue, tuple[Invocation, ...]] = {}
        self._pending: dict[int, frozenset[Invocation]] = {}  # by rank
        self._stored: frozenset[str] = frozenset()
        # For each receive from any source: the thread that replies to it, and the index of its last reply.
        self._last_replies = {
            action.invocation.reply_to: (index, at)
            for index, thread in enumerate(graph)
            for at, action in enumerate(thread.actions)
            if action.invocation.reply_to
        }

    def copy(self) -> "Simulator":
        """The copy forgets senders that no later action depends on, so that equivalent orders share a state."""
        other = copy.copy(self)
        for name in ("done", "_positions", "_collectives", "_sends", "_receives", "_pending"):
            setattr(other, name, getattr(self, name).copy())
        other.senders = self._relevant_senders()
        return other

    def _relevant_senders(self) -> dict[Invocation, int]:
        being_answered = {invocation.reply_to for pending in self._pending.values() for invocation in pending}
        return {
            request: sender
            for request, sender in self.senders.items()
            if (last := self._last_replies.get(request))
            and (self.done[last[0]] <= last[1] or request in being_answered)
        }

    def state(self) -> int:
        tables = self._collectives, self._sends, self._receives, self._relevant_senders()
        return hash((tuple(self.done), *(frozenset(table.items()) for table in tables)))

    def next_actions(self) -> dict[int, Action]:
        """The next action of each thread that has not finished, by the thread's index."""
        pairs = enumerate(zip(self.graph, self.done, strict=True))
        return {index: thread.actions[at] for index, (thread, at) in pairs if at < len(thread.actions)}

    def blocking_calls(self) -> list[Invocation]:
        """The call that blocks each thread, leaving out the threads that wait for another thread."""
        return [
            (action.kind == "post" and self.queued_behind(action.invocation)) or action.invocation
            for action in self.next_actions().values()
            if self.done[action.after_thread] >= action.after_count
        ]

    def pending(self, rank: int) -> frozenset[Invocation]:
        """The calls that the rank has posted, and that have not completed."""
        return self._pending.get(rank, frozenset())

    def peer(self, invocation: Invocation) -> int:
        request = invocation.reply_to
        return self.senders.get(request, invocation.peer) if request else invocation.peer

    def waits_for(self, invocation: Invocation) -> list[int]:
        """The ranks that could complete the call."""
        if not invocation.call.group:
            return []
        members = self._groups[invocation.call.group].members
        if invocation.call.is_collective:
            joined = next((joined for joined in self._collectives.values() if invocation in joined), ())
            return sorted(set(members) - {other.rank for other in joined})
        if invocation.is_any_source:
            return [rank for rank in members if rank != invocation.rank]
        return [self.peer(invocation)]

    def _finish(self, *invocations: Invocation) -> None:
        for invocation in invocations:
            self._pending[invocation.rank] -= {invocation}

    def _match(self, *invocations: Invocation) -> None:
        if self._on_match:
            self._on_match(invocations)
        self._finish(*invocations)

    def _post_collective(self, invocation: Invocation) -> None:
        call, rules = invocation.call, invocation.rules
        position = self._positions.get((invocation.rank, call.group), 0)
        self._positions[invocation.rank, call.group] = position + 1
        key = call.group, position
        joined = self._collectives[key] = (*self._collectives.get(key, ()), invocation)
        if joined[0].call.signature != call.signature:
            raise Conflict(joined)
        needs_only_root = call.operation in rules.root_suffices and not rules.one_issue_order
        if len(joined) == len(self._groups[call.group].members):
            self._match(*self._collectives.pop(key))
        elif needs_only_root and any(other.rank == call.peer for other in joined):
            self._finish(*(other for other in joined if other.rank != call.peer))

    def _pair(self, queue: MessageQueue, send: Invocation, receive: Invocation) -> None:
        if not send.rules.has_tags and send.call.signature != receive.call.signature:
            raise Conflict((send, receive))
        for table, invocation in ((self._sends, send), (self._receives, receive)):
            if rest := tuple(other for other in table.pop(queue) if other is not invocation):
                table[queue] = rest
        self._match(send, receive)

    def _deliver(self, queue: MessageQueue) -> None:
        """Gives each send to the earliest receive for it. A receive from any source blocks later receives."""
        for receive in self._receives.get(queue, ()):
            if receive.is_any_source:
                return
            peer = self.peer(receive)
            if send := next((send for send in self._sends.get(queue, ()) if send.rank == peer), None):
                self._pair(queue, send, receive)

    def _queue(self, invocation: Invocation) -> MessageQueue:
        call = invocation.call
        receiver = self.peer(invocation) if call.operation == "send" else invocation.rank
        return call.group, receiver, call.tag * invocation.rules.has_tags

    def _post(self, invocation: Invocation) -> None:
        self._pending[invocation.rank] = self.pending(invocation.rank) | {invocation}
        if invocation.call.is_collective:
            return self._post_collective(invocation)
        if invocation.call.is_any_source and not invocation.rules.has_any_source:
            raise Conflict((invocation,))
        table = self._sends if invocation.call.operation == "send" else self._receives
        queue = self._queue(invocation)
        table[queue] = (*table.get(queue, ()), invocation)
        return self._deliver(queue)

    def queued_behind(self, invocation: Invocation) -> Invocation | None:
        """The earlier call on the device's stream that must complete before this one starts."""
        call, rules = invocation.call, invocation.rules
        if not rules.queues_on_a_stream or call.operation == "new_group":
            return None
        for other in self.pending(invocation.rank):
            if not other.rules.queues_on_a_stream:
                continue
            if other.call.is_collective:
                if rules.one_issue_order and call.is_collective and other.call.operation != "new_group":
                    return other
            elif rules.one_message_per_peer and not call.is_collective:
                is_same_pair = (other.call.group, self.peer(other)) == (call.group, self.peer(invocation))
                if is_same_pair and (invocation.batch < 0 or other.batch != invocation.batch):
                    return other
        return None

    def _can_post(self, invocation: Invocation) -> bool:
        """A reply has no peer until its request has arrived."""
        return not self.queued_behind(invocation) and invocation.reply_to not in self.pending(invocation.rank)

    def _try_action(self, action: Action) -> bool:
        invocation = action.invocation
        if self.done[action.after_thread] < action.after_count:
            return False
        if action.kind == "wait":
            return invocation not in self.pending(invocation.rank)
        if action.kind == "store_get":
            return self._stored.issuperset(invocation.call.keys)
        if action.kind == "store_set":
            self._stored |= set(invocation.call.keys)
        elif action.kind == "post":
            if invocation.can_race or not self._can_post(invocation):
                return False
            self._post(invocation)
        return True

    def run(self, max_cost: int = sys.maxsize) -> None:
        has_progressed = True
        while has_progressed and self.cost < max_cost:
            has_progressed = False
            for index, thread in enumerate(self.graph):
                self.cost += 1
                actions = thread.actions
                while self.done[index] < len(actions) and self._try_action(actions[self.done[index]]):
                    self.done[index] += 1
                    self.cost += 1
                    has_progressed = True

    def choices(self) -> list[Choice]:
        choices = [
            Choice(action.invocation, thread)
            for thread, action in self.next_actions().items()
            if action.kind == "post" and action.invocation.can_race and self._can_post(action.invocation)
        ]
        for queue, receives in self._receives.items():
            # Any send that an earlier receive asks for by rank has already been delivered.
            if receive := next((receive for receive in receives if receive.is_any_source), None):
                firsts = {send.rank: send for send in reversed(self._sends.get(queue, ()))}
                choices += [Choice(receive, send=send) for send in firsts.values()]
        return choices

    def choose(self, choice: Choice) -> None:
        if choice.send:
            self.senders[choice.invocation] = choice.send.rank
            self._pair(queue := self._queue(choice.invocation), choice.send, choice.invocation)
            self._deliver(queue)
        elif choice.thread is not None:
            self.done[choice.thread] += 1
            self._post(choice.invocation)
