"""Tells the user's code from that of libraries."""

import os
import re
from functools import lru_cache

_LIBRARY = re.compile(
    r"/(site|dist)-packages/|/lib(64)?/python\d[\d.]*t?/|^<(frozen|eval_with_key)|/torchinductor_|^torch/"
)
_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep

Frame = tuple[str, int, str]  # file, line, function


@lru_cache(maxsize=1 << 16)
def is_library(file: str) -> bool:
    return file.startswith(_OWN) or bool(_LIBRARY.search(file))


def users_frame(frames: list[Frame]) -> Frame | None:
    """The innermost, which comes first."""
    return next((frame for frame in frames if not is_library(frame[0])), None)
