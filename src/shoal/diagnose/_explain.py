"""Puts a cause, and those who suffer from it, into a finding."""

from collections import defaultdict
from collections.abc import Callable

from shoal.diagnose._finding import Fact, Finding, finding
from shoal.diagnose._matching import Need
from shoal.diagnose._waits import Thread
from shoal.diagnose._wording import describe, ending
from shoal.trace import Call, RankTrace, Trace, users_frame
from shoal.units import format_ranks, format_seconds

MAX_RANKS_LISTED = 64


class Explainer:
    def __init__(self, trace: Trace, waiting: list[Thread]) -> None:
        self._trace, self._waiting = trace, waiting
        # Thousands of ranks share these.
        self._calls: dict[int, str] = {}
        self._needs: dict[Need | None, str] = {None: ", which all ranks have joined"}

    def describe(self, call: Call) -> str:
        if id(call) not in self._calls:
            self._calls[id(call)] = describe(self._trace, call)
        return self._calls[id(call)]

    def _wait(self, thread: Thread) -> Fact:
        assert thread.event
        call, position, need = thread.event.call, thread.event.position, thread.need
        if need and need not in self._needs:
            self._needs[need] = (
                " for any other rank" if need.any_will_do else f" for {format_ranks(need.ranks)}"
            )
        number = f" (call #{position})" if call.is_collective and position else ""
        whom = self._needs[need] if call.is_collective or call.operation == "destroy" else ""
        # Stuck inside C++, a thread's own stack is newer than the call.
        site = users_frame(thread.frames) if call.role == "native" else None
        waits_for = list(need.ranks[:MAX_RANKS_LISTED]) if need else []
        return Fact(
            ranks=[thread.rank],
            text=f"waits in {self.describe(call)}{number}{whom}",
            site=site or call.site,
            waits_for=waits_for,
        )

    def _last_call(self, rank: RankTrace) -> Fact:
        calls = (rank.calls[index] for index in rank.events["call"][::-1][:100].tolist())
        call = next((call for call in calls if call.channel or call.is_any_source), None)
        if call is None:
            return Fact(ranks=[rank.rank], text="has no call on record")
        return Fact(ranks=[rank.rank], text=f"made {self.describe(call)} as its last call", site=call.site)

    def _majority(self, cycle: set[Thread], place_of: Callable[[Call], object]) -> set[Thread]:
        """The threads at the most common of the cycle's places. None if there is only one, or a tie."""
        alike = defaultdict(list)
        for thread in self._waiting:
            assert thread.event
            alike[place_of(thread.event.call)].append(thread)
        *others, most = sorted(
            (threads for threads in alike.values() if cycle.intersection(threads)), key=len
        )
        return set(most) if others and len(most) > len(others[-1]) else set()

    def deadlock(self, cycle: list[Thread]) -> Finding:
        """If most ranks are at one place, the others are to blame."""
        members = set(cycle)
        # One line can make different calls, as a pipeline's step does.
        innocent = self._majority(members, lambda call: (call.operation, call.group, call.site))
        innocent = innocent or self._majority(members, lambda call: call.site)
        operations = {thread.event.call.operation for thread in cycle if thread.event}
        if operations <= {"send", "recv"}:
            fix = "Give each send a receive with the same tag. Where both sides send, use batch_isend_irecv."
        elif "store_get" in operations:
            fix = "Set the key before the call that needs the rank that reads it."
        else:
            fix = (
                "Make the calls in the same order on all ranks, also across groups, and let no rank skip one."
            )
        ranks = {thread.rank for thread in cycle}
        summary = format_ranks(ranks) + (
            " wait for each other" if len(ranks) > 1 else " waits for what no other rank can give"
        )
        facts = list(
            map(self._wait, [*cycle, *(thread for thread in self._waiting if thread not in members)])
        )
        return finding(
            "deadlock", summary, [thread.rank for thread in cycle if thread not in innocent], facts, fix
        )

    def exited(self, numbers: set[int]) -> Finding:
        ranks = [self._trace.ranks[number] for number in sorted(numbers)]
        facts = []
        for rank in ranks:
            frames = rank.status.ending.frames if rank.status.ending else []
            facts.append(Fact(ranks=[rank.rank], text=ending(rank), site=users_frame(frames), stack=frames))
            facts += [self._last_call(rank)] * (not frames)
        facts += [self._wait(thread) for thread in self._waiting if thread.rank not in numbers]
        first, has_crashed = (
            ranks[0],
            ranks[0].has_failed and not (ranks[0].has_left and ranks[0].was_stopped_from_outside),
        )
        if has_crashed:
            fix = "Fix the cause on that rank. The other ranks' errors only follow from it."
        else:
            fix = "Give every rank the same number of steps, or use DDP's join(), and end with a barrier."
        where = f" ({first.host}, pid {first.pid})" if len(ranks) == 1 else ""
        needed = "" if has_crashed else " while others still waited"
        return finding(
            "rank_exited",
            f"{format_ranks(numbers)}{where} {ending(first)}{needed}",
            list(numbers),
            facts,
            fix,
        )

    def _outside(self, number: int, is_silent: bool) -> list[Fact]:
        if (rank := self._trace.ranks.get(number)) is None:
            cause = (
                "its dump is missing"
                if self._trace.from_dumps
                else "it never got to init_process_group, or its file is missing"
            )
            return [Fact(ranks=[number], text=f"has left no trace: {cause}")]
        if rank.status.stopped or not rank.threads:
            text = (
                "gives no sign of life, as if stopped"
                if is_silent
                else "has not made the call that others wait in; the trace cannot tell why"
            )
            return [Fact(ranks=[number], text=text), self._last_call(rank)]
        state = (
            "gives no sign of life, as if stopped; it was last seen at"
            if is_silent
            else "is outside communication"
        )
        state = "has a thread that holds the GIL, and is at" if rank.holds_gil else state
        return [
            Fact(
                ranks=[number],
                text=f'has thread "{thread.name}" at' if thread.number else state,
                site=site,
                stack=thread.frames,
            )
            for thread in rank.threads
            if (site := users_frame(thread.frames)) or not thread.number
        ]

    def quiet(self, numbers: list[int], silent: set[int]) -> Finding:
        """It may be a long computation, or a server with nothing to do."""
        facts = [fact for number in numbers for fact in self._outside(number, number in silent)]
        return finding(
            "ok", "the job has stopped communicating, but no rank waits for another", [], facts, ""
        )

    def stalled(self, numbers: set[int], silent: set[int], seconds: float | None) -> Finding:
        facts = [fact for number in sorted(numbers) for fact in self._outside(number, number in silent)]
        facts += map(self._wait, self._waiting)
        length = f" for {format_seconds(seconds)}" if seconds else ""
        if not numbers:
            summary = f"a call that all ranks have joined has not ended{length}; the trace cannot tell why"
            return finding("stalled", summary, [], facts, "Check the network and the devices of these ranks.")
        fix = (
            "Look at what that rank is doing, in its log and on its device."
            + " If it is only slow, raise --stall-after." * bool(seconds)
        )
        return finding(
            "stalled", f"{format_ranks(numbers)} kept the others waiting{length}", list(numbers), facts, fix
        )
