"""NIXL's Python API for DRAM and VRAM, on `shoal.p2p.Agent`."""

from shoal.compat.nixl._agent import nixl_agent
from shoal.compat.nixl._config import DEFAULT_COMM_PORT, nixl_agent_config, nixl_thread_sync_t
from shoal.compat.nixl._descriptors import DRAM_SEG, VRAM_SEG, nixlRegDList, nixlXferDList
from shoal.compat.nixl._errors import (
    nixlBackendError,
    nixlCancelledError,
    nixlInvalidParamError,
    nixlMismatchError,
    nixlNotAllowedError,
    nixlNoTelemetryError,
    nixlNotFoundError,
    nixlNotPostedError,
    nixlNotSupportedError,
    nixlRemoteDisconnectError,
    nixlRepostActiveError,
    nixlUnknownError,
)
from shoal.compat.nixl._handles import (
    nixl_backend_handle,
    nixl_prepped_dlist_handle,
    nixl_xfer_handle,
    nixlXferTelemetry,
)

__all__ = [
    "DEFAULT_COMM_PORT",
    "DRAM_SEG",
    "VRAM_SEG",
    "nixlBackendError",
    "nixlCancelledError",
    "nixlInvalidParamError",
    "nixlMismatchError",
    "nixlNoTelemetryError",
    "nixlNotAllowedError",
    "nixlNotFoundError",
    "nixlNotPostedError",
    "nixlNotSupportedError",
    "nixlRegDList",
    "nixlRemoteDisconnectError",
    "nixlRepostActiveError",
    "nixlUnknownError",
    "nixlXferDList",
    "nixlXferTelemetry",
    "nixl_agent",
    "nixl_agent_config",
    "nixl_backend_handle",
    "nixl_prepped_dlist_handle",
    "nixl_thread_sync_t",
    "nixl_xfer_handle",
]
