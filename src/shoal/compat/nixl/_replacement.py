"""What the name `nixl` means under SHOAL_REPLACE. Unlike in shoal.compat.nixl, a failed transfer raises."""

from contextlib import suppress

from shoal.compat import nixl as compat
from shoal.compat.nixl import *  # noqa: F403
from shoal.compat.nixl._errors import nixlBackendError, nixlCancelledError, nixlRemoteDisconnectError
from shoal.compat.nixl._handles import nixl_xfer_handle
from shoal.errors import AbortedError, PeerError, UsageError

__all__ = compat.__all__


class nixl_agent(compat.nixl_agent):  # type: ignore[no-redef]
    def transfer(self, handle: nixl_xfer_handle, notif_msg: str | bytes = b"") -> str:
        return self._raising(super().transfer(handle, notif_msg), handle)

    def check_xfer_state(self, handle: nixl_xfer_handle) -> str:
        return self._raising(super().check_xfer_state(handle), handle)

    def _raising(self, state: str, handle: nixl_xfer_handle) -> str:
        if state != "ERR":
            return state
        if isinstance(error := handle.error, PeerError):
            # NIXL forgets a lost agent, which programs learn from check_remote_metadata.
            with suppress(UsageError):  # It has been removed or replaced already.
                self.agent.remove_peer(handle._peer)
            raise nixlRemoteDisconnectError(str(error))
        raise (nixlCancelledError if isinstance(error, AbortedError) else nixlBackendError)(str(error))
