"""What the torch backend and the transfers share on a GPU: streams, and the direct path's Triton kernels.

_exchange.py is the kernel of all collectives, and _blocks.py that of scattered transfers. experts/ has those of
shoal.ep. Only _compile.py imports them, and with them Triton. native/device/ loads and launches the binaries.
"""

from typing import TYPE_CHECKING

from shoal._lazy import lazy_exports

if TYPE_CHECKING:
    from shoal.device._arenas import Arenas
    from shoal.device._kernels import load_copy_blocks, load_exchange, load_expert_kernel
    from shoal.device._streams import (
        copy_stream,
        current_stream,
        finish_all_work,
        finish_queued_work,
        has_streams,
        is_capturing,
        is_gpu,
        keep_until_done,
        native_device,
        torch_stream,
        using_stream,
        vendor,
    )
else:
    __getattr__ = lazy_exports(__name__)
