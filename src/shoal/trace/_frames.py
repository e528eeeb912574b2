"""Tells the stack frames of the user's code from those of libraries."""

import os
import re
from functools import lru_cache

_LIBRARY = re.compile(
    r"/(site|dist)-packages/|/lib(64)?/python\d[\d.]*t?/|^<(frozen|eval_with_key)|/torchinductor_|^torch/"
)
_SHOAL_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep

Frame = tuple[str, int, str]  # file, line, function


@lru_cache(maxsize=1 << 16)
def is_library(file: str) -> bool:
    return file.startswith(_SHOAL_FOLDER) or bool(_LIBRARY.search(file))


def users_frame(frames: list[Frame]) -> Frame | None:
    """Returns the innermost frame of the user's code. `frames` has the innermost first."""
    return next((frame for frame in frames if not is_library(frame[0])), None)
