"""Finds the first position at which ranks made different calls. It reads every event, so it works on arrays."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shoal.trace import Call, RankTrace, Trace, channel_of

_MAX_POSITIONS = 1 << 24


class Mismatch(NamedTuple):
    time_ns: int
    position: int
    calls: dict[int, Call]  # by rank


@dataclass
class _Sequence:
    """One rank's calls on a channel."""

    rank: RankTrace
    positions: Any
    calls: Any  # indices into `rank.calls`
    signatures: Any  # for each of `rank.calls`, a number that stands for its signature


def split_sizes(call: Call, ranks: int) -> Iterator[Any]:
    """Yields the elements that an all_to_all sends to each rank, and then those that it expects from each."""
    for shapes, rows in zip((call.inputs, call.outputs), call.splits or ((), ()), strict=True):
        counts = [math.prod(shape) for shape in shapes]
        if call.splits and rows:
            counts = [count * math.prod(shapes[0][1:]) for count in rows]
        elif call.splits:
            counts = [sum(counts) // ranks] * ranks
        yield np.array((counts + [0] * ranks)[:ranks], np.int64)


def _splits_checksum(call: Call, index: int, weights: Any) -> int:
    """A group's checksums add up to zero if each rank expects what the others send to it."""
    sent, expected = split_sizes(call, weights.shape[1])
    with np.errstate(over="ignore"):
        outgoing, incoming = (
            weights[0, index] * (weights[1] @ sent),
            weights[1, index] * (weights[0] @ expected),
        )
        return int(np.subtract(outgoing, incoming))


def _first_splits_mismatch(
    sequences: list[_Sequence], members: tuple[int, ...], low: int, high: int
) -> list[int]:
    if not any(call.operation == "all_to_all" and call.inputs for call in sequences[0].rank.calls):
        return []
    weights = np.random.default_rng(0).integers(-(1 << 62), 1 << 62, (2, len(members))) | 1
    index_of = {rank: index for index, rank in enumerate(members)}
    totals, present = np.zeros(high - low, np.int64), np.zeros(high - low, np.int64)
    for sequence in sequences:
        checksums = np.zeros(len(sequence.rank.calls), np.int64)
        for index in np.unique(sequence.calls).tolist():
            if (call := sequence.rank.calls[index]).operation == "all_to_all":
                checksums[index] = _splits_checksum(call, index_of.get(sequence.rank.rank, 0), weights)
        totals[sequence.positions - low] += checksums[sequence.calls]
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
    return min(
        firsts + (_first_splits_mismatch(sequences, members, low, high) if members else []), default=None
    )


def _pair_channel(call: Call, rank: int, peer: int) -> str:
    """Both ends of a message get the sender's name for their channel."""
    sender, receiver = (rank, peer) if call.operation == "send" else (peer, rank)
    return f"{sender}:{channel_of('send', call.group, receiver, call.tag)}"


def _shared_channel(call: Call, rank: int) -> str:
    if call.role == "wait" or not call.channel:
        return ""
    return call.group if call.is_collective else _pair_channel(call, rank, call.peer or 0)


def _sequences(trace: Trace) -> dict[str, list[_Sequence]]:
    numbers: dict[object, int] = {}
    by_channel = defaultdict(list)
    for rank in trace.ranks.values():
        names: dict[str, int] = {"": 0}
        channels = [names.setdefault(_shared_channel(call, rank.rank), len(names)) for call in rank.calls]
        signatures = np.array(
            [numbers.setdefault(one.signature, len(numbers)) for one in rank.calls], np.int32
        )
        calls, positions = rank.events["call"], rank.events["position"]
        event_channels = np.array(channels, np.int32)[calls] * (positions >= 0)
        for index, call in enumerate(rank.calls):
            if not call.is_any_source or call.role == "wait":
                continue
            received, senders = (calls == index) & (positions >= 0), rank.events["ref"]
            for sender in np.unique(senders[received]).tolist():
                name = _pair_channel(call, rank.rank, sender)
                event_channels[received & (senders == sender)] = names.setdefault(name, len(names))
        order = np.argsort(event_channels, kind="stable")
        ends = np.searchsorted(event_channels[order], np.arange(len(names) + 1))
        for name, number in names.items():
            if name and len(own := order[ends[number] : ends[number + 1]]):
                by_channel[name].append(_Sequence(rank, positions[own], calls[own], signatures))
    return by_channel


def first_mismatch(trace: Trace) -> Mismatch | None:
    found = []
    for channel, sequences in _sequences(trace).items():
        members = trace.groups[channel].members if channel in trace.groups else ()
        if len(sequences) > 1 and (position := _first_position(sequences, members)) is not None:
            calls, times = {}, []
            for own in (own for own in sequences if position in own.positions):
                index, events = own.calls[own.positions == position][0], own.rank.events
                calls[own.rank.rank] = own.rank.calls[index]
                times.append(events["start"][(events["position"] == position) & (events["call"] == index)][0])
            found.append(Mismatch(int(min(times)), int(position), calls))
    return min(found, key=lambda one: one.time_ns, default=None)
