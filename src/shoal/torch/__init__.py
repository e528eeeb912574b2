"""The torch.distributed backend. Importing this registers it, as `import torch` normally does."""

# First, because it runs the hook, which imports from this package.
import torch  # noqa: F401

from shoal.torch._patches import install

install()
