"""Reads the dumps of PyTorch's flight recorder, as pickle or JSON."""

import io
import json
import pickle
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from pydantic import BaseModel

from shoal._backends import queues_on_a_stream
from shoal._names import printable
from shoal._readers import InputFile
from shoal.errors import UsageError
from shoal.ops import DTYPES, OPERATIONS
from shoal.trace._format import BLOCKS, DONE
from shoal.trace._frames import users_frame
from shoal.trace._model import EVENT_TYPE, Call, Group, RankTrace, Trace
from shoal.trace._processes import MAX_RANKS

_RANK_IN_NAME = re.compile(r"(?<![\d.])(\d{1,7})(?:\.json|\.pkl|\.pickle)?$")
_SEND_OR_RECV = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")
_VARIANT_AFFIX = re.compile(r"^_|_(base|coalesced|into_tensor|tensor|single|oop)")  # as in _all_gather_base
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


class _PlainDataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names the Python object {module}.{name}, and a dump is plain data")


def _rank_in_name(path: Path) -> int:
    """A dump does not hold its rank, so this returns the number that ends the file's name, or else -1."""
    named = _RANK_IN_NAME.search(path.name)
    return int(named[1]) if named else -1


def recognizes(file: InputFile) -> bool:
    return 0 <= _rank_in_name(file.path) < MAX_RANKS


def _load(path: Path) -> _Dump:
    file = InputFile(path)
    try:
        if file.content.startswith(pickle.PROTO):
            dump = _Dump(**_PlainDataUnpickler(io.BytesIO(file.content)).load())
        else:
            dump = _Dump(**json.loads(file.text))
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


def _add_groups(dumps: dict[int, _Dump], trace: Trace) -> None:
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
        label = "" if label == "undefined" else label
        trace.groups[name] = Group(key=name, name=name, label=label, members=members, backend=backend)


def _to_call(entry: _Entry, group: Group) -> Call | None:
    name = entry.profiling_name.partition(":")[2]
    frames = [
        (str(frame.get("filename")), int(frame.get("line", 0)), str(frame.get("name")))
        for frame in entry.frames
    ]
    dtype = "".join(entry.input_dtypes[:1]).lower()
    dtype, site = DTYPES.find(dtype) or _DTYPE_NAMES.get(dtype, dtype), users_frame(frames)
    if message := _SEND_OR_RECV.match(name):
        if (peer := int(message[2])) >= len(group.members):
            return None
        return Call(operation=message[1], group=group.key, dtype=dtype, peer=group.members[peer], site=site)
    if entry.is_p2p or (name == "coalesced" and not entry.input_sizes):
        return None
    base_name = "barrier" if name.endswith("barrier") else _VARIANT_AFFIX.sub("", name)
    operation = OPERATIONS.find(base_name) or name
    # Only these operations have the same input sizes on every rank, in all their variants.
    if operation not in ("all_reduce", "broadcast", "reduce", "all_gather") or not entry.input_sizes:
        return Call(operation=operation, group=group.key, site=site)
    sizes = tuple(entry.input_sizes)
    return Call(operation=operation, group=group.key, dtype=dtype, inputs=sizes, outputs=sizes, site=site)


def _to_rank_trace(rank: int, dump: _Dump, trace: Trace) -> RankTrace:
    calls: dict[Call, int] = {}
    rows, seen = [], set()
    messages: Counter[str] = Counter()
    for entry in dump.entries:
        group = trace.groups[entry.process_group[0]]
        is_done = entry.state == "completed" or (entry.retired and not queues_on_a_stream(group.backend))
        if (call := _to_call(entry, group)) is None or (is_done and not call.is_collective):
            continue
        # Dumps do not number sends and receives by peer, so only unfinished ones can be paired.
        position = entry.collective_seq_id if call.is_collective else messages[call.channel]
        messages[call.channel] += 1
        if (call.channel, position) not in seen:
            seen.add((call.channel, position))
            index = calls.setdefault(call, len(calls))
            rows.append((entry.time_created_ns, 0, position, -1, BLOCKS | DONE * is_done, index))
    first_positions = dict(sorted(seen, reverse=True))  # The lowest position of each channel wins.
    return RankTrace(rank, list(calls), np.array(rows, EVENT_TYPE), earlier_counters=first_positions)


def read(paths: list[Path], where: str) -> Trace:
    """A damaged dump is left out with a note, unless no dump can be read."""
    trace, dumps, errors = Trace(0, {}, {}, from_dumps=True), {}, []
    for path in paths:
        rank = _rank_in_name(path)
        if rank in dumps:
            raise UsageError(
                f"{where}: there are two dumps of rank {rank}; give each run a folder of its own"
            )
        try:
            dumps[rank] = _load(path)
        except UsageError as error:
            errors.append(error)
    if not dumps:
        raise errors[0]
    trace.notes += [f"a dump is left out: {error}" for error in errors[:5]]
    try:
        _add_groups(dumps, trace)
        trace.ranks = {rank: _to_rank_trace(rank, dumps[rank], trace) for rank in sorted(dumps)}
    except (ValueError, TypeError, OverflowError) as error:
        raise UsageError(f"{where}: a dump is damaged: {error}") from None
    trace.notes = list(dict.fromkeys(trace.notes))
    return trace
