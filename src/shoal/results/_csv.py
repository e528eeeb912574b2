"""Measurements as one flat table."""

import csv
import io
from collections.abc import Sequence

from shoal.results._model import Results

_OF_MEASUREMENT = (
    *(
        "task",
        "backend",
        "framework",
        "device",
        "operation",
        "reduction",
        "dtype",
        "size_bytes",
        "ranks",
        "nodes",
    ),
    *("groups", "layout", "variant", "algorithm", "status", "detail", "time_seconds", "in_place_seconds"),
    *("host_copy_seconds", "algorithm_bytes_per_second", "bus_bytes_per_second"),
)
_OF_TIMING = (
    "iterations",
    "min_seconds",
    "p99_seconds",
    "max_seconds",
    "mean_seconds",
    "spread",
    "straggler_rank",
    "straggler_host",
)


def as_text(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) or text[:1] in ("\t", "\r") else text


def format_csv(runs: Sequence[Results]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["source", *_OF_MEASUREMENT, *_OF_TIMING])
    for results in runs:
        for row in results.measurements:
            cells = [results.source, *(getattr(row, name) for name in _OF_MEASUREMENT)]
            cells += [getattr(row.timing, name, None) for name in _OF_TIMING]
            writer.writerow(as_text(cell) if isinstance(cell, str) else cell for cell in cells)
    return text.getvalue()
