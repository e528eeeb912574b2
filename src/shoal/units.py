"""Sizes, times and rank lists as people read them."""

from collections.abc import Iterable
from itertools import groupby

KIB = 1024
MIB = 1024 * KIB


def format_size(nbytes: int) -> str:
    for unit, name in ((1024 * MIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if nbytes >= unit:
            return f"{nbytes / unit:.4g} {name}"
    return f"{nbytes} B"


def format_seconds(seconds: float) -> str:
    for unit, name in ((1.0, "s"), (1e-3, "ms")):
        if seconds >= unit * 0.9995:
            return f"{seconds / unit:.3g} {name}"
    return f"{seconds * 1e6:.3g} us"


def format_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-6, 9`."""
    ordered = sorted(ranks)
    parts: list[str] = []
    for _, pairs in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(parts)
