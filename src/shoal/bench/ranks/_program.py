"""One rank's step of a workload, as calls that are ready to run.

Transfers of one kind take turns with a few buffers. So a step that is timed cannot be checked: the same calls run
again, in the same order and with the same overlap, with a fill before each and a check after.
"""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from shoal.bench._memory import buffers_in_turn
from shoal.bench.ranks._buffers import Buffers
from shoal.bench.ranks._matmul import Matmuls
from shoal.bench.ranks._stopwatch import Call
from shoal.bench.ranks._torch_driver import call_of, wait_for_all
from shoal.units import format_size
from shoal.workloads import Action, Compute, Start, Transfer, Wait


@dataclass(eq=False)
class Slot:
    transfer: Transfer
    buffers: Buffers


def assign_slots(
    actions: list[Action], device: str, allocate: Callable[[Transfer], Buffers]
) -> list[Slot | None]:
    """Each action's slot. A kind has as many as a sweep's round, since a single one would stay in the cache."""
    free: dict[Transfer, deque[Slot]] = defaultdict(deque)
    running: dict[Start, Slot] = {}
    slots: list[Slot | None] = []
    for action in actions:
        if isinstance(action, Compute):
            slots.append(None)
            continue
        if isinstance(action, Wait):
            slot = running.pop(action.start)
        else:
            transfer = action.transfer if isinstance(action, Start) else action
            has_enough = len(free[transfer]) >= buffers_in_turn(transfer.size_bytes, device)
            slot = free[transfer].popleft() if has_enough else Slot(transfer, allocate(transfer))
        if isinstance(action, Start):
            running[action] = slot
        else:
            free[slot.transfer].append(slot)
        slots.append(slot)
    return slots


def _pause(seconds: float) -> None:
    """A sleep is too coarse for the last moment."""
    end = time.perf_counter() + seconds
    time.sleep(max(seconds - 0.001, 0))
    while time.perf_counter() < end:
        pass


class Program:
    def __init__(
        self, actions: list[Action], slots: list[Slot | None], groups: dict[str, Any], matmuls: Matmuls | None
    ) -> None:
        self._actions, self._slots = actions, slots
        self._works: dict[Slot, Any] = {}
        self._counts: Counter[object] = Counter()
        issue = {
            slot: call_of(groups[slot.transfer.group], slot.buffers, 0)
            for slot in dict.fromkeys(slots)
            if slot
        }
        self.calls: list[Call] = []
        for action, slot in zip(actions, slots, strict=True):
            if isinstance(action, Compute):
                self.calls.append(
                    matmuls.call_for(action.flops) if matmuls else partial(_pause, action.seconds)
                )
            elif isinstance(action, Wait):
                self.calls.append(partial(self._wait, slot))
            elif slot:
                self.calls.append(
                    partial(self._start, slot, issue[slot]) if isinstance(action, Start) else issue[slot]
                )

        # The same step, in which every call has ended before anything else starts.
        self.serial_calls = [
            issue[slot] if slot and isinstance(action, Start) else str if isinstance(action, Wait) else call
            for action, slot, call in zip(actions, slots, self.calls, strict=True)
        ]

    def _start(self, slot: Slot, issue: Any) -> None:
        self._works[slot] = issue(async_op=True)

    def _wait(self, slot: Any) -> None:
        work = self._works.pop(slot)
        wait_for_all(work if isinstance(work, list) else [work])

    def _next(self, *stream: object) -> int:
        self._counts[stream] += 1
        return self._counts[stream]

    def _fill(self, slot: Slot, base: int) -> None:
        """Both ends number a message alike: by the group's calls, or by the messages in its direction."""
        transfer = slot.transfer
        sent = self._next(transfer.group, "to", transfer.send_to, transfer.tag)
        expected = (
            self._next(transfer.group, "from", transfer.receive_from, transfer.tag)
            if transfer.operation == "send_recv"
            else sent
        )
        slot.buffers.fill(base + sent, base + expected)

    def run_checked(self, base: int) -> str:
        """The first wrong result, if any. Iterations are numbered from `base` on."""
        first_error = ""
        for action, slot, call in zip(self._actions, self._slots, self.calls, strict=True):
            if isinstance(action, Compute) and action.seconds:
                continue
            if slot and not isinstance(action, Wait):
                self._fill(slot, base)
            call()
            if slot and not isinstance(action, Start) and (error := slot.buffers.first_error()):
                transfer = slot.transfer
                what = f"{transfer.operation} of {format_size(transfer.size_bytes)} on {transfer.group}"
                first_error = first_error or f"{what}: {error}"
        for slot in filter(None, dict.fromkeys(self._slots)):
            slot.buffers.clear()
        return first_error
