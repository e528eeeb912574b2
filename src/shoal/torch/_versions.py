"""The version of torch, and the error for a torch that has changed something that Shoal needs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shoal import __version__
from shoal.errors import ShoalError

TORCH = tuple(int(part) for part in re.findall(r"\d+", torch.__version__)[:2])
# Before 2.14, a backend had to be written in C++.
HAS_PYTHON_BACKENDS = TORCH >= (2, 14)
NEWEST_TESTED = 2, 16


def unsupported(cause: object) -> ShoalError:
    return ShoalError(
        f"Shoal {__version__} does not work with torch {torch.__version__}: {cause}. "
        f"Upgrade Shoal, or install torch 2.11 to {NEWEST_TESTED[0]}.{NEWEST_TESTED[1]}"
    )


@contextmanager
def relying_on_torch() -> Iterator[None]:
    """Reports these errors as an unsupported torch. Use it only around code that takes no input from users."""
    try:
        yield
    except (AttributeError, ImportError, KeyError, TypeError) as error:
        raise unsupported(f"{type(error).__name__}: {error}") from error
