"""Writes one process's events. They go into a mapped file, so the kernel keeps them through a SIGKILL."""

import json
import mmap
import os
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from shoal.trace import _format
from shoal.trace._format import EVENT

_SIZE = EVENT.size
_GROWTH = _format.EVENTS_PER_GROWTH * _SIZE
_MOST_CHANNELS = 20_000
_END = struct.Struct("<q")
_STATE = struct.Struct("<I")
_MATCH = struct.Struct("<qq")
_LOCAL_DISKS = ("ext4", "xfs", "btrfs", "zfs", "tmpfs", "overlay")


def _is_shared(path: Path) -> bool:
    mounts = [
        mount for mount in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(mount.mountpoint)
    ]
    return (
        not mounts
        or max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype not in _LOCAL_DISKS
    )


class Journal:
    """Used under the recorder's lock. An event's `serial` counts from the process's first."""

    def __init__(self, stem: Path, header: dict[str, Any]) -> None:
        self.stem, self._header = stem, header
        self.serial = 0  # of the next event
        self.counters: dict[str, int] = {}  # the next position, by channel
        self.known: dict[object, Any] = {}  # what this segment has defined
        self.groups: dict[str, dict[str, Any]] = {}
        self._is_shared = _is_shared(stem)
        self._segment, self._text_bytes = -1, 0
        self._current: tuple[int, mmap.mmap] | None = None  # its first serial, and its records
        self._previous: tuple[int, mmap.mmap] | None = None
        self._files: list[int] = []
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
            self._files.append(
                os.open(self._path(self._segment, kind), os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o666)
            )
        # Tags that count up would otherwise grow this for ever.
        for channel in [channel for channel in self.counters if "#" in channel][:-_MOST_CHANNELS]:
            del self.counters[channel]
        self.known.clear()
        self._calls = 0
        self._write_line(self._header | {"first_serial": self.serial, "counters": self.counters})
        for group in self.groups.values():
            self._write_line(group)
        self._text_bytes = 0
        # Reserved beforehand: writing to a mapped hole on a full disk would kill the process.
        os.posix_fallocate(self._files[1], 0, _GROWTH)
        self._records = mmap.mmap(self._files[1], _GROWTH)
        self._room, self._offset = _GROWTH, 0
        self._previous, self._current = self._current, (self.serial, self._records)

    def _write_line(self, content: dict[str, Any]) -> None:
        line = json.dumps(content, separators=(",", ":")).encode() + b"\n"
        self._text_bytes += len(line)
        while line:
            line = line[os.write(self._files[0], line) :]

    def add_group(self, group: dict[str, Any]) -> None:
        self.groups[group["group"]] = group
        self._write_line(group)

    def define(self, call: dict[str, Any]) -> int:
        self._write_line(call)
        self._calls += 1
        return self._calls

    def append(self, call: int, start: int, position: int, ref: int, state: int) -> int:
        EVENT.pack_into(self._records, self._offset, start, 0, position, ref, state, call)
        self._offset += _SIZE
        self.serial += 1
        if self._offset == self._room or self._text_bytes > _format.SEGMENT_BYTES:
            self._make_room()
        return self.serial - 1

    def _make_room(self) -> None:
        if max(self._room + _GROWTH, self._text_bytes) > _format.SEGMENT_BYTES:
            return self._begin_segment()
        os.posix_fallocate(self._files[1], self._room, _GROWTH)
        self._room += _GROWTH
        return self._records.resize(self._room)

    def _place(self, serial: int) -> tuple[mmap.mmap | bytearray, int]:
        """An event that is too old to change gets a scratch record."""
        for segment in (self._current, self._previous):
            if segment and serial >= segment[0]:
                return segment[1], (serial - segment[0]) * _SIZE
        return bytearray(_SIZE), 0

    def update(self, serial: int, end: int, state: int) -> None:
        offset = self._offset - (self.serial - serial) * _SIZE
        records, offset = (self._records, offset) if offset >= 0 else self._place(serial)
        _END.pack_into(records, offset + 8, end)
        _STATE.pack_into(records, offset + 32, state)

    def set_match(self, serial: int, position: int, sender: int) -> None:
        records, offset = self._place(serial)
        _MATCH.pack_into(records, offset + 16, position, sender)

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop())

    def publish(self) -> None:
        """Other hosts see a shared disk's mapped pages only once they are written back."""
        for file in list(self._files) if self._is_shared else ():
            with suppress(OSError):
                os.fdatasync(file)


def warn_of_failure(error: BaseException) -> None:
    with suppress(Exception):
        print(
            f"shoal: tracing has stopped in process {os.getpid()}, and the job goes on: {error}",
            file=sys.stderr,
        )
