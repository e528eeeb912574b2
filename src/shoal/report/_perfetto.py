"""Formats a trace as a timeline in Chrome's JSON format, which ui.perfetto.dev opens."""

import json
from collections.abc import Iterator
from typing import Any

from shoal.diagnose import describe
from shoal.trace import BLOCKS, DONE, FAILED, RankTrace, Trace

MAX_EVENTS = 500_000


def _rank_events(
    trace: Trace, rank: RankTrace, count: int, origin: int, now: int
) -> Iterator[dict[str, Any]]:
    """The key "ph" is an event's type: M metadata, X a span, b and e an async span's ends, and i an instant."""
    process = {"pid": rank.rank + 1}  # The viewer keeps 0 for the kernel.
    title = f"rank {rank.rank} {rank.host}".strip()
    yield process | {"ph": "M", "name": "process_name", "args": {"name": title}}
    yield process | {"ph": "M", "name": "process_sort_index", "args": {"sort_index": rank.rank}}
    for number, name in {call.thread: call.thread_name for call in rank.calls}.items():
        yield process | {"ph": "M", "name": "thread_name", "tid": number + 1, "args": {"name": name}}
    details: dict[int, dict[str, str]] = {}
    for serial, (start, end, position, _, state, index) in enumerate(rank.events[-count:].tolist()):
        if (call := rank.calls[index]).operation == "after":
            continue
        if index not in details:
            site = f"{call.site[0]}:{call.site[1]}" if call.site else ""
            details[index] = {"call": describe(trace, call), "site": site}
        name = ("wait for " if call.role == "wait" else "") + call.operation
        is_open = state & (BLOCKS | DONE | FAILED) == BLOCKS
        event = process | {
            "tid": call.thread + 1,
            "cat": "shoal",
            "name": name + (" (never ended)" if is_open else " (failed)" if state & FAILED else ""),
            "ts": (start - origin) / 1000,
            "args": details[index] | ({"position": position} if position >= 0 else {}),
        }
        length = max((now if is_open else end) - start, 0) / 1000
        if state & BLOCKS and not trace.from_dumps:
            yield event | {"ph": "X", "dur": length}
        elif length:  # Asynchronous calls overlap, so each gets a track of its own.
            event["id2"] = {"local": hex(serial)}
            yield from (event | {"ph": "b"}, event | {"ph": "e", "ts": (start - origin) / 1000 + length})
        else:
            yield event | {"ph": "i", "s": "t"}


def format_timeline(trace: Trace) -> str:
    """A long trace is cut to the latest events of each rank."""
    ranks = [rank for rank in trace.ranks.values() if len(rank.events)]
    count = MAX_EVENTS if trace.events <= MAX_EVENTS else max(MAX_EVENTS // len(ranks), 1)
    origin = min((int(rank.events["start"][-count:].min()) for rank in ranks), default=0)
    now = max((rank.last_seen_ns for rank in ranks), default=0)
    events = (event for rank in ranks for event in _rank_events(trace, rank, count, origin, now))
    lines = ",\n".join(json.dumps(event, separators=(",", ":")) for event in events)
    return '{"traceEvents":[\n' + lines + "\n]}\n"
