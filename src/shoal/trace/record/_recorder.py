"""Turns calls into events. Whatever goes wrong in here stops the tracing, and never reaches the job."""

import dis
import sys
import threading
import weakref
from collections.abc import Callable
from time import time_ns
from types import FrameType
from typing import Any, NamedTuple

from shoal.trace._format import ANY_SOURCE, BLOCKS, DONE, FAILED, HAS_TIMEOUT, channel_of
from shoal.trace._frames import is_library
from shoal.trace.record._journal import Journal, warn_of_failure
from shoal.trace.record._threads import ThreadState, current


class GroupInfo(NamedTuple):
    key: str
    members: tuple[int, ...]
    has_tags: bool
    # Each backend of a group keeps its own order, and so counts as a group.
    by_device: dict[str, "GroupInfo"]


class Description(NamedTuple):
    """Hashable, so that calls of one kind are written out once. Ranks count within the group."""

    operation: str
    dtype: Any = None
    inputs: tuple[Any, ...] = ()  # shapes
    outputs: tuple[Any, ...] = ()
    reduction: str = ""
    peer: int | None = None  # or the root
    tag: int = 0
    splits: tuple[tuple[int, ...], ...] = ()  # of dimension 0: the input's, the output's
    keys: tuple[str, ...] = ()


class Issued:
    """A call that has been recorded, and may be waited for."""

    __slots__ = ("channel", "description", "group", "position", "serial", "state")
    channel: str
    description: Description
    group: GroupInfo
    position: int
    serial: int
    state: int


class _Watcher(weakref.ref[object]):
    __slots__ = ("key",)
    key: int


NO_GROUP = GroupInfo("", (), False, {})
_AFTER = Description("after")


def _keeps_the_result(frame: FrameType) -> bool:
    following = (step for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti)
    return next((step.opname for step in following), "POP_TOP") != "POP_TOP"


def _definition(
    group: GroupInfo, description: Description, thread: ThreadState, frame: FrameType | None, role: str
) -> dict[str, Any]:
    peer = description.peer
    fields = description._asdict() | {
        "group": group.key,
        "dtype": str(description.dtype or "").removeprefix("torch."),
        "tag": description.tag if group.has_tags else 0,
        "site": frame and (frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name),
        "thread": thread.number,
        "thread_name": thread.number and thread.name,
        "role": role,
        "uses_sender": peer == ANY_SOURCE and frame and _keeps_the_result(frame),
    }
    fields = {name: value for name, value in fields.items() if value and name != "peer"}
    if peer is not None:  # One that is out of range is the backend's to refuse.
        fields["peer"] = group.members[peer] if 0 <= peer < len(group.members) else ANY_SOURCE
    return fields


class Recorder:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.is_on = True
        self.lock = threading.RLock()
        self.groups: dict[str, GroupInfo] = {}  # by torch's name
        self.works: dict[int, Issued] = {}  # by the id of their Work
        self._watchers: dict[int, _Watcher] = {}
        self._libraries: dict[str, bool] = {}  # by file

    def stop(self, error: BaseException) -> None:
        if self.is_on:
            self.is_on = False
            warn_of_failure(error)

    def _define(
        self,
        group: GroupInfo,
        description: Description,
        thread: ThreadState,
        frame: FrameType | None,
        role: str,
    ) -> tuple[int, str, object]:
        fields = _definition(group, description, thread, frame, role)
        channel = channel_of(description.operation, group.key, fields.get("peer", 0), fields.get("tag", 0))
        if role == "wait" or (fields.get("peer") == ANY_SOURCE and description.operation == "recv"):
            channel = ""
        # The code is kept so that its id stays its own.
        return self.journal.define(fields), channel, frame and frame.f_code

    def issue(
        self,
        thread: ThreadState,
        group: GroupInfo,
        description: Description,
        state: int,
        frame: Any,
        role: str = "",
        earlier: tuple[int, int] = (-1, -1),
    ) -> Issued:
        """`role` is "native" for a call from C++, whose wait cannot be seen. `earlier` is the position and
        serial of the event that this one refers to. The user's frame is looked for from `frame` outwards."""
        if thread.news:
            news, thread.news = thread.news, {}
            for serial in news.values():
                self.issue(thread, NO_GROUP, _AFTER, DONE, None, "", (-1, serial))
        if thread.is_stand_in and frame:
            frame = sys._current_frames().get(threading.main_thread().ident or 0)
        libraries, journal, (position, ref) = self._libraries, self.journal, earlier
        while frame is not None:
            if (skipped := libraries.get(file := (code := frame.f_code).co_filename)) is None:
                skipped = libraries[file] = is_library(file)
            if not skipped:
                break
            frame = frame.f_back
        key = group.key, description, thread.number, role, frame and id(code), frame and frame.f_lasti
        with self.lock:
            if (kind := journal.known.get(key)) is None:
                kind = journal.known[key] = self._define(group, description, thread, frame, role)
            call, channel, _ = kind
            if channel:
                position, ref = (
                    journal.counters.pop(channel, 0),
                    thread.batch,
                )  # Popping keeps them in order of use.
                journal.counters[channel] = position + 1
            issued = Issued()
            thread.last = issued.serial = journal.append(call, time_ns(), position, ref, state)
        issued.group, issued.description, issued.channel = group, description, channel
        issued.position, issued.state = position, state
        return issued

    def mark(self, issued: Issued, state: int) -> None:
        issued.state |= state
        with self.lock:
            self.journal.update(issued.serial, 0, issued.state)

    def end(self, issued: Issued, state: int, source: int | None = None) -> None:
        with self.lock:
            if source is not None and not issued.state & DONE:
                sender, counters = issued.group.members[source], self.journal.counters
                channel = channel_of("recv", issued.group.key, sender, issued.description.tag)
                counters[channel] = counters.get(channel, 0) + 1
                self.journal.set_match(issued.serial, counters[channel] - 1, sender)
            issued.state = (
                issued.state & ~FAILED | state
            )  # A wait that timed out may be followed by one that works.
            self.journal.update(issued.serial, time_ns(), issued.state)

    def withdraw(self, issued: Issued) -> None:
        """The backend refused the call, so it took no position."""
        with self.lock:
            if self.journal.counters.get(issued.channel) == issued.position + 1:
                self.journal.counters[issued.channel] = issued.position
            self.journal.update(issued.serial, time_ns(), DONE | FAILED)

    def _forget(self, watcher: _Watcher) -> None:
        self.works.pop(watcher.key, None)
        self._watchers.pop(watcher.key, None)

    def remember(self, work: object, issued: Issued) -> None:
        watcher = _Watcher(work, self._forget)
        watcher.key = key = id(work)
        self.works[key], self._watchers[key] = issued, watcher

    def begin_wait(
        self, thread: ThreadState, issued: Issued, frame: FrameType, at_once: bool, has_timeout: bool
    ) -> Issued:
        """A wait that follows its call `at_once` needs no event of its own."""
        state = BLOCKS | HAS_TIMEOUT * has_timeout
        if not at_once or thread.last != issued.serial:
            return self.issue(
                thread,
                issued.group,
                issued.description,
                state,
                frame,
                "wait",
                (issued.position, issued.serial),
            )
        if issued.state != state:
            self.mark(issued, state)
        return issued

    def around(self, group: GroupInfo, description: Description, state: int, call: Callable[[], Any]) -> Any:
        """Records a call, and nothing that happens inside it."""
        thread, issued = current.state, None
        if thread.inside or not self.is_on:
            return call()
        try:
            issued = self.issue(thread, group, description, state, sys._getframe(1))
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
