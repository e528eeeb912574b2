"""Finds the first position at which ranks disagree. It looks at every event, so it works on arrays."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shoal.trace import Call, RankTrace, Trace, channel_of

_MAX_POSITIONS = 1 << 24


class Disagreement(NamedTuple):
    time_ns: int
    position: int
    calls: dict[int, Call]  # by rank


@dataclass
class _Sequence:
    """One rank's calls on a channel."""

    rank: RankTrace
    positions: Any
    calls: Any  # indices
    signatures: Any  # by index of call


def blocks_of(call: Call, ranks: int) -> Iterator[Any]:
    """The elements that an all_to_all sends to each rank, and then those it expects."""
    for shapes, rows in zip((call.inputs, call.outputs), call.splits or ((), ()), strict=True):
        counts = [math.prod(shape) for shape in shapes]
        if call.splits and rows:
            counts = [count * math.prod(shapes[0][1:]) for count in rows]
        elif call.splits:
            counts = [sum(counts) // ranks] * ranks
        yield np.array((counts + [0] * ranks)[:ranks], np.int64)


def _balance(call: Call, index: int, weights: Any) -> int:
    """Sums to zero over a group if each rank expects what the others send. A pair's weight is a product."""
    sent, expected = blocks_of(call, weights.shape[1])
    with np.errstate(over="ignore"):
        return int(
            np.add(weights[0, index] * (weights[1] @ sent), -weights[1, index] * (weights[0] @ expected))
        )


def _first_unbalanced(sequences: list[_Sequence], members: tuple[int, ...], low: int, high: int) -> list[int]:
    if not any(call.operation == "all_to_all" and call.inputs for call in sequences[0].rank.calls):
        return []
    weights = np.random.default_rng(0).integers(-(1 << 62), 1 << 62, (2, len(members))) | 1
    index_of = {rank: index for index, rank in enumerate(members)}
    totals, present = np.zeros(high - low, np.int64), np.zeros(high - low, np.int64)
    for sequence in sequences:
        balances = np.zeros(len(sequence.rank.calls), np.int64)
        for index in np.unique(sequence.calls).tolist():
            if (call := sequence.rank.calls[index]).operation == "all_to_all":
                balances[index] = _balance(call, index_of.get(sequence.rank.rank, 0), weights)
        totals[sequence.positions - low] += balances[sequence.calls]
        present[sequence.positions - low] += sequence.rank.rank in index_of
    return list(np.flatnonzero((present == len(members)) & (totals != 0))[:1] + low)


def _first_position(sequences: list[_Sequence], members: tuple[int, ...]) -> int | None:
    high = max(int(sequence.positions.max()) for sequence in sequences) + 1
    low = max(min(int(sequence.positions.min()) for sequence in sequences), high - _MAX_POSITIONS)
    seen, firsts = np.full(high - low, -1, np.int32), []
    for sequence in sequences:
        recent = sequence.positions >= low
        sequence.positions, sequence.calls = sequence.positions[recent], sequence.calls[recent]
        own, others = sequence.signatures[sequence.calls], seen[sequence.positions - low]
        if len(differing := sequence.positions[(others >= 0) & (others != own)]):
            firsts.append(int(differing.min()))
        seen[sequence.positions - low] = own
    return min(firsts + (_first_unbalanced(sequences, members, low, high) if members else []), default=None)


def _pair_channel(call: Call, rank: int, peer: int) -> str:
    """Both ends of a message get the sender's name for their channel."""
    sender, receiver = (rank, peer) if call.operation == "send" else (peer, rank)
    return f"{sender}:{channel_of('send', call.group, receiver, call.tag)}"


def _sequences(trace: Trace) -> dict[str, list[_Sequence]]:
    numbers: dict[object, int] = {}
    by_channel = defaultdict(list)
    for rank in trace.ranks.values():
        names: dict[str, int] = {"": 0}
        channels = [
            ""
            if call.role == "wait" or not call.channel
            else call.group
            if call.is_collective
            else _pair_channel(call, rank.rank, call.peer or 0)
            for call in rank.calls
        ]
        signatures = np.array(
            [numbers.setdefault(call.signature, len(numbers)) for call in rank.calls], np.int32
        )
        calls, positions = rank.events["call"], rank.events["position"]
        of_events = np.array([names.setdefault(name, len(names)) for name in channels], np.int32)[calls] * (
            positions >= 0
        )
        for index in (
            index for index, call in enumerate(rank.calls) if call.is_any_source and call.role != "wait"
        ):
            received, senders = (calls == index) & (positions >= 0), rank.events["ref"]
            for sender in np.unique(senders[received]).tolist():
                name = _pair_channel(rank.calls[index], rank.rank, sender)
                of_events[received & (senders == sender)] = names.setdefault(name, len(names))
        order = np.argsort(of_events, kind="stable")
        ends = np.searchsorted(of_events[order], np.arange(len(names) + 1))
        for name, number in names.items():
            if name and len(own := order[ends[number] : ends[number + 1]]):
                by_channel[name].append(_Sequence(rank, positions[own], calls[own], signatures))
    return by_channel


def _time_of(sequence: _Sequence, position: int) -> int:
    events = sequence.rank.events
    return int(
        events["start"][
            (events["position"] == position)
            & (events["call"] == sequence.calls[sequence.positions == position][0])
        ][0]
    )


def first_disagreement(trace: Trace) -> Disagreement | None:
    found = []
    for channel, sequences in _sequences(trace).items():
        members = trace.groups[channel].members if channel in trace.groups else ()
        if len(sequences) > 1 and (position := _first_position(sequences, members)) is not None:
            present = [sequence for sequence in sequences if position in sequence.positions]
            calls = {
                own.rank.rank: own.rank.calls[own.calls[own.positions == position][0]] for own in present
            }
            found.append(Disagreement(min(_time_of(own, position) for own in present), int(position), calls))
    return min(found, key=lambda one: one.time_ns, default=None)
