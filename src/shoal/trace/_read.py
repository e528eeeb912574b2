"""Opens the files that the recorder wrote, also while it is writing, or after it was cut off."""

import json
import re
import socket
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from shoal._files import read_bytes
from shoal._names import quoted
from shoal.errors import UsageError
from shoal.trace._format import DONE, EVENTS_PER_GROWTH, FAILED, FORMAT, VERSION, WITHOUT_A_GROUP, from_runs
from shoal.trace._model import EVENT_TYPE, Call, Group, RankTrace, Status, ThreadStatus, Trace
from shoal.trace._runs import MAX_RANKS, Header, Process, is_one_run, last_of_a_series, without_helpers
from shoal.units import MIB, format_ranks

MAX_BYTES = 64 * MIB
SEGMENT = re.compile(r"(rank\d+-.+-\d+)\.(\d{1,9})\.calls")
TRACE_FILE = re.compile(r"rank(\d{1,7})-(.+)-(\d{1,9})\.(\d+\.calls|\d+\.events|status|stacks|exit)")


class NothingToRead(UsageError):
    pass


def _header(line: bytes, path: Path) -> Header:
    content = json.loads(line)
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError("no header")
    if content.get("version") != VERSION:
        version = quoted(content.get("version"))
        raise UsageError(
            f"{path}: its format version is {version}, and this Shoal reads {VERSION}; upgrade Shoal"
        )
    return Header(**content)


def _optional(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(MAX_BYTES)
    except OSError:
        return b""


def _stacks_without_the_gil(text: str) -> list[ThreadStatus]:
    """faulthandler lists the newest thread first, and so the main one last."""
    blocks = re.split(r"(?m)^(?:Current t|T)hread 0x.*$", text)[1:]
    stacks = [
        [
            (file, int(line), name)
            for file, line, name in re.findall(r'File "(.*)", line (\d{1,9}) in (.*)', block)
        ]
        for block in blocks
    ]
    return [
        ThreadStatus(number=-index, name="a thread" if index else "MainThread", frames=frames)
        for index, frames in enumerate(reversed(stacks))
    ]


def _note(path: str, field: str) -> int | None:
    """From what a parent wrote of an exit. Only that of a rank with no trace has a `restart`."""
    with suppress(ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return int(json.loads(_optional(path))[field])
    return None


def _add_ranks_that_never_began(trace: Trace, paths: Sequence[Path], restart: int) -> None:
    for path in (path for path in paths if path.suffix == ".exit"):
        named = TRACE_FILE.fullmatch(path.name)
        if (
            named
            and (number := int(named[1])) < trace.size
            and number not in trace.ranks
            and _note(str(path), "restart") == restart
        ):
            rank = RankTrace(number, [], np.empty(0, EVENT_TYPE), named[2], int(named[3]), is_gone=True)
            rank.exit_code, rank.exit_ns = _note(str(path), "code"), _note(str(path), "time_ns") or 0
            trace.ranks[number] = rank


def _has_ended(header: Header) -> bool:
    try:
        process = psutil.Process(header.pid)
        return process.status() == psutil.STATUS_ZOMBIE or process.create_time() > header.started_ns / 1e9 + 5
    except psutil.Error:
        return True


def _number_receives_by_issue(rank: RankTrace) -> None:
    """One from any source got its position when it was waited for, which may be after later ones got theirs."""
    events, calls = rank.events, rank.calls
    boxes = {
        (call.group, call.tag): len(calls) - index for index, call in enumerate(calls) if call.is_any_source
    }
    is_wait = np.array([call.role == "wait" for call in calls])[events["call"]]
    box = np.array([boxes.get((call.group, call.tag), 0) * (call.operation == "recv") for call in calls])[
        events["call"]
    ]
    peers = np.array([call.peer or 0 for call in calls])[events["call"]]
    own = np.flatnonzero((box > 0) & ~is_wait & (events["position"] >= 0))
    channels = box[own] * MAX_RANKS + np.where(peers[own] < 0, events["ref"][own], peers[own])
    events["position"][own[np.argsort(channels, kind="stable")]] = events["position"][
        own[np.lexsort((events["position"][own], channels))]
    ]
    earlier = events["ref"] - rank.first_serial
    waits = np.flatnonzero((box > 0) & is_wait & (peers >= 0) & (earlier >= 0) & (earlier < len(events)))
    events["position"][waits] = events["position"][earlier[waits]]


class Reader:
    """Keeps what it has parsed, since ranks write the same lines, and a live job is read again and again."""

    def __init__(self, only_latest: bool = False, allows_a_series: bool = False) -> None:
        self._allows_a_series = allows_a_series
        self._segments = 2 if only_latest else 0
        self._parsed: dict[bytes, Call | Group] = {}

    def _parse(self, line: bytes) -> Call | Group:
        if (entry := self._parsed.get(line)) is None:
            content = json.loads(line)
            if "members" in content:
                if not 0 < sum(count for _, count, _ in content["members"]) <= MAX_RANKS:
                    raise ValueError("no members, or too many")
                entry = Group(**content | {"key": content["group"], "members": from_runs(content["members"])})
            else:
                entry = Call(**content)
            if len(self._parsed) > 1_000_000:
                self._parsed.clear()
            self._parsed[line] = entry
        return entry

    def _segment(self, path: Path, groups: dict[str, Group]) -> tuple[Header, list[Call], Any, bool]:
        # The events first: a call is written before its first event.
        content = _optional(str(path.with_suffix(".events")))
        first, *lines, _ = read_bytes(path, MAX_BYTES).split(b"\n")
        header, calls = _header(first, path), []
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            for entry in map(self._parse, lines):
                if isinstance(entry, Group):
                    groups[entry.key] = entry
                elif entry.group not in groups and (entry.group or entry.operation not in WITHOUT_A_GROUP):
                    break
                else:
                    calls.append(entry)
        events = np.frombuffer(content, EVENT_TYPE, len(content) // EVENT_TYPE.itemsize)
        unusable = np.flatnonzero((events["call"] == 0) | (events["call"] > len(calls)))
        # A whole file ends with room to spare, unless its last record has just filled it.
        is_whole = (
            not events["call"][unusable[0]]
            if len(unusable)
            else bool(content) and len(content) % (EVENTS_PER_GROWTH * EVENT_TYPE.itemsize) == 0
        )
        events = events[: unusable[0] if len(unusable) else len(events)].copy()
        return header, calls, events, bool(is_whole)

    def _process(self, paths: Sequence[Path], groups: dict[str, Group]) -> Process:
        calls: list[Call] = []
        parts: list[Any] = []
        first, is_whole = None, True
        for path in paths:
            try:
                header, own_calls, events, is_whole = self._segment(path, groups)
            except (ValueError, RecursionError) as error:
                if path.exists() and isinstance(error, UsageError):
                    raise
                continue  # It has just been deleted, or begun.
            if first is None or header.first_serial != first.first_serial + sum(map(len, parts)):
                first, calls, parts = header, [], []  # Only what follows a gap can be used.
            events["call"] += np.uint32(len(calls))
            events["call"] -= 1
            calls += own_calls
            parts.append(events)
        if first is None:
            raise ValueError("no header")
        events = np.concatenate(parts) if len(parts) > 1 else parts[0]
        events["position"][events["state"] & (DONE | FAILED) == DONE | FAILED] = -1
        rank = RankTrace(first.rank, calls, events, first.host, first.pid, first.first_serial, first.counters)
        if any(call.is_any_source for call in calls):
            _number_receives_by_issue(rank)
        self._add_fate(rank, first, str(paths[0]).rsplit(".", 2)[0])
        return Process(first, rank, is_whole)

    def _add_fate(self, rank: RankTrace, header: Header, stem: str) -> None:
        with suppress(ValueError, RecursionError):
            rank.status = Status.model_validate(json.loads(_optional(f"{stem}.status")))
        rank.exit_code, rank.exit_ns = _note(f"{stem}.exit", "code"), _note(f"{stem}.exit", "time_ns") or 0
        if not rank.status.ending and (
            threads := _stacks_without_the_gil(_optional(f"{stem}.stacks").decode(errors="replace"))
        ):
            rank.holds_gil, rank.status.threads = True, threads
        rank.is_local = header.host == socket.gethostname()
        rank.is_gone = rank.exit_code is not None or (rank.is_local and _has_ended(header))

    def read(self, paths: Sequence[Path], where: str) -> Trace:
        by_stem = defaultdict(list)
        for path in paths:
            if named := SEGMENT.fullmatch(path.name):
                by_stem[path.parent, named[1]].append((int(named[2]), path))
        trace, processes, unreadable = Trace(0, {}, {}), [], []
        for (_, stem), segments in by_stem.items():
            try:
                processes.append(
                    self._process([path for _, path in sorted(segments)[-self._segments :]], trace.groups)
                )
            except UsageError:
                raise
            except ValueError:
                unreadable.append(stem)
        if not processes:
            raise NothingToRead(f"{where}: no file there is a readable trace")
        everyone = len(processes)
        processes = without_helpers(processes)
        if helpers := everyone - len(processes):
            trace.notes.append(
                f"{helpers} of the processes were started by ranks, and their groups are not judged"
            )
        if self._allows_a_series and len(last := last_of_a_series(processes)) < len(processes):
            processes = last
            trace.notes.append("the command made several runs, and this is the last")
        latest = max(header.restart for header, _, _ in processes)
        processes = [process for process in processes if process[0].restart == latest]
        trace.ranks = {
            rank.rank: rank for _, rank, _ in sorted(processes, key=lambda process: process[0].rank)
        }
        trace.size = max(max(header.size, header.rank + 1) for header, _, _ in processes)
        if not is_one_run(processes):
            raise UsageError(
                f"{where}: it holds the traces of several runs; give each run a folder of its own"
            )
        _add_ranks_that_never_began(trace, paths, latest)
        cut = [rank.rank for _, rank, is_whole in processes if not is_whole or rank.status.stopped]
        for rank in cut:
            trace.ranks[rank].status.stopped = True
        trace.notes += [f"the job was restarted {latest} times, and this is its last try"] * (latest > 0)
        trace.notes += (
            [f"{len(unreadable)} files are not readable traces, such as {unreadable[0]}"]
            if unreadable
            else []
        )
        trace.notes += (
            [f"the trace of {format_ranks(cut)} ends early, so nothing is known of what followed"]
            if cut
            else []
        )
        return trace
