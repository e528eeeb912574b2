"""The options of NIXL's agent."""

from collections.abc import Sequence
from enum import Enum

DEFAULT_COMM_PORT = 8888


class nixl_thread_sync_t(Enum):
    """Accepted and ignored: any thread may use an agent."""

    NIXL_THREAD_SYNC_NONE = 0
    NIXL_THREAD_SYNC_STRICT = 1
    NIXL_THREAD_SYNC_RW = 2
    NIXL_THREAD_SYNC_DEFAULT = NIXL_THREAD_SYNC_NONE


class nixl_agent_config:
    """Progress threads and telemetry are always on, since they cost nothing while idle."""

    def __init__(
        self,
        enable_prog_thread: bool = True,
        enable_listen_thread: bool = False,
        listen_port: int = DEFAULT_COMM_PORT,
        capture_telemetry: bool = False,
        num_threads: int = 0,
        backends: Sequence[str] = ("UCX",),
        sync_mode: nixl_thread_sync_t | None = None,
    ) -> None:
        self.enable_pthread, self.enable_listen = enable_prog_thread, enable_listen_thread
        self.port = listen_port
        self.capture_telemetry, self.num_threads = capture_telemetry, num_threads
        self.backends, self.sync_mode = list(backends), sync_mode
