"""NIXL's exceptions. Each is also one of Shoal's."""

from shoal.errors import PeerError, ShoalError, UsageError


class nixlInvalidParamError(UsageError):
    """A bad argument, or lists that do not pair up."""


class nixlNotFoundError(UsageError):
    """An unknown agent, or memory that is not registered."""


class nixlMismatchError(UsageError):
    """Damaged metadata or descriptors."""


class nixlNotPostedError(UsageError):
    """The handle has not been given to transfer()."""


class nixlRepostActiveError(UsageError):
    """The handle's last transfer has not ended."""


class nixlNotSupportedError(UsageError):
    """Storage, etcd and memory views."""


class nixlRemoteDisconnectError(PeerError):
    """The remote agent cannot be reached."""


class nixlCancelledError(ShoalError):
    """The transfer's remote agent was removed."""


class nixlBackendError(ShoalError):
    """A transfer has failed for any other reason."""


# Programs may name these, but they are never raised.


class nixlNoTelemetryError(ShoalError):
    pass


class nixlNotAllowedError(ShoalError):
    pass


class nixlUnknownError(ShoalError):
    pass
