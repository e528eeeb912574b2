"""An all-gather through the store, with a few store calls for each rank and round.

Each rank writes its info to a key, and rank 0 publishes a table of all ranks' infos. A store may still hold the
keys of an earlier run or group. So rank 0 draws a random `epoch` as a prefix for the keys, and a rank trusts a
table only if the table contains the rank's own random `nonce`.
"""

import json
import secrets
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from shoal.comm._host import elect_host
from shoal.comm._store import GroupStore, attempts
from shoal.errors import MismatchError, ShoalError, UsageError, WaitTimeoutError
from shoal.units import format_ranks

RankInfo = dict[str, Any]
_MAX_RANKS_TO_LOOK_UP = 4096


class StoreExchange:
    def __init__(
        self, store: GroupStore, name: str, rank: int, global_ranks: Sequence[int], timeout: float
    ) -> None:
        self._store = store
        self._name = name
        self._rank = rank
        self._global_ranks = global_ranks
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._nonce = secrets.token_hex(4)
        self._round = 0
        self.epoch = ""

    def first_round(self, make_info: Callable[[], RankInfo]) -> list[RankInfo]:
        """Returns every rank's info, with an added `machine` that is equal for ranks proven to share a host."""
        if self._rank == 0:
            self._store.set("epoch", secrets.token_hex(8).encode())
        for _ in attempts(self._deadline):
            epoch = self._current_epoch()
            if epoch in ("", self.epoch):
                continue
            self.epoch = epoch
            with elect_host(epoch, self._rank, self._deadline) as machine:
                infos = self._exchange(make_info, machine=machine)
            if infos is not None:
                return infos
        raise self._timed_out([0])

    def next_round(self, make_info: Callable[[], RankInfo]) -> list[RankInfo]:
        self._round += 1
        infos = self._exchange(make_info)
        if infos is None:
            raise MismatchError(
                f'rank {self._global_ranks[0]} began anew during set-up on group "{self._name}"'
            )
        return infos

    def _current_epoch(self) -> str:
        return (self._store.read("epoch") or b"").decode()

    def _key(self, what: object) -> str:
        return f"{self.epoch}/{self._round}/{what}"

    def _exchange(self, make_info: Callable[[], RankInfo], **fields: int) -> list[RankInfo] | None:
        """Returns None if the epoch is stale. If `make_info` fails on one rank, all ranks raise that error."""
        own_error = None
        try:
            info = make_info()
        except ShoalError as error:
            own_error = error
            info = {"error": str(error)}
            # A rank's own error should not be hidden behind a long wait for the others.
            self._deadline = min(self._deadline, time.monotonic() + 10)
        info.update(fields, nonce=self._nonce, size=len(self._global_ranks))
        self._store.set(self._key(self._rank), json.dumps(info).encode())
        try:
            infos = self._publish_table() if self._rank == 0 else self._await_table()
        except ShoalError as error:
            raise own_error or error from None
        if infos is None or (self._rank < len(infos) and infos[self._rank]["nonce"] != self._nonce):
            return None
        if own_error:
            raise own_error
        self._check(infos)
        return infos

    def _publish_table(self) -> list[RankInfo]:
        keys = [self._key(rank) for rank in range(len(self._global_ranks))]
        for _ in attempts(self._deadline):
            if posted := self._store.read_all(keys):
                table = b"[" + b",".join(posted) + b"]"
                self._store.set(self._key("table"), zlib.compress(table))
                return list(json.loads(table))
        raise self._timed_out(self._missing_ranks())

    def _await_table(self) -> list[RankInfo] | None:
        for _ in attempts(self._deadline):
            if table := self._store.read(self._key("table")):
                return list(json.loads(zlib.decompress(table)))
            if self._current_epoch() != self.epoch and not self._store.read(self._key("table")):
                return None
        raise self._timed_out(self._missing_ranks())

    def _check(self, infos: list[RankInfo]) -> None:
        for rank, info in enumerate(infos):
            who = f"rank {self._global_ranks[rank] if rank < len(self._global_ranks) else rank}"
            if info["size"] != len(self._global_ranks):
                raise MismatchError(
                    f'ranks disagree on the size of group "{self._name}": {who} says {info["size"]}, '
                    f"and rank {self._global_ranks[self._rank]} says {len(self._global_ranks)}"
                )
            if "error" in info:
                raise UsageError(f'{who} could not join group "{self._name}": {info["error"]}')

    def _missing_ranks(self) -> list[int]:
        ranks = range(min(len(self._global_ranks), _MAX_RANKS_TO_LOOK_UP))
        return [rank for rank in ranks if self._store.read(self._key(rank)) is None] or [0]

    def _timed_out(self, missing: list[int]) -> WaitTimeoutError:
        return WaitTimeoutError(
            f"rank {self._global_ranks[self._rank]} hit its {self._timeout:g} s timeout in set-up on group "
            f'"{self._name}": {format_ranks(self._global_ranks[rank] for rank in missing)} did not join'
        )
