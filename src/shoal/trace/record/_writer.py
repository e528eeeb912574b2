"""Writes one process's trace files. Events go into a mapped file, which the kernel keeps after a SIGKILL."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from shoal import _core
from shoal.trace import _format
from shoal.trace._format import EVENT_BYTES, EVENTS_PER_GROWTH

_MAX_IDLE_CHANNELS = 20_000
_LOCAL_FILE_SYSTEMS = ("ext4", "xfs", "btrfs", "zfs", "tmpfs", "overlay")


def _is_network_disk(path: Path) -> bool:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return not innermost or innermost.fstype not in _LOCAL_FILE_SYSTEMS


class TraceWriter(_core.EventLog):
    """Only one thread may use a writer at a time.

    The base class has `serial` (of the next event), `room` (the first serial without disk space), `counters` (the
    calls on each channel) and `known` (the `CallKind` of each fingerprint, as _recorder explains).
    """

    def __init__(self, stem: Path, header: dict[str, Any]) -> None:
        super().__init__()
        self.stem, self._header = stem, header
        self.groups: dict[str, dict[str, Any]] = {}
        self._is_network_disk: bool | None = None
        self._segment, self._text_bytes = -1, 0
        self._files: list[int] = []  # the descriptors of the .calls file and the .events file
        self._begin_segment()

    def _path(self, segment: int, kind: str) -> str:
        return f"{self.stem}.{segment}.{kind}"

    def _begin_segment(self) -> None:
        self._segment += 1
        for kind in ("calls", "events"):
            with suppress(FileNotFoundError):
                os.unlink(self._path(self._segment - _format.SEGMENTS_KEPT, kind))
        self.close()
        for kind in ("calls", "events"):
            path = self._path(self._segment, kind)
            self._files.append(os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o666))
        # A job that uses a new tag for each message would otherwise make `counters` grow without limit.
        in_use = {kind.channel for kind in self.known.values()}
        # Only the channels of messages have a "#".
        idle = [channel for channel in self.counters if "#" in channel and channel not in in_use]
        for channel in idle[:-_MAX_IDLE_CHANNELS]:
            del self.counters[channel]
        self.known.clear()
        self._calls, self._first_serial = 0, self.serial
        self._write_line(self._header | {"first_serial": self.serial, "counters": self.counters})
        for group in self.groups.values():
            self._write_line(group)
        self._text_bytes = 0
        self.map(self._files[1], max(_format.SEGMENT_BYTES // EVENT_BYTES, EVENTS_PER_GROWTH))
        self._grow()

    def _grow(self) -> None:
        """Reserves disk space first, since writing to a mapped hole on a full disk would kill the process."""
        used = (self.serial - self._first_serial) * EVENT_BYTES
        os.posix_fallocate(self._files[1], used, EVENTS_PER_GROWTH * EVENT_BYTES)
        self.room = self.serial + EVENTS_PER_GROWTH

    def make_room(self) -> None:
        if self._text_bytes > _format.SEGMENT_BYTES:
            self.room = self.serial
        if self.serial < self.room:
            return
        needed = (self.serial - self._first_serial + EVENTS_PER_GROWTH) * EVENT_BYTES
        if max(needed, self._text_bytes) > _format.SEGMENT_BYTES:
            self._begin_segment()
        else:
            self._grow()

    def _write_line(self, content: dict[str, Any]) -> None:
        line = json.dumps(content, separators=(",", ":")).encode() + b"\n"
        self._text_bytes += len(line)
        while line:
            line = line[os.write(self._files[0], line) :]

    def add_group(self, group: dict[str, Any]) -> None:
        self.groups[group["group"]] = group
        self._write_line(group)

    def define(self, call: dict[str, Any]) -> int:
        """Writes a new kind of call, and returns the number by which events refer to it."""
        self._write_line(call)
        self._calls += 1
        return self._calls

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop())

    def flush(self) -> None:
        """Other hosts see the mapped pages of a network disk only once they are written back."""
        if self._is_network_disk is None:
            self._is_network_disk = _is_network_disk(self.stem.resolve())
        for file in list(self._files) if self._is_network_disk else ():
            with suppress(OSError):
                os.fdatasync(file)


def warn_tracing_stopped(error: BaseException) -> None:
    with suppress(Exception):
        message = f"shoal: tracing has stopped in process {os.getpid()}, and the job goes on: {error}"
        print(message, file=sys.stderr)
