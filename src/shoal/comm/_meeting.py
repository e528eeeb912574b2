"""Rounds in which every rank posts a card and gets everyone's, for a few store calls each.

A store may hold the keys of an earlier run or group. So rank 0 draws a fresh `epoch` for the keys, and a rank
trusts a table only if its own fresh `nonce` is in it.
"""

import json
import secrets
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from shoal.comm._host import elect_host
from shoal.comm._store import Board, attempts
from shoal.errors import MismatchError, ShoalError, UsageError, WaitTimeoutError
from shoal.units import format_ranks

Card = dict[str, Any]
_MAX_RANKS_TO_LOOK_UP = 4096


class Meeting:
    def __init__(self, board: Board, name: str, rank: int, numbers: Sequence[int], timeout: float) -> None:
        self._board = board
        self._name = name
        self._rank = rank
        self._numbers = numbers
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._nonce = secrets.token_hex(4)
        self._round = 0
        self.epoch = ""

    def open(self, make_card: Callable[[], Card]) -> list[Card]:
        """The first round. Each card gains `machine`, which is equal for ranks proven to share one."""
        if self._rank == 0:
            self._board.post("epoch", secrets.token_hex(8).encode())
        for _ in attempts(self._deadline):
            epoch = self._current_epoch()
            if epoch in ("", self.epoch):
                continue
            self.epoch = epoch
            with elect_host(epoch, self._rank, self._deadline) as machine:
                cards = self._exchange(make_card, machine=machine)
            if cards is not None:
                return cards
        raise self._timed_out([0])

    def again(self, make_card: Callable[[], Card]) -> list[Card]:
        self._round += 1
        cards = self._exchange(make_card)
        if cards is None:
            raise MismatchError(f'rank {self._numbers[0]} began anew during set-up on group "{self._name}"')
        return cards

    def _current_epoch(self) -> str:
        return (self._board.read("epoch") or b"").decode()

    def _key(self, what: object) -> str:
        return f"{self.epoch}/{self._round}/{what}"

    def _exchange(self, make_card: Callable[[], Card], **fields: int) -> list[Card] | None:
        """None if the epoch is stale. One rank's failure to make its card becomes everyone's error."""
        own_error = None
        try:
            card = make_card()
        except ShoalError as error:
            own_error = error
            card = {"error": str(error)}
            # Its own mistake should not be hidden behind a long wait for the others.
            self._deadline = min(self._deadline, time.monotonic() + 10)
        card.update(fields, nonce=self._nonce, size=len(self._numbers))
        self._board.post(self._key(self._rank), json.dumps(card).encode())
        try:
            cards = self._collect() if self._rank == 0 else self._await_table()
        except ShoalError as error:
            raise own_error or error from None
        if cards is None or (self._rank < len(cards) and cards[self._rank]["nonce"] != self._nonce):
            return None
        if own_error:
            raise own_error
        self._check(cards)
        return cards

    def _collect(self) -> list[Card]:
        keys = [self._key(rank) for rank in range(len(self._numbers))]
        for _ in attempts(self._deadline):
            if posted := self._board.read_all(keys):
                table = b"[" + b",".join(posted) + b"]"
                self._board.post(self._key("table"), zlib.compress(table))
                return list(json.loads(table))
        raise self._timed_out(self._missing())

    def _await_table(self) -> list[Card] | None:
        for _ in attempts(self._deadline):
            if table := self._board.read(self._key("table")):
                return list(json.loads(zlib.decompress(table)))
            if self._current_epoch() != self.epoch and not self._board.read(self._key("table")):
                return None
        raise self._timed_out(self._missing())

    def _check(self, cards: list[Card]) -> None:
        for rank, card in enumerate(cards):
            who = f"rank {self._numbers[rank] if rank < len(self._numbers) else rank}"
            if card["size"] != len(self._numbers):
                raise MismatchError(
                    f'ranks disagree on the size of group "{self._name}": {who} says {card["size"]}, '
                    f"and rank {self._numbers[self._rank]} says {len(self._numbers)}"
                )
            if "error" in card:
                raise UsageError(f'{who} could not join group "{self._name}": {card["error"]}')

    def _missing(self) -> list[int]:
        ranks = range(min(len(self._numbers), _MAX_RANKS_TO_LOOK_UP))
        return [rank for rank in ranks if self._board.read(self._key(rank)) is None] or [0]

    def _timed_out(self, missing: list[int]) -> WaitTimeoutError:
        return WaitTimeoutError(
            f"rank {self._numbers[self._rank]} hit its {self._timeout:g} s timeout in set-up on group "
            f'"{self._name}": {format_ranks(self._numbers[rank] for rank in missing)} did not join'
        )
