"""Reads the dumps of PyTorch's flight recorder, as pickle or JSON."""

import io
import json
import pickle
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from pydantic import BaseModel

from shoal._backends import queues_on_a_stream
from shoal._files import decode, read_bytes
from shoal._names import printable
from shoal.errors import UsageError
from shoal.ops import DTYPES, OPERATIONS
from shoal.trace._format import BLOCKS, DONE
from shoal.trace._frames import users_frame
from shoal.trace._model import EVENT_TYPE, Call, Group, RankTrace, Trace
from shoal.trace._runs import MAX_RANKS
from shoal.units import MIB

MAX_BYTES = 256 * MIB
RANK_IN_NAME = re.compile(r"(?<![\d.])(\d{1,7})(?:\.json|\.pkl|\.pickle)?$")
_MESSAGE = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")
_SUFFIX = re.compile(r"^_|_(base|coalesced|into_tensor|tensor|single|oop)")
_DTYPE_NAMES = {"long": "int64", "byte": "uint8", "short": "int16"}


class _Entry(BaseModel):
    process_group: tuple[str, str]
    profiling_name: str
    collective_seq_id: int
    is_p2p: bool = False
    input_sizes: list[tuple[int, ...]] = []
    output_sizes: list[tuple[int, ...]] = []
    input_dtypes: list[str] = []
    state: str = ""
    retired: bool = False
    time_created_ns: int = 0
    frames: list[dict[str, Any]] = []


class _Dump(BaseModel):
    version: str
    entries: list[_Entry] = []
    pg_config: dict[str, dict[str, Any]] = {}


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names the Python object {module}.{name}, and a dump is plain data")


def _load(path: Path) -> _Dump:
    content = read_bytes(path, MAX_BYTES)
    try:
        dump = _Dump(
            **(
                _PlainData(io.BytesIO(content)).load()
                if content[:1] == b"\x80"
                else json.loads(decode(content, path))
            )
        )
    except UsageError:
        raise
    except Exception as error:  # Unpickling damaged data raises almost anything.
        cause = printable(str(error).partition("\n")[0][:200])
        raise UsageError(f"{path}: not a whole flight-recorder dump: {cause}") from None
    if not dump.version.startswith("2."):
        raise UsageError(
            f"{path}: flight-recorder version {printable(dump.version[:20])} is not known; 2.x is"
        )
    return dump


def _listed_members(dumps: dict[int, _Dump]) -> dict[str, tuple[int, ...]]:
    configs = {name: config for dump in dumps.values() for name, config in dump.pg_config.items()}
    listed = {
        name: tuple(map(int, re.findall(r"\d{1,7}", str(config.get("ranks", "")))))
        for name, config in configs.items()
    }
    return {name: members for name, members in listed.items() if members and max(members) < MAX_RANKS}


def _groups(dumps: dict[int, _Dump], trace: Trace) -> None:
    listed = _listed_members(dumps)
    seen: dict[str, dict[int, _Entry]] = defaultdict(dict)
    for rank, dump in dumps.items():
        for entry in dump.entries:
            seen[entry.process_group[0]][rank] = entry
    trace.size = max([*dumps, *map(max, listed.values())]) + 1
    for name, entries in seen.items():
        entry = next(iter(entries.values()))
        label = entry.process_group[1]
        members = listed.get(name) or tuple(range(trace.size) if label == "default_pg" else sorted(entries))
        if name not in listed and label != "default_pg":
            trace.notes.append(
                "the dumps do not list their groups' members, so only ranks that used a group count"
            )
        backend = entry.profiling_name.partition(":")[0]
        trace.groups[name] = Group(
            key=name, name=name, label="" if label == "undefined" else label, members=members, backend=backend
        )


def _call(entry: _Entry, group: Group) -> Call | None:
    name = entry.profiling_name.partition(":")[2]
    frames = [
        (str(frame.get("filename")), int(frame.get("line", 0)), str(frame.get("name")))
        for frame in entry.frames
    ]
    dtype = "".join(entry.input_dtypes[:1]).lower()
    common: dict[str, Any] = {
        "group": group.key,
        "site": users_frame(frames),
        "dtype": DTYPES.find(dtype) or _DTYPE_NAMES.get(dtype, dtype),
    }
    if message := _MESSAGE.match(name):
        peer = int(message[2])
        return (
            Call(operation=message[1], peer=group.members[peer], **common)
            if peer < len(group.members)
            else None
        )
    if entry.is_p2p or (name == "coalesced" and not entry.input_sizes):
        return None
    operation = "barrier" if name.endswith("barrier") else OPERATIONS.find(_SUFFIX.sub("", name)) or name
    # Only these have the same sizes on every rank, whichever form of the call it used.
    sizes = (
        tuple(entry.input_sizes) if operation in ("all_reduce", "broadcast", "reduce", "all_gather") else ()
    )
    common["dtype"] *= bool(sizes)
    return Call(operation=operation, inputs=sizes, outputs=sizes, **common)


def _rank(rank: int, dump: _Dump, trace: Trace) -> RankTrace:
    calls: dict[Call, int] = {}
    rows, seen = [], set()
    messages: Counter[str] = Counter()
    for entry in dump.entries:
        group = trace.groups[entry.process_group[0]]
        is_done = entry.state == "completed" or (entry.retired and not queues_on_a_stream(group.backend))
        if (call := _call(entry, group)) is None or (is_done and not call.is_collective):
            continue
        # Messages are not numbered by peer, so only those under way can be paired.
        position = entry.collective_seq_id if call.is_collective else messages[call.channel]
        messages[call.channel] += 1
        if (call.channel, position) not in seen:
            seen.add((call.channel, position))
            rows.append(
                (
                    entry.time_created_ns,
                    0,
                    position,
                    -1,
                    BLOCKS | DONE * is_done,
                    calls.setdefault(call, len(calls)),
                )
            )
    firsts = dict(sorted(seen, reverse=True))
    return RankTrace(rank, list(calls), np.array(rows, EVENT_TYPE), earlier_counters=firsts)


def read_dumps(paths: Sequence[Path], where: str) -> Trace:
    """A dump does not hold its rank: that is the number at the end of the file's name."""
    trace, dumps, refusals = Trace(0, {}, {}, from_dumps=True), {}, []
    for path in paths:
        named = RANK_IN_NAME.search(path.name)
        if not named or (rank := int(named[1])) >= MAX_RANKS:
            raise UsageError(f"{path}: not a trace, and a flight-recorder dump's name must end with its rank")
        if rank in dumps:
            raise UsageError(
                f"{where}: there are two dumps of rank {rank}; give each run a folder of its own"
            )
        try:
            dumps[rank] = _load(path)
        except UsageError as error:
            refusals.append(error)
    if not dumps:
        raise refusals[0]
    trace.notes += [f"left out: {error}" for error in refusals[:5]]
    try:
        _groups(dumps, trace)
        trace.ranks = {rank: _rank(rank, dumps[rank], trace) for rank in sorted(dumps)}
    except (ValueError, TypeError, OverflowError) as error:
        raise UsageError(f"{where}: a dump is damaged: {error}") from None
    trace.notes = list(dict.fromkeys(trace.notes))
    return trace
