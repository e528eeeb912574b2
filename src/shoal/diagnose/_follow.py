"""Looks at a running job's trace, cheaply while it moves, and closely once a rank has stopped."""

import os
import time
from contextlib import suppress
from pathlib import Path

from shoal.diagnose._finding import Finding
from shoal.diagnose._verdict import Live, diagnose
from shoal.trace import SEGMENT, NothingToRead, Reader, Trace, open_trace

POLL_SECONDS = 0.1
# Files are read one after another, so a finding counts only if it is still there this much later.
_SECONDS_TO_CONFIRM = 0.4
_SECONDS_WHILE_MOVING = 30
_SECONDS_OF_SILENCE = 60
_REST_PER_SECOND_OF_WORK = 5
_BYTES_OF_A_BARE_STATUS = 40


def is_running(trace: Trace) -> bool:
    """Of a rank on another host, only its heartbeat tells."""
    since = time.time_ns() - _SECONDS_OF_SILENCE * 1e9
    ranks = [rank for rank in trace.ranks.values() if not rank.has_ended]
    return not trace.from_dumps and any(rank.is_local or rank.last_seen_ns > since for rank in ranks)


class Follower:
    def __init__(self, folder: Path, stall_after: float, allows_a_series: bool = False) -> None:
        """A series is what one command leaves that makes run after run."""
        self._folder, self._stall_after, self._allows_a_series = folder, stall_after, allows_a_series
        self._reader = Reader(only_latest=True, allows_a_series=allows_a_series)
        self._not_before = self._not_after = 0.0
        self._suspected: object = None
        self._reported: object = None
        self.trace: Trace | None = None

    def has_trace(self) -> bool:
        return self._folder.is_dir() and any(map(SEGMENT.fullmatch, os.listdir(self._folder)))

    def read(self) -> Trace:
        self.trace = open_trace([self._folder], Reader(allows_a_series=self._allows_a_series))
        return self.trace

    def _someone_has_stopped(self) -> bool:
        """The status of a rank that communicates holds nothing but the time."""
        with suppress(OSError), os.scandir(self._folder) as entries:
            for entry in entries:
                kind = entry.name.rpartition(".")[2]
                if kind == "exit" or (
                    kind in ("status", "stacks") and entry.stat().st_size > _BYTES_OF_A_BARE_STATUS
                ):
                    return True
        return False

    def look(self) -> Finding | None:
        """News, once: a finding, or with the verdict `ok` that the job has gone quiet."""
        start = time.monotonic()
        if start < self._not_before or not (
            start > self._not_after or self._suspected or self._someone_has_stopped()
        ):
            return None
        try:
            if not self.has_trace():
                return None
            self.trace = trace = open_trace([self._folder], self._reader)
            found = diagnose(trace, Live(time.time_ns(), self._stall_after))
        except NothingToRead:
            return None  # The first file has only just been made.
        finally:
            now = time.monotonic()
            self._not_before = now + max((now - start) * _REST_PER_SECOND_OF_WORK, _SECONDS_TO_CONFIRM)
            self._not_after = now + min(_SECONDS_WHILE_MOVING, self._stall_after / 4)
        # The stack of a rank that is at work, or a thread that still communicates, is no news.
        culprits = found.culprit_ranks if found.verdict != "mismatch" else []
        gist = found.verdict, culprits, [(fact.ranks, fact.text) for fact in found.facts if fact.waits_for]
        if not found.facts or gist == self._reported:
            self._suspected = None
            return None
        waiting = {rank for fact in found.facts if fact.waits_for for rank in fact.ranks}
        progress = [
            rank.status.events for rank in trace.ranks.values() if rank.rank in waiting and rank.is_still
        ]
        if (gist, progress) != self._suspected:
            self._suspected, self._not_before = (gist, progress), now + _SECONDS_TO_CONFIRM
            return None
        self._suspected, self._reported = None, gist
        return found

    def follow(self) -> Finding | None:
        """The first finding, or None once the job has ended."""
        while not self.trace or is_running(self.trace):
            if (found := self.look()) and found.verdict != "ok":
                return found
            time.sleep(POLL_SECONDS)
        return None
