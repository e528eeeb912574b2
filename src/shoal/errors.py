"""Shoal's exceptions. If a collective raises any but UsageError, its group has failed on all ranks."""

__all__ = ["AbortedError", "MismatchError", "PeerError", "ShoalError", "UsageError", "WaitTimeoutError"]


class ShoalError(RuntimeError):
    """The base of Shoal's errors."""


class UsageError(ShoalError, ValueError):
    """A bad argument or setting. Nothing was sent."""


class MismatchError(ShoalError):
    """Ranks made calls that do not fit together."""


class PeerError(ShoalError):
    """A rank that was needed has exited, or cannot be reached."""


class WaitTimeoutError(ShoalError):
    """A call made no progress for too long. If only a `wait(timeout)` ran out, the call continues."""


class AbortedError(ShoalError):
    """The group was aborted, interrupted or closed."""
