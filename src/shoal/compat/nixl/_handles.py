"""NIXL's handles for prepared descriptor lists and for transfers."""

import time
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from shoal.compat.nixl._errors import (
    nixlInvalidParamError,
    nixlNotFoundError,
    nixlNotPostedError,
    nixlRepostActiveError,
)
from shoal.compat.nixl._listener import log
from shoal.errors import AbortedError, MismatchError, PeerError, ShoalError, UsageError
from shoal.p2p import Agent, Blocks, Peer, StridedBlocks, Transfer, as_bytes

nixl_backend_handle = int


class nixlXferTelemetry(SimpleNamespace):
    """Times are in microseconds."""


class nixl_prepped_dlist_handle:
    __slots__ = ("_blocks", "_owner")

    def __init__(self, owner: Agent | Peer, blocks: Blocks | StridedBlocks) -> None:
        self._owner = owner
        self._blocks: Blocks | StridedBlocks | None = blocks

    def _take(self, indices: object) -> Blocks:
        if self._blocks is None:
            raise nixlInvalidParamError("this descriptor list has been released")
        return self._blocks[indices]  # type: ignore[index]

    def release(self) -> None:
        self._blocks = None


class nixl_xfer_handle:
    """`transfer()` may reuse a handle once its last transfer has ended. `error` holds the cause of an "ERR"."""

    __slots__ = ("_agent", "_is_write", "_message", "_peer", "_post_times", "_sides", "_transfer", "error")

    def __init__(
        self, agent: Agent, peer: Any, operation: str, local: Blocks, remote: Blocks, message: bytes | str
    ) -> None:
        if operation not in ("READ", "WRITE"):
            raise nixlInvalidParamError(f'an operation is "READ" or "WRITE", not {operation!r}')
        self._agent, self._peer, self._is_write = agent, peer, operation == "WRITE"
        self._message = self._checked_notification(message, local)
        agent._native.check(self._is_write, local._native, remote._native)
        self._sides: tuple[Blocks, Blocks] | None = local, remote
        self._transfer: Transfer | None = None
        self._post_times = 0.0, 0.0  # when the last `_post` began and ended
        self.error: ShoalError | None = None

    @staticmethod
    def _checked_notification(message: bytes | str, blocks: Blocks) -> bytes:
        if not message:
            return b""
        if not len(blocks):
            raise nixlInvalidParamError("a transfer of no descriptors cannot notify; use send_notif()")
        try:
            return as_bytes(message)
        except UsageError as error:
            raise nixlInvalidParamError(str(error)) from None

    def _post(self, message: bytes | str) -> str:
        if self._sides is None:
            raise nixlInvalidParamError("this transfer handle has been released")
        if self._transfer and not self._transfer.done():
            raise nixlRepostActiveError("the handle's last transfer has not ended")
        self._message, self.error = self._checked_notification(message, self._sides[0]) or self._message, None
        start = time.monotonic()
        self._transfer = None
        try:
            self._transfer = self._agent._start(self._is_write, *self._sides, self._message or None)
        except UsageError as error:
            # The lists were good when the handle was made, so the peer or the memory has gone since.
            raise nixlNotFoundError(str(error)) from None
        self._post_times = start, time.monotonic()
        return self._state()

    def _posted(self) -> Transfer:
        if self._transfer is None:
            raise nixlNotPostedError("the handle has been released, or not yet given to transfer()")
        return self._transfer

    def _state(self) -> str:
        job = self._posted()._job
        try:
            return "DONE" if job.wait(0.0) else "PROC"
        except ShoalError as error:
            if self.error is None:
                log.error("a transfer failed: %s", error)
            self.error = error.with_traceback(None)
            return "ERR"

    def _telemetry(self) -> nixlXferTelemetry:
        transfer, (start, posted) = self._posted(), self._post_times
        return nixlXferTelemetry(
            startTime=round(start * 1e6),
            postDuration=round((posted - start) * 1e6),
            xferDuration=round(max(transfer.seconds, posted - start) * 1e6),
            totalBytes=transfer.nbytes,
            descCount=transfer.merged_blocks,
        )

    def release(self) -> None:
        """Cancels a transfer under way, and waits until nothing touches its memory."""
        if self._transfer and not self._transfer.done():
            self._transfer.cancel()
            with suppress(AbortedError, MismatchError, PeerError):
                self._transfer.wait()
        self._sides = self._transfer = None
