"""Turns one rank's actions in a step into calls that are ready to run.

Equal transfers reuse a few buffers in rotation, so a timed step cannot be verified. It is verified in separate
runs with the same order and overlap, which fill the buffers before each call and compare them after it.
"""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from shoal.bench._call_task import buffers_per_round
from shoal.bench.ranks._buffers import Buffers
from shoal.bench.ranks._matmul import Matmuls
from shoal.bench.ranks._timer import Call, do_nothing
from shoal.bench.ranks._torch_driver import call_of, wait_for_all
from shoal.units import format_size
from shoal.workloads import Action, Compute, Start, Transfer, Wait


@dataclass(eq=False)
class Slot:
    """One set of buffers for a transfer."""

    transfer: Transfer
    buffers: Buffers


def assign_slots(
    actions: list[Action], device: str, allocate: Callable[[Transfer], Buffers]
) -> list[Slot | None]:
    """Returns each action's slot. Equal transfers rotate through slots, as a single one would stay cached."""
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
            has_enough = len(free[transfer]) >= buffers_per_round(transfer.size_bytes, device)
            slot = free[transfer].popleft() if has_enough else Slot(transfer, allocate(transfer))
        if isinstance(action, Start):
            running[action] = slot
        else:
            free[slot.transfer].append(slot)
        slots.append(slot)
    return slots


def _pause(seconds: float) -> None:
    """Spins for the last millisecond, because sleep() is too coarse."""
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
        issue = {slot: call_of(groups[slot.transfer.group], slot.buffers, 0) for slot in set(slots) if slot}
        self.calls: list[Call] = []
        self.serial_calls: list[Call] = []  # the same step without overlap: every call blocks
        for action, slot in zip(actions, slots, strict=True):
            call: Call
            if isinstance(action, Compute):
                call = serial = matmuls.call_for(action.flops) if matmuls else partial(_pause, action.seconds)
            elif isinstance(action, Wait):
                call, serial = partial(self._wait, slot), do_nothing
            elif slot:
                serial = issue[slot]
                call = partial(self._start, slot, serial) if isinstance(action, Start) else serial
            self.calls.append(call)
            self.serial_calls.append(serial)

    def _start(self, slot: Slot, issue: Any) -> None:
        self._works[slot] = issue(async_op=True)

    def _wait(self, slot: Any) -> None:
        work = self._works.pop(slot)
        wait_for_all(work if isinstance(work, list) else [work])

    def _next(self, *counter: object) -> int:
        self._counts[counter] += 1
        return self._counts[counter]

    def _fill(self, slot: Slot, base: int) -> None:
        """Both ends must number the data alike, so they count the group's calls or one direction's messages."""
        transfer = slot.transfer
        if transfer.operation == "send_recv":
            sent = self._next(transfer.group, "to", transfer.send_to, transfer.tag)
            expected = self._next(transfer.group, "from", transfer.receive_from, transfer.tag)
        else:
            sent = expected = self._next(transfer.group)
        slot.buffers.fill(base + sent, base + expected)

    def run_verified(self, base: int) -> str:
        """Runs the step, and describes its first wrong result, if any. Iteration numbers start at `base`."""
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
