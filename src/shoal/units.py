"""Parses and formats sizes, times and lists of ranks. This module is private."""

import re
from collections.abc import Iterable
from decimal import Decimal
from itertools import groupby

from shoal._names import quoted
from shoal.errors import UsageError

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB
_SIZE = re.compile(
    r"(\d{1,20}\.?\d{0,20}|\.\d{1,20})(e[+-]?\d{1,2})?\s*(?:([kmgt])i?)?\s*(?:b|bytes?)?", re.ASCII
)


def parse_size(text: object, where: str = "") -> int:
    """Returns bytes. K, KB and KiB are all 1024, as in nccl-tests and DLComm."""
    match = _SIZE.fullmatch(str(text).strip().lower().replace("_", ""))
    if not match:
        comma = ", with a point for decimals and no commas" if "," in str(text) else ""
        problem = f"{quoted(text)} is not a size; write one like 4096, 100KB or 1.5GiB{comma}"
        raise UsageError(f"{where}: {problem}" if where else problem)
    number, exponent, prefix = match.groups()
    return int(Decimal(number + (exponent or "")) * KIB ** " kmgt".index(prefix or " "))


def format_size(nbytes: int) -> str:
    for unit, name in ((1024 * GIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if nbytes >= unit:
            return f"{nbytes / unit:.4g} {name}"
    return f"{nbytes} B"


def format_seconds(seconds: float) -> str:
    for unit, name in ((1.0, "s"), (1e-3, "ms")):
        if seconds >= unit * 0.9995:
            return f"{seconds / unit:.{3 if seconds < 999 else 6}g} {name}"
    return f"{seconds * 1e6:.3g} us"


def format_ranks(ranks: Iterable[int]) -> str:
    """Returns text such as `rank 3` or `ranks 0-6, 9`."""
    ordered = sorted(ranks)
    parts: list[str] = []
    for _, pairs in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(parts)
