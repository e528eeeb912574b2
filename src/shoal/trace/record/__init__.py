"""The recorder, which runs inside a traced job and writes the files that trace/_format.py describes.

_start sets it up when the process creates its first group. Calls then reach _recorder from _hooks (torch's
dispatcher), _fast_paths (Shoal's own), _waits and _groups, or on torch before 2.14 from legacy/. _threads adds the
order between threads, and _writer writes the events. _heartbeat and _children record stacks and exits.
"""

from typing import TYPE_CHECKING

from shoal._lazy import lazy_exports

if TYPE_CHECKING:
    from shoal.trace.record._children import note_exit, trace_child_exits
    from shoal.trace.record._start import create_group
else:
    __getattr__ = lazy_exports(__name__)
