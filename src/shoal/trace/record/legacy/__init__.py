"""Records calls on torch 2.11 to 2.13, whose groups have no hooks. It can go when they do."""

from typing import TYPE_CHECKING

from shoal._lazy import lazy_exports

if TYPE_CHECKING:
    from shoal.trace.record.legacy._methods import trace_groups
else:
    __getattr__ = lazy_exports(__name__)
