"""The hook that `import torch` runs. It must be quick, and must never make that import fail."""

import warnings


def register() -> None:
    try:
        from shoal.torch._patches import install

        install()
    except Exception as error:
        warnings.warn(
            f"Shoal could not register with torch.distributed, so it is not used: {error}", stacklevel=1
        )
