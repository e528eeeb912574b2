"""Follows the waits to their cause, and says who is to blame."""

from dataclasses import dataclass

from shoal.diagnose._exits import Exits
from shoal.diagnose._explain import MAX_RANKS_LISTED, Explainer
from shoal.diagnose._finding import Fact, Finding, folded
from shoal.diagnose._graph import WaitGraph
from shoal.diagnose._matching import Matching
from shoal.diagnose._mismatch import find_mismatch
from shoal.diagnose._potential import report, search_for_a_hang
from shoal.diagnose._streams import waits_in_stream_order
from shoal.diagnose._waits import Thread, find_waits
from shoal.trace import Trace
from shoal.units import format_ranks

_SILENT_SECONDS = 12
_MAX_UNMATCHED = 100


@dataclass(frozen=True)
class Live:
    """The job is still running, so a wait may yet end by itself."""

    now_ns: int
    stall_after: float


class _Judge:
    def __init__(self, trace: Trace, live: Live | None) -> None:
        self._trace, self._live, self._matching = trace, live, Matching(trace)
        self._threads = self._find_threads()
        self._waiting = [thread for thread in self._threads if thread.event]
        self._explain = Explainer(trace, self._waiting)
        self._exits = Exits(trace, self._waiting, bool(live))

    def _find_threads(self) -> list[Thread]:
        threads = find_waits(self._trace, self._matching)
        has_finished = all(rank.has_finished for rank in self._trace.ranks.values())
        if has_finished or any(thread.need for thread in threads) or not self._is_quiet():
            return threads
        stuck = {
            (thread.rank, thread.number): thread for thread in waits_in_stream_order(self._trace, threads)
        }
        return [stuck.get((thread.rank, thread.number), thread) for thread in threads]

    def _is_quiet(self) -> bool:
        return all(self._is_long(rank.last_call_ns) for rank in self._trace.ranks.values())

    def _silent(self) -> set[int]:
        ranks = [] if self._trace.from_dumps else list(self._trace.ranks.values())
        now = self._live.now_ns if self._live else max((rank.last_seen_ns for rank in ranks), default=0)
        since = now - _SILENT_SECONDS * 1e9
        return {
            rank.rank
            for rank in ranks
            if rank.last_seen_ns < since and not (rank.status.ending or rank.status.stopped)
        }

    def _is_long(self, since_ns: int) -> bool:
        return not self._live or self._live.now_ns - since_ns > self._live.stall_after * 1e9

    def _is_stall(self, thread: Thread, joined: set[tuple[int, int | None]]) -> bool:
        assert thread.event
        rank = self._trace.ranks[thread.rank]
        # A thread that listens may wait for as long as the job runs.
        listens = thread.event.call.operation in ("recv", "store_get")
        if thread.number and listens and (thread.rank, thread.number) not in joined:
            return False
        # A job that was ended from outside in mid-step has ranks that wait, but have not stood still.
        gave_up = rank.has_failed and not rank.was_stopped_from_outside
        return bool(self._live or self._trace.from_dumps or rank.threads or (thread.need and gave_up))

    def _stalled(self, graph: WaitGraph, waiting: list[Thread]) -> Finding | None:
        ranks, silent = self._trace.ranks, self._silent()
        ends = graph.ends_of_waits(thread for thread in waiting if thread.need)
        # A rank without a trace may have done its part.
        ends = ends.intersection(ranks) or ends
        if ends <= {thread.rank for thread in self._waiting}:
            ends = silent or ends
        since = min(thread.event.start_ns for thread in waiting if thread.event)
        seconds = (self._live.now_ns - since) / 1e9 if self._live else None
        is_explained = ends and all(number in ranks and ranks[number].threads for number in ends)
        if seconds is not None and seconds < _SILENT_SECONDS and not is_explained:
            return None  # A stack, or the lack of a heartbeat, is about to show.
        if self._exits.broke_connections(ends):
            return self._explain.exited(ends)
        return self._explain.stalled(ends, silent, seconds)

    def verdict(self) -> Finding | None:
        joined = {(thread.rank, thread.joins) for thread in self._threads}
        joined |= {
            (thread.rank, thread.number) for thread in self._waiting if self._main_is_parked(thread.rank)
        }
        long = [thread for thread in self._waiting if thread.event and self._is_long(thread.event.start_ns)]
        stalls = [thread for thread in long if self._is_stall(thread, joined)]
        graph = WaitGraph(self._threads, self._exits.ended, only_certain=bool(self._live) and not stalls)
        needed = graph.gone_but_needed()
        failed = self._exits.failed
        if failed & needed:
            # One that the launcher has ended is needed too, but came later.
            own = {
                number for number in failed & needed if not self._trace.ranks[number].was_stopped_from_outside
            }
            return self._explain.exited(self._exits.first_to_fail(own or failed))
        if cycle := graph.cycle():
            return self._explain.deadlock(cycle)
        if needed and not failed:
            return self._explain.exited(needed)
        if failed and (needed or not self._live):
            return self._explain.exited(self._exits.first_to_fail(failed))
        if stalls:
            return self._stalled(graph, stalls)
        running = [
            rank.rank for rank in self._trace.ranks.values() if not rank.has_ended and not rank.status.stopped
        ]
        return (
            self._explain.quiet(running, self._silent())
            if self._live and running and self._is_quiet()
            else None
        )

    def _main_is_parked(self, number: int) -> bool:
        return any(thread.parked for thread in self._trace.ranks[number].threads if not thread.number)

    def unmatched(self) -> list[Fact]:
        facts = []
        for rank in self._trace.ranks.values():
            for event in self._matching.unmatched(rank)[:_MAX_UNMATCHED]:
                if (
                    event.call.role != "wait"
                    and (need := self._matching.need(rank.rank, event))
                    and not need.is_guess
                ):
                    text, waits_for = self._explain.describe(event.call), list(need.ranks[:MAX_RANKS_LISTED])
                    facts.append(
                        Fact(ranks=[rank.rank], text=text, site=event.call.site, waits_for=waits_for)
                    )
        return folded(facts)[:_MAX_UNMATCHED]


def diagnose(trace: Trace, live: Live | None = None, backend: str | None = None) -> Finding:
    """`backend` is one by whose rules a finished run is judged too."""
    judge, notes = _Judge(trace, live), trace.all_notes
    found = find_mismatch(trace) or judge.verdict()
    if not found and not live and (hang := search_for_a_hang(trace, backend, notes)):
        found = report(trace, hang, backend)
    events = sum(rank.first_serial for rank in trace.ranks.values()) + trace.events
    found = found or Finding(
        verdict="ok", summary=f"no hang or mismatch in {events} events of {len(trace.ranks)} ranks"
    )
    if found.verdict == "ok" and (
        cut := [rank.rank for rank in trace.ranks.values() if rank.was_stopped_from_outside]
    ):
        notes.append(f"the job was ended from outside: {format_ranks(cut)}")
    found.notes = notes
    found.unmatched = judge.unmatched() if not live or found.verdict != "ok" else []
    return found
