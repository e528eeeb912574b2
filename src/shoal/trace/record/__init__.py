"""What runs inside a traced job."""

from typing import TYPE_CHECKING

from shoal._lazy import lazy_exports

if TYPE_CHECKING:
    from shoal.trace.record._children import follow_children, note_exit
    from shoal.trace.record._start import create_group
else:
    __getattr__ = lazy_exports(__name__)
