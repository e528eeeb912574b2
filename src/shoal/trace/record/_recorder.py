"""Turns calls into events. Whatever goes wrong in here stops the tracing, and never reaches the job.

`record(thread, values, caller)` is the native part. `values` start with a function, which gets the calling frame
and the other values when such a call is first seen, and says what it means.
"""

import dis
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

from shoal._core import Issued
from shoal.torch import never_compiled
from shoal.trace._format import ANY_SOURCE, BLOCKS, DONE, FAILED, HAS_TIMEOUT, channel_of
from shoal.trace._frames import is_library
from shoal.trace.record._journal import Journal, warn_of_failure
from shoal.trace.record._threads import ThreadState, current


@dataclass(eq=False)
class GroupInfo:
    key: str
    members: tuple[int, ...]
    has_tags: bool
    # Each backend of a group keeps its own order, and so counts as a group.
    by_device: dict[str, "GroupInfo"]
    is_shoal: bool = False


class Description(NamedTuple):
    """Ranks count within the group."""

    operation: str
    dtype: Any = None
    inputs: tuple[Any, ...] = ()  # shapes
    outputs: tuple[Any, ...] = ()
    reduction: str = ""
    peer: int | None = None  # or the root
    tag: int = 0
    splits: tuple[tuple[int, ...], ...] = ()  # of dimension 0: the input's, the output's
    keys: tuple[str, ...] = ()


@dataclass(slots=True, eq=False)
class Meaning:
    group: GroupInfo
    description: Description
    state: int = 0
    role: str = ""  # "native" for a call from C++, whose wait cannot be seen
    returns_to_python: bool = True  # Else only C++ gets its Work.
    device: Any = None  # whose backend can be called directly


class Kind(NamedTuple):
    call: int
    channel: str | None
    state: int
    meaning: Meaning
    kept: object = None  # what the fingerprint knows by its address, which must not be used again


class _Watcher(weakref.ref[object]):
    __slots__ = ("issued", "key")
    issued: Issued
    key: int


NO_GROUP = GroupInfo("", (), False, {})
_AFTER = Meaning(NO_GROUP, Description("after"), DONE)
_NOT_RECORDED = Kind(0, None, 0, _AFTER)
_TENSOR_FIELDS = ("dtype", "shape", "device", "requires_grad")
_OPTION_FIELDS = ("asyncOp", "reduceOp", "rootRank", "device")


def _keeps_the_result(frame: FrameType) -> bool:
    following = (step for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti)
    return next((step.opname for step in following), "POP_TOP") != "POP_TOP"


def _definition(meaning: Meaning, thread: ThreadState, frame: FrameType | None) -> dict[str, Any]:
    group, description, peer = meaning.group, meaning.description, meaning.description.peer
    fields = description._asdict() | {
        "group": group.key,
        "dtype": str(description.dtype or "").removeprefix("torch."),
        "tag": int(description.tag) if group.has_tags else 0,
        "site": frame and (frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name),
        "thread": thread.number,
        "thread_name": thread.number and thread.name,
        "role": meaning.role,
        "uses_sender": peer == ANY_SOURCE and frame and _keeps_the_result(frame),
    }
    fields = {name: value for name, value in fields.items() if value and name != "peer"}
    if peer is not None:  # One that is out of range is the backend's to refuse.
        fields["peer"] = group.members[peer] if 0 <= peer < len(group.members) else ANY_SOURCE
    return fields


def _as_given(_: object, meaning: Meaning) -> Meaning:
    return meaning


def _plain(_: object, group: GroupInfo, description: Description, state: int) -> Meaning:
    return Meaning(group, description, state)


def _wait(_: object, meaning: Meaning, has_timeout: bool) -> Meaning:
    return replace(meaning, state=BLOCKS | HAS_TIMEOUT * has_timeout, role="wait")


class Recorder(Journal):
    is_library = staticmethod(is_library)

    def __init__(self, stem: Path, header: dict[str, Any]) -> None:
        super().__init__(stem, header)
        self.is_on = True
        self.lock = threading.RLock()
        self.by_name: dict[str, GroupInfo] = {}  # torch's
        self.works: dict[int, _Watcher] = {}  # by the id of their Work

    def stop(self, error: BaseException) -> None:
        if self.is_on:
            self.is_on = False
            warn_of_failure(error)

    @staticmethod
    def fields_of(kind: type) -> tuple[str, ...] | None:
        if issubclass(kind, torch.Tensor):
            return _TENSOR_FIELDS
        return (
            tuple(name for name in _OPTION_FIELDS if hasattr(kind, name))
            if kind.__name__.endswith("Options")
            else None
        )

    def tell_news(self, thread: ThreadState) -> None:
        news, thread.news = thread.news, {}
        for serial in news.values():
            self.record(thread, (_as_given, _AFTER), None, -1, serial)

    def prepare(
        self,
        key: int,
        thread: ThreadState,
        values: tuple[Any, ...],
        caller: FrameType | None,
        frame: FrameType | None,
    ) -> None:
        with self.lock:
            self.make_room()
            if key in self.known:
                return
            if (meaning := values[0](caller, *values[1:])) is None:
                self.known[key] = _NOT_RECORDED
                return
            fields, operation = _definition(meaning, thread, frame), meaning.description.operation
            peer = fields.get("peer", 0)
            has_position = meaning.role != "wait" and not (peer == ANY_SOURCE and operation == "recv")
            channel = channel_of(operation, meaning.group.key, peer, fields.get("tag", 0)) * has_position
            kept = (
                caller and caller.f_code,
                frame and frame.f_code,
                [one for one in values if type(one) in (Meaning, GroupInfo)],
            )
            self.known[key] = Kind(self.define(fields), channel or None, meaning.state, meaning, kept)

    def name_group(self, name: str, info: GroupInfo | None) -> None:
        with self.lock:
            self.by_name.pop(name, None)
            self.by_name |= {name: info} if info else {}
            self.known.clear()

    def mark(self, issued: Issued, state: int) -> None:
        issued.state |= state
        self.update(issued.serial, issued.state, False)

    def end(self, issued: Issued, state: int) -> None:
        issued.state = state = (
            issued.state & ~FAILED | state
        )  # A wait that timed out may be followed by one that works.
        self.update(issued.serial, state, True)

    def set_source(self, issued: Issued, source: int) -> None:
        group, description = issued.kind.meaning.group, issued.kind.meaning.description
        channel = channel_of("recv", group.key, sender := group.members[source], description.tag)
        with self.lock:
            self.counters[channel] = self.counters.get(channel, 0) + 1
            self.set_match(issued.serial, self.counters[channel] - 1, sender)

    def withdraw(self, issued: Issued) -> None:
        """The backend refused the call, so it took no position."""
        with self.lock:
            if self.counters.get(issued.kind.channel) == issued.position + 1:
                self.counters[issued.kind.channel] = issued.position
        self.update(issued.serial, DONE | FAILED, True)

    @never_compiled
    def _forget(self, watcher: _Watcher) -> None:
        self.works.pop(watcher.key, None)

    def remember(self, work: object, issued: Issued) -> None:
        self.works[id(work)] = watcher = _Watcher(work, self._forget)
        watcher.key, watcher.issued = id(work), issued

    def record_wait(
        self, thread: ThreadState, issued: Issued, caller: FrameType | None, has_timeout: bool
    ) -> Issued | None:
        return self.record(
            thread, (_wait, issued.kind.meaning, has_timeout), caller, issued.position, issued.serial
        )

    def around(self, group: GroupInfo, description: Description, state: int, call: Callable[[], Any]) -> Any:
        """Records a call, and nothing that happens inside it."""
        thread, issued = current.state, None
        if thread.inside or not self.is_on:
            return call()
        try:
            issued = self.record(thread, (_plain, group, description, state), sys._getframe(1))
        except Exception as error:
            self.stop(error)
        thread.inside, outcome = True, FAILED
        try:
            result = call()
            outcome = DONE
            return result
        finally:
            thread.inside = False
            if issued:
                self.end(issued, outcome)
