"""Reads DLComm's configs."""

from typing import TYPE_CHECKING

from shoal._lazy import lazy_exports

if TYPE_CHECKING:
    from shoal.bench.config._hydra import find_config
    from shoal.bench.config._plan import plan_config
else:
    __getattr__ = lazy_exports(__name__)
