"""Shares an arena of each rank with the other ranks of its host. All ranks succeed or fail together."""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from shoal import _core
from shoal.errors import ShoalError

_MAX_REASON = 400
_ANSWER_BYTES = 6 * _MAX_REASON + 16  # JSON takes up to 6 bytes for a character.
_CLOSING_SECONDS = 2.0
_CLOSING_TAG = -(1 << 40)  # torch's tags have 32 bits.
# Where an arena can be, in order of preference.
PLACES = {"GPU": _core.DeviceMemory.arena, "host": _core.DeviceMemory.host_arena}
# Arenas that a peer may still have open. Freeing such memory is undefined.
_in_use: set[_core.DeviceMemory] = set()


def _raw(array: np.ndarray[Any, Any]) -> tuple[int, int, int, object]:
    return _core.address_of(array), array.nbytes, _core.DTYPES.index("uint8"), array


def _finish(request: _core.Request, deadline: float) -> None:
    """Unlike wait(), this does not fail the group if the peer has left."""
    while not request.done():
        if time.monotonic() > deadline:
            raise ShoalError("the peer has not closed the group")
        time.sleep(0.001)
    request._check()


class RefusedError(ShoalError):
    """A step of the set-up has failed on some rank. All ranks raise this together."""


class Arenas:
    """`local_ranks` are the group's ranks on this host, and `global_ranks` all its ranks' numbers in the job."""

    def __init__(self, group: _core.Group, local_ranks: Sequence[int], global_ranks: Sequence[int]) -> None:
        self._group, self._local_ranks, self._global_ranks = group, local_ranks, global_ranks
        self._own: _core.DeviceMemory | None = None
        self.place = ""  # a key of PLACES
        self.description = "not used yet"

    def on_all_ranks(self, step: Callable[[], str | None]) -> list[str]:
        """Runs `step` here, and returns every rank's result."""
        try:
            answer = [True, step() or ""]
        except ShoalError as error:
            answer = [False, str(error).encode("ascii", "replace")[:_MAX_REASON].decode()]
        own = np.frombuffer(json.dumps(answer).encode().ljust(_ANSWER_BYTES), np.uint8)
        table = np.empty((self._group.size, _ANSWER_BYTES), np.uint8)
        self._group.all_gather(_raw(table), _raw(own))
        answers = [json.loads(row.tobytes()) for row in table]
        for rank, (has_worked, text) in enumerate(answers):
            if not has_worked:
                raise RefusedError(f"rank {self._global_ranks[rank]}: {text}")
        return [text for _, text in answers]

    def try_places(self, connect: Callable[[], None], disconnect: Callable[[], None]) -> bool:
        """Returns whether `connect` has worked with the arenas in some place. `disconnect` undoes a failed try."""
        reasons: list[str] = []
        for self.place in PLACES:
            try:
                connect()
            except RefusedError as error:
                reasons.append(str(error))
                disconnect()
                self.free()
            else:
                why = f" ({reasons[0]})" if reasons else ""
                self.description = f"direct, through {self.place} memory{why}"
                return True
        self.description = f"staged ({'; '.join(dict.fromkeys(reasons))})"
        return False

    def share(
        self, device: _core.Device, size: int, connect: Callable[[list[_core.DeviceMemory]], None]
    ) -> None:
        """Allocates this rank's arena, and passes those of all ranks of this host to `connect`."""

        def allocate() -> str:
            self._own = PLACES[self.place](device, size)
            _in_use.add(self._own)
            return self._own.exported.hex()

        def arena_of(rank: int) -> _core.DeviceMemory:
            if self._own and rank == self._group.rank:
                return self._own
            return _core.DeviceMemory.open(device, bytes.fromhex(exports[rank]))

        exports = self.on_all_ranks(allocate)
        self.on_all_ranks(lambda: connect(list(map(arena_of, self._local_ranks))))

    def free(self) -> None:
        """All ranks call this, each after it has closed its peers' arenas."""
        self._group.barrier()
        self._free_own()

    def close(self, is_gone: Callable[[int], bool]) -> None:
        """Frees the arena once each rank of the host has said that it has closed it, or is gone."""
        if not self._own:
            return
        deadline = time.monotonic() + _CLOSING_SECONDS
        nothing, peers = _raw(np.empty(0, np.uint8)), set(self._local_ranks) - {self._group.rank}
        sends = [self._group.send(nothing, peer, _CLOSING_TAG, True) for peer in peers]
        receives = {peer: self._group.recv(nothing, peer, _CLOSING_TAG, True) for peer in peers}
        for peer, receive in receives.items():
            with suppress(ShoalError):
                _finish(receive, deadline)
                peers.remove(peer)
        for send in sends:
            with suppress(ShoalError):
                _finish(send, deadline)
        if all(is_gone(self._local_ranks.index(peer)) for peer in peers):
            self._free_own()

    def _free_own(self) -> None:
        if arena := self._own:
            _in_use.remove(arena)
            arena.close()
            self._own = None
