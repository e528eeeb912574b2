"""Tells the ranks whose end is a cause from those that only followed."""

import re
import signal

from shoal.diagnose._waits import Thread
from shoal.diagnose._wording import ending
from shoal.trace import FAILED, RankTrace, Trace

_TIMEOUT = re.compile(r"time[ds]? ?out", re.IGNORECASE)
_FROM_A_BACKEND = re.compile(
    r"gloo|NCCL|Dist\w*Error|Connection (closed|reset)|PeerError|WaitTimeoutError|AbortedError"
)
# After so long in one call, a rank was ended because the job hung.
_SECONDS_OF_A_HANG = 10


def _waited_long(thread: Thread, rank: RankTrace) -> bool:
    assert thread.event
    return max(rank.last_seen_ns, rank.exit_ns) - thread.event.start_ns > _SECONDS_OF_A_HANG * 1e9


class Exits:
    def __init__(self, trace: Trace, waiting: list[Thread], is_live: bool) -> None:
        self._trace, self._waiting = trace, waiting
        ranks = trace.ranks.values()
        self._first_failure_ns = min((rank.exit_ns for rank in ranks if rank.exit_code), default=0)
        self._all_alike = len({(rank.has_ended, rank.exit_code) for rank in ranks}) == 1
        victims = {thread.rank for thread in waiting if self._is_victim(thread)}
        gone = (
            rank for rank in ranks if rank.has_ended and not rank.status.stopped and rank.rank not in victims
        )
        # Once a job is over, the ranks that its launcher has ended are judged by where they stood.
        self.ended = {rank.rank for rank in gone if is_live or not rank.was_stopped_from_outside}
        self.failed = {number for number in self.ended if trace.ranks[number].has_failed}

    def _is_victim(self, thread: Thread) -> bool:
        """Of what it waited for."""
        assert thread.event
        rank = self._trace.ranks[thread.rank]
        if thread.event.state & FAILED or thread.number or not thread.need:
            return bool(thread.event.state & FAILED)
        if rank.exception:
            return bool(_FROM_A_BACKEND.search(rank.exception))
        # NCCL's watchdog aborts a rank that has waited too long.
        was_cleared_away = (
            self._all_alike or rank.exit_ns > self._first_failure_ns or rank.exit_code == -signal.SIGABRT
        )
        return was_cleared_away or _waited_long(thread, rank)

    def first_to_fail(self, numbers: set[int]) -> set[int]:
        """A crash is followed by those of its victims, and then the launcher ends the rest."""
        ranks = [self._trace.ranks[number] for number in numbers]
        first = min(
            ranks,
            key=lambda rank: (
                rank.was_stopped_from_outside,
                bool(_FROM_A_BACKEND.search(rank.exception)),
                rank.exit_ns or rank.last_seen_ns,
            ),
        )
        return {rank.rank for rank in ranks if ending(rank) == ending(first)}

    def broke_connections(self, numbers: set[int]) -> bool:
        """Whether these ranks, which were ended from outside, went first and took the others along."""
        ranks = self._trace.ranks
        errors = (
            ranks[thread.rank].exception
            for thread in self._waiting
            if not _waited_long(thread, ranks[thread.rank])
        )
        is_noticed = any(_FROM_A_BACKEND.search(error) and not _TIMEOUT.search(error) for error in errors)
        return (
            is_noticed
            and bool(numbers)
            and all(number in ranks and ranks[number].is_gone for number in numbers)
        )
