"""The execution graph: each thread's steps in order, with the order between threads that the trace has seen."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

from shoal.diagnose._replies import link_replies
from shoal.diagnose._rules import Rules, rules_of
from shoal.trace import ANY_SOURCE, BLOCKS, DONE, FAILED, Call, RankTrace, Trace, channel_of

MAX_EVENTS = 500_000


@dataclass(eq=False)
class Operation:
    rank: int
    call: Call
    rules: Rules
    serial: int
    peer: int = ANY_SOURCE  # of a message
    batch: int = -1
    source: int = ANY_SOURCE  # of a receive from any source, in the recorded run
    # The receive from any source whose sender this goes to or comes from. A reply follows its request.
    follows: "Operation | None" = None
    can_race: bool = False

    @property
    def is_any_source(self) -> bool:
        return self.call.is_any_source and self.peer == ANY_SOURCE


@dataclass(eq=False)
class Step:
    kind: Literal["post", "wait", "store_set", "store_get", "pass"]
    operation: Operation
    # It cannot be taken until that strand has taken so many steps.
    strand: int = 0
    steps: int = 0


@dataclass
class Strand:
    """One thread of one rank."""

    rank: int
    steps: list[Step] = field(default_factory=list)


def _lane(operation: Operation) -> object:
    """Calls of a rank in one lane are matched by their order."""
    call, rules = operation.call, operation.rules
    if call.is_collective:
        return "" if rules.one_issue_order else call.group
    receiver = call.peer if call.operation == "send" else None
    return call.group, call.operation, receiver, call.tag * rules.has_tags


def _first_position(trace: Trace, rank: int, call: Call, peer: int, cache: dict[str, int]) -> int:
    """The first that every side still has on record."""

    def forgotten(number: int, channel: str) -> int:
        return trace.ranks[number].earlier_counters.get(channel, 0) if number in trace.ranks else 0

    if not call.is_collective:
        other = "recv" if call.operation == "send" else "send"
        return forgotten(peer, channel_of(other, call.group, rank, call.tag))
    if call.group not in cache:
        cache[call.group] = max(forgotten(member, call.group) for member in trace.groups[call.group].members)
    return cache[call.group]


class _Builder:
    def __init__(self, trace: Trace, rules: Rules | None, with_unfinished: bool) -> None:
        self._trace, self._rules, self._with_unfinished = trace, rules, with_unfinished
        self._first_positions: dict[str, int] = {}
        calls = (call for rank in trace.ranks.values() for call in rank.calls)
        self._keys = {key for call in calls if call.operation == "store_set" for key in call.keys}
        self.strands: list[Strand] = []

    def _steps(self, operation: Operation, position: int, ref: int, state: int) -> list[Step]:
        call, returned = operation.call, state & (DONE | FAILED) == DONE
        if state & (DONE | FAILED) == DONE | FAILED or (
            state & BLOCKS and not (returned or self._with_unfinished)
        ):
            return []
        if call.operation == "store_set":
            return [Step("store_set", operation)]
        if call.operation == "store_get":
            # A key that no rank set came from elsewhere.
            return [Step("store_get", operation)] * (self._keys.issuperset(call.keys) or not returned)
        if call.is_any_source:
            operation.source = ref
        elif not call.channel:
            return []
        elif not call.is_collective:
            operation.peer, operation.batch = call.peer or 0, ref
        peer = max(operation.peer, operation.source)
        if 0 <= position < _first_position(self._trace, operation.rank, call, peer, self._first_positions):
            return []
        blocks = state & BLOCKS and (call.operation != "new_group" or operation.rules.making_a_group_blocks)
        return [Step("post", operation)] + [Step("wait", operation)] * bool(blocks)

    def add(self, rank: RankTrace) -> None:
        strand_of: dict[int, int] = {}
        clocks: dict[int, dict[int, int]] = defaultdict(
            dict
        )  # by strand: the latest event it knows of each other's
        places: list[tuple[int, int]] = []  # by event: its strand, and the steps so far
        posted: dict[int, Operation] = {}
        latest: dict[object, tuple[int, int]] = {}
        racing = set()
        for serial, (_, _, position, ref, state, index) in enumerate(rank.events.tolist()):
            call, earlier = rank.calls[index], ref - rank.first_serial
            if (number := strand_of.setdefault(call.thread, len(self.strands))) == len(self.strands):
                self.strands.append(Strand(rank.rank))
            steps = self.strands[number].steps
            rules = self._rules or rules_of(self._trace.groups[call.group].backend if call.group else "")
            operation = Operation(rank.rank, call, rules, serial)
            if call.operation == "after":
                if 0 <= earlier < serial:
                    steps.append(Step("pass", operation, *places[earlier]))
                    clocks[number][places[earlier][0]] = earlier
            elif call.role == "wait":
                gave_up = state & FAILED and serial + 1 < len(rank.events)
                if earlier in posted and (state & DONE or (self._with_unfinished and not gave_up)):
                    steps.append(Step("wait", posted[earlier], *places[earlier]))
            elif new := self._steps(operation, position, ref, state):
                steps += new
                if new[0].kind == "post":
                    posted[serial], lane = operation, _lane(operation)
                    other, before = latest.get(lane, (number, 0))
                    if other != number and clocks[number].get(other, -1) < before:
                        racing.add(lane)
                    latest[lane] = number, serial
            places.append((number, len(steps)))
        for operation in posted.values() if racing else ():
            operation.can_race = _lane(operation) in racing


def program_of(trace: Trace, rules: Rules | None = None, with_unfinished: bool = False) -> list[Strand]:
    """By `rules`, or else each group's own."""
    builder = _Builder(trace, rules, with_unfinished)
    for rank in trace.ranks.values():
        builder.add(rank)
    for strand in builder.strands:
        link_replies([step.operation for step in strand.steps if step.kind == "post"])
    return builder.strands


def fix_choices(
    strands: list[Strand], order: list[Operation] | None = None, senders: dict[Operation, int] | None = None
) -> None:
    """Leaves one way to run: calls in this `order` and then as recorded, and receives from these `senders`."""
    turns = {operation: turn - len(order or ()) for turn, operation in enumerate(order or ())}
    posts = [
        (step, number, at)
        for number, strand in enumerate(strands)
        for at, step in enumerate(strand.steps)
        if step.kind == "post"
    ]
    last: dict[object, tuple[int, int]] = {}
    for step, number, at in sorted(
        posts, key=lambda post: turns.get(post[0].operation, post[0].operation.serial)
    ):
        operation = step.operation
        if operation.is_any_source:
            operation.peer = operation.source if senders is None else senders.get(operation, ANY_SOURCE)
        elif operation.follows and senders:
            operation.peer = senders.get(operation.follows, operation.peer)
        if operation.can_race:
            step.strand, step.steps = last.get(lane := (operation.rank, _lane(operation)), (0, 0))
            last[lane] = number, at + 1
        operation.can_race, operation.follows = False, None
