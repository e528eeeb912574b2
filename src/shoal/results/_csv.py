"""Measurements as one flat table."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import Any

from shoal.results._model import Results, Scan, Step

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
    *(
        "groups",
        "layout",
        "variant",
        "barrier",
        "algorithm",
        "status",
        "detail",
        "time_seconds",
        "in_place_seconds",
    ),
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
_OF_OTHERS = ("calls", "alone_seconds", "serial_seconds", "exposed_seconds", "hidden_share", "slowdown")


def as_text(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) or text[:1] in ("\t", "\r") else text


def _rows(results: Results) -> Iterator[dict[str, Any]]:
    """A step has a row, and one for each of its groups. A scan has one for each link that it lists."""
    for outcome in results.outcomes():
        fields = outcome.model_dump()
        fields |= fields.get("timing") or {}
        if isinstance(outcome, Step):
            yield fields | {"operation": "step", "groups": None}
            named = {name: fields[name] for name in ("task", "backend", "device", "status")}
            yield from (
                named | cost.model_dump() | {"operation": "step", "layout": cost.group}
                for cost in outcome.groups
            )
        elif isinstance(outcome, Scan):
            for link in outcome.links or outcome.slow_links:
                yield (
                    fields
                    | link.model_dump()
                    | {"operation": "ping_pong", "ranks": 2, "layout": "ranks {} and {}".format(*link.ranks)}
                )
        else:
            yield fields


def format_csv(runs: Sequence[Results]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(
        text, ["source", *_OF_MEASUREMENT, *_OF_TIMING, *_OF_OTHERS], extrasaction="ignore"
    )
    writer.writeheader()
    for results in runs:
        for row in _rows(results):
            cells = row | {"source": results.source}
            writer.writerow(
                {name: as_text(cell) if isinstance(cell, str) else cell for name, cell in cells.items()}
            )
    return text.getvalue()
