"""NIXL's backends. Shoal accepts the names of those that move memory, but always chooses the link by itself."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from shoal._names import quoted
from shoal.compat.nixl._errors import nixlNotSupportedError
from shoal.compat.nixl._listener import log

_PLUGINS = ("UCX", "LIBFABRIC", "UCCL", "Mooncake")


class Backends:
    def __init__(self, names: Sequence[str]) -> None:
        self.plugin_list = list(_PLUGINS)
        self.backends: dict[str, int] = {}
        for name in names:
            if name in _PLUGINS:
                self.create_backend(name)
            else:
                log.warning("backend %s is left out: Shoal moves only DRAM and VRAM", quoted(name))

    def create_backend(self, backend: str, initParams: Mapping[str, str] | None = None) -> None:
        if backend not in _PLUGINS:
            raise nixlNotSupportedError(
                f"there is no backend {quoted(backend)}; Shoal stands in for {', '.join(_PLUGINS)}"
            )
        self.backends.setdefault(backend, len(self.backends) + 1)

    def get_plugin_list(self) -> list[str]:
        return self.plugin_list

    def get_plugin_mem_types(self, backend: str) -> list[str]:
        return ["DRAM_SEG", "VRAM_SEG"] if backend in _PLUGINS else []

    def get_backend_mem_types(self, backend: str) -> list[str]:
        return self.get_plugin_mem_types(backend) if backend in self.backends else []

    def get_plugin_params(self, backend: str) -> dict[str, str]:
        """There are no parameters, because Shoal's environment variables configure the links."""
        return {}

    get_backend_params = get_plugin_params

    def query_xfer_backend(self, handle: object) -> str:
        return next(iter(self.backends), _PLUGINS[0])

    def estimate_xfer_cost(self, req_handle: object) -> tuple[int, int, str]:
        """NIXL's answer for a backend that makes no estimate."""
        return 0, 0, "UNKNOWN"

    def query_memory(self, *arguments: Any, **options: Any) -> NoReturn:
        raise nixlNotSupportedError("query_memory is for storage, and Shoal moves only DRAM and VRAM")

    def prep_mem_view(self, *arguments: Any, **options: Any) -> NoReturn:
        raise nixlNotSupportedError(
            "memory views are for transfers that GPU kernels start, which Shoal does not have"
        )

    get_remote_descs = release_mem_view = prep_mem_view
