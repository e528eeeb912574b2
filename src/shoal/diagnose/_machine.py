"""Runs a program by a backend's rules, as far as it goes without a choice.

A choice is which of racing threads calls first, or which sender a receive from any source takes. Putting choices
off until nothing else can move loses no outcome, and shows all the candidates at once.
"""

import copy
import sys
from typing import NamedTuple

from shoal.diagnose._program import Operation, Step, Strand
from shoal.trace import Group

Mailbox = tuple[str, int, int]  # group, receiver, tag


class Choice(NamedTuple):
    operation: Operation
    strand: int | None = None  # that posts it
    send: Operation | None = None  # that it receives


class Clash(Exception):
    """Calls that do not fit together have met."""

    def __init__(self, operations: tuple[Operation, ...]) -> None:
        self.operations = operations


class Machine:
    def __init__(self, strands: list[Strand], groups: dict[str, Group]) -> None:
        self.strands, self._groups = strands, groups
        self.at = [0] * len(strands)
        self.work = 0
        self.senders: dict[Operation, int] = {}  # of receives from any source
        self._positions: dict[tuple[int, str], int] = {}
        self._meetings: dict[tuple[str, int], tuple[Operation, ...]] = {}
        self._sends: dict[Mailbox, tuple[Operation, ...]] = {}
        self._receives: dict[Mailbox, tuple[Operation, ...]] = {}
        self._pending: dict[int, frozenset[Operation]] = {}  # by rank
        self._stored: frozenset[str] = frozenset()
        # For each request, the strand that replies to it and the last step that does.
        self._last_replies = {
            step.operation.follows: (number, at)
            for number, strand in enumerate(strands)
            for at, step in enumerate(strand.steps)
            if step.operation.follows
        }

    def copy(self) -> "Machine":
        """Senders that no step to come depends on are left out, so that orders which end alike are one state."""
        other = copy.copy(self)
        for name in ("at", "_positions", "_meetings", "_sends", "_receives", "_pending"):
            setattr(other, name, getattr(self, name).copy())
        other.senders = self._senders_that_matter()
        return other

    def _senders_that_matter(self) -> dict[Operation, int]:
        asked = {operation.follows for pending in self._pending.values() for operation in pending}
        return {
            request: sender
            for request, sender in self.senders.items()
            if (last := self._last_replies.get(request)) and (self.at[last[0]] <= last[1] or request in asked)
        }

    def state(self) -> int:
        tables = self._meetings, self._sends, self._receives, self._senders_that_matter()
        return hash((tuple(self.at), *(frozenset(table.items()) for table in tables)))

    def blocked(self) -> list[Step]:
        return [
            strand.steps[at]
            for strand, at in zip(self.strands, self.at, strict=True)
            if at < len(strand.steps)
        ]

    def pending(self, rank: int) -> frozenset[Operation]:
        return self._pending.get(rank, frozenset())

    def peer(self, operation: Operation) -> int:
        return self.senders.get(operation.follows, operation.peer) if operation.follows else operation.peer

    def needs(self, operation: Operation) -> list[int]:
        """The ranks that could end its wait."""
        if not operation.call.group:
            return []
        members = self._groups[operation.call.group].members
        if operation.call.is_collective:
            met = next((met for met in self._meetings.values() if operation in met), ())
            return sorted(set(members) - {other.rank for other in met})
        return (
            [rank for rank in members if rank != operation.rank]
            if operation.is_any_source
            else [self.peer(operation)]
        )

    def _finish(self, *operations: Operation) -> None:
        for operation in operations:
            self._pending[operation.rank] = self.pending(operation.rank) - {operation}

    def _match(self, *operations: Operation) -> None:
        self._finish(*operations)

    def _post_collective(self, operation: Operation) -> None:
        call, rules = operation.call, operation.rules
        position = self._positions.get((operation.rank, call.group), 0)
        self._positions[operation.rank, call.group] = position + 1
        key = call.group, position
        met = self._meetings[key] = (*self._meetings.get(key, ()), operation)
        if met[0].call.signature != call.signature:
            raise Clash(met)
        if len(met) == len(self._groups[call.group].members):
            self._match(*self._meetings.pop(key))
        elif (
            call.operation in rules.root_suffices
            and not rules.one_issue_order
            and any(other.rank == call.peer for other in met)
        ):
            self._finish(*(other for other in met if other.rank != call.peer))

    def _pair(self, box: Mailbox, send: Operation, receive: Operation) -> None:
        if not send.rules.has_tags and send.call.signature != receive.call.signature:
            raise Clash((send, receive))
        for table, operation in ((self._sends, send), (self._receives, receive)):
            if rest := tuple(other for other in table.pop(box) if other is not operation):
                table[box] = rest
        self._match(send, receive)

    def _deliver(self, box: Mailbox) -> None:
        """A message goes to the earliest receive that takes it. One from any source holds the rest up."""
        for receive in self._receives.get(box, ()):
            if receive.is_any_source:
                return
            peer = self.peer(receive)
            if send := next((send for send in self._sends.get(box, ()) if send.rank == peer), None):
                self._pair(box, send, receive)

    def _box(self, operation: Operation) -> Mailbox:
        call = operation.call
        receiver = self.peer(operation) if call.operation == "send" else operation.rank
        return call.group, receiver, call.tag * operation.rules.has_tags

    def _post(self, operation: Operation) -> None:
        self._pending[operation.rank] = self.pending(operation.rank) | {operation}
        if operation.call.is_collective:
            return self._post_collective(operation)
        if operation.call.is_any_source and not operation.rules.has_any_source:
            raise Clash((operation,))
        table = self._sends if operation.call.operation == "send" else self._receives
        box = self._box(operation)
        table[box] = (*table.get(box, ()), operation)
        return self._deliver(box)

    def held_up_by(self, operation: Operation) -> Operation | None:
        """The earlier call that must end before this one starts."""
        call, rules = operation.call, operation.rules
        if not rules.queues_on_a_stream or call.operation == "new_group":
            return None
        for other in self.pending(operation.rank):
            if not other.rules.queues_on_a_stream:
                continue
            if other.call.is_collective:
                if rules.one_issue_order and call.is_collective and other.call.operation != "new_group":
                    return other
            elif rules.one_message_per_peer and not call.is_collective:
                is_same_pair = (other.call.group, self.peer(other)) == (call.group, self.peer(operation))
                if is_same_pair and (operation.batch < 0 or other.batch != operation.batch):
                    return other
        return None

    def _can_post(self, operation: Operation) -> bool:
        """A reply cannot be addressed before its request has come."""
        return not self.held_up_by(operation) and operation.follows not in self.pending(operation.rank)

    def _take(self, step: Step) -> bool:
        operation = step.operation
        if self.at[step.strand] < step.steps:
            return False
        if step.kind == "wait":
            return operation not in self.pending(operation.rank)
        if step.kind == "store_get":
            return self._stored.issuperset(operation.call.keys)
        if step.kind == "store_set":
            self._stored |= set(operation.call.keys)
        elif step.kind == "post":
            if operation.can_race or not self._can_post(operation):
                return False
            self._post(operation)
        return True

    def run(self, budget: int = sys.maxsize) -> None:
        has_moved = True
        while has_moved and self.work < budget:
            has_moved = False
            for number, strand in enumerate(self.strands):
                self.work += 1
                while self.at[number] < len(strand.steps) and self._take(strand.steps[self.at[number]]):
                    self.at[number] += 1
                    self.work += 1
                    has_moved = True

    def choices(self) -> list[Choice]:
        choices = []
        for number, (strand, at) in enumerate(zip(self.strands, self.at, strict=True)):
            step = strand.steps[at] if at < len(strand.steps) else None
            if step and step.kind == "post" and step.operation.can_race and self._can_post(step.operation):
                choices.append(Choice(step.operation, number))
        for box, receives in self._receives.items():
            # A sender that an earlier receive names has been served by that one.
            if receive := next((receive for receive in receives if receive.is_any_source), None):
                firsts = {send.rank: send for send in reversed(self._sends.get(box, ()))}
                choices += [Choice(receive, send=send) for send in firsts.values()]
        return choices

    def choose(self, choice: Choice) -> None:
        if choice.send:
            self.senders[choice.operation] = choice.send.rank
            self._pair(box := self._box(choice.operation), choice.send, choice.operation)
            self._deliver(box)
        elif choice.strand is not None:
            self.at[choice.strand] += 1
            self._post(choice.operation)


class LoggingMachine(Machine):
    """Keeps the calls that have met, in order."""

    def __init__(self, strands: list[Strand], groups: dict[str, Group]) -> None:
        super().__init__(strands, groups)
        self.matches: list[tuple[Operation, ...]] = []

    def _match(self, *operations: Operation) -> None:
        self.matches.append(operations)
        super()._match(*operations)
