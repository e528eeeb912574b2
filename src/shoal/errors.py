"""Shoal's exceptions. After any of these but UsageError, a collective's group has failed on all its ranks."""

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
    """Nothing happened for too long. If the limit was that of one `wait(timeout)`, the call goes on."""


class AbortedError(ShoalError):
    """The group was aborted, interrupted or closed."""
