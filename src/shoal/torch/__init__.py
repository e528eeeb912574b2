"""The torch.distributed backend. Importing this registers it, as `import torch` normally does."""

from datetime import timedelta

# First, because it runs the hook, which imports from this package.
import torch

from shoal.torch._registration import register
from shoal.torch._versions import relying_on_torch

__all__ = ["create_process_group"]


def create_process_group(
    store: "torch.distributed.Store",
    rank: int,
    size: int,
    *,
    timeout: timedelta = timedelta(minutes=30),
    name: str = "standalone",
) -> "torch.distributed.ProcessGroup":
    """A group of the `size` processes that call this with the same store and name. It needs no default group.

    It returns once all have come. End it with its `shutdown()`.
    """
    with relying_on_torch():
        from shoal.torch._creation import create_standalone_group
    return create_standalone_group(store, rank, size, timeout, name)


register()
