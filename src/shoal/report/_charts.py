"""The charts of benchmark results."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import NamedTuple

from shoal.ops import bus_bandwidth
from shoal.report import _plotly as plot
from shoal.report._plotly import COLOURS, Json
from shoal.report._tables import group_label, operation_label, seconds
from shoal.results import GOOD, Link, Measurement, Results, Scan, Step
from shoal.units import format_size

_DASHES = ("solid", "dash", "dot", "dashdot")
_MAX_HEATMAP_ROWS = 80
_MAX_HEATMAP_RANKS = 256


class _Series(NamedTuple):
    """The measurements that agree in these fields form one curve."""

    backend: str
    source: str
    task: str
    framework: str
    device: str
    dtype: str
    group: str
    variant: str

    def name(self, fields: Iterable[str]) -> str:
        return ", ".join(filter(None, (getattr(self, field) for field in fields)))


def _by_operation(runs: Sequence[Results]) -> dict[str, dict[_Series, list[Measurement]]]:
    found: dict[str, dict[_Series, list[Measurement]]] = defaultdict(lambda: defaultdict(list))
    for results in runs:
        for row in results.measurements:
            if row.status in GOOD and row.bus_bytes_per_second:
                task = row.task if row.layout == row.task or row.variant else ""
                settings = row.framework, row.device, row.dtype, group_label(row), row.variant
                found[operation_label(row)][_Series(row.backend, results.source, task, *settings)].append(row)
    return found


def _legend_names(curves: list[_Series]) -> tuple[list[str], str]:
    """Returns a name for each curve, made of the fields that differ, and a text with the fields they share."""
    fields = _Series._fields
    varying = ["backend", *(name for name in fields[1:] if len({getattr(each, name) for each in curves}) > 1)]
    # The file's name is usually enough to tell frameworks and devices apart.
    names = [each.name(name for name in varying if name not in ("framework", "device")) for each in curves]
    if len(set(names)) < len(names):
        names = [each.name(varying) for each in curves]
    return names, curves[0].name(name for name in fields if name not in varying)


def _latency_and_bandwidth(name: str, rows: list[Measurement], style: int) -> tuple[Json, Json]:
    by_size = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.size_bytes):
        by_size[row.size_bytes].append(row.time_seconds or 0)
    times = {size: median(repeats) for size, repeats in by_size.items()}
    rates = {size: bus_bandwidth(rows[0].operation, size, rows[0].ranks, times[size]) / 1e9 for size in times}
    texts = [f"{format_size(size)}: {seconds(times[size])}, {rates[size]:.4g} GB/s" for size in times]
    line = {"color": COLOURS[style % len(COLOURS)], "dash": _DASHES[style // len(COLOURS) % len(_DASHES)]}
    latency = plot.scatter("lines+markers", list(times), list(times.values()), line=line, text=texts)
    latency |= {"name": plot.label(name), "hoverinfo": "text+name", "hoverlabel": {"namelength": -1}}
    return latency, latency | {"y": list(rates.values())}


def operation_charts(runs: Sequence[Results]) -> Iterator[tuple[str, str, list[Json]]]:
    """Yields each operation's name, the settings that its curves share, and charts of latency and bandwidth."""
    styles: dict[_Series, int] = {}  # A series has the same colour in every chart.
    for operation, by_series in _by_operation(runs).items():
        names, shared = _legend_names(list(by_series))
        curves = [
            _latency_and_bandwidth(name, rows, styles.setdefault(series, len(styles)))
            for name, (series, rows) in zip(names, by_series.items(), strict=True)
        ]
        rows = [row for rows in by_series.values() for row in rows]
        height, sizes = 400 + 19 * min(len(curves), 16), plot.size_axis([row.size_bytes for row in rows])
        layout = {"xaxis": sizes, "legend": plot.LEGEND_BELOW | {"maxheight": 0.45}, "showlegend": True}
        times = plot.time_axis([row.time_seconds or 0 for row in rows])
        rates = plot.axis("GB/s", rangemode="tozero")
        latency = plot.figure("Latency", [pair[0] for pair in curves], height, yaxis=times, **layout)
        bandwidth = plot.figure("Bus bandwidth", [pair[1] for pair in curves], height, yaxis=rates, **layout)
        yield operation, shared, [latency, bandwidth]


def _rank_axis(ranks: int) -> Json:
    return plot.axis("rank", showgrid=False, zeroline=False, **({"dtick": 1} if ranks <= 32 else {}))


def rank_heatmaps(results: Results) -> Iterator[Json]:
    """Shows each rank's time relative to the median rank's, so that a straggler appears as a stripe."""
    by_backend = defaultdict(list)
    for row in results.measurements:
        if row.timing and any(row.timing.by_rank_seconds):
            name = f"{row.task} {operation_label(row)} {row.dtype} {format_size(row.size_bytes)}".strip()
            by_backend[row.backend].append((plot.label(name), row.timing))
    for backend, rows in by_backend.items():
        rows = rows[:: math.ceil(len(rows) / _MAX_HEATMAP_ROWS)]
        width, bins = rows[0][1].ranks_per_bin, len(rows[0][1].by_rank_seconds)
        slowdowns, texts, who = [], [], "rank" if width == 1 else "ranks from"
        for name, timing in rows:
            times = timing.by_rank_seconds
            middle = median(filter(None, times))
            slowdowns.append([time and time / middle for time in times])
            texts.append([f"{name}<br>{who} {at * width}: {seconds(time)}" for at, time in enumerate(times)])
        names = plot.axis(tickvals=list(range(len(rows))), ticktext=[name for name, _ in rows])
        names |= {"autorange": "reversed", "showgrid": False, "zeroline": False}
        trace = plot.heatmap(slowdowns, texts, "x the<br>median rank", x0=0, dx=width, xgap=int(bins <= 64))
        height, ranks = 170 + 18 * len(rows), _rank_axis(bins * width)
        yield plot.figure(f"Time by rank: {backend}", [trace], height, xaxis=ranks, yaxis=names)


def _link_text(link: Link | None) -> str:
    return f"ranks {link.ranks[0]} and {link.ranks[1]}: {seconds(link.time_seconds)}" if link else ""


def pair_heatmap(scan: Scan) -> Json | None:
    if not (links := {pair: link for link in scan.links for pair in (link.ranks, link.ranks[::-1])}):
        return None
    ranks, axis = range(min(scan.ranks, _MAX_HEATMAP_RANKS)), _rank_axis(scan.ranks)
    cells = [[links.get((one, other)) for other in ranks] for one in ranks]
    slowdowns = [[link.slowdown if link else None for link in row] for row in cells]
    texts = [list(map(_link_text, row)) for row in cells]
    trace = plot.heatmap(slowdowns, texts, "x the<br>typical link", xgap=1)
    downwards = axis | {"autorange": "reversed"}
    return plot.figure(f"Time by pair: {scan.backend}", [trace], 460, xaxis=axis, yaxis=downwards)


def step_bars(steps: Sequence[Step]) -> Json | None:
    """Splits each step's time into compute and the exposed communication of each group."""
    if not (timed := [step for step in steps if step.groups]):
        return None
    parts: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(timed))
    for index, step in enumerate(timed):
        if step.compute_in_step_seconds:
            parts["compute"][index] = step.compute_in_step_seconds * 1e3
        for cost in step.groups:
            parts[f"{cost.group}, exposed"][index] = cost.exposed_seconds * 1e3
    backends, traces = [step.backend for step in timed], []
    for index, (part, times) in enumerate(parts.items()):
        colour = COLOURS[-1 if part == "compute" else index % (len(COLOURS) - 1)]  # Grey is kept for compute.
        traces.append(plot.bars(part, backends, times, colour))
    title = "Parts of a step, each on its slowest rank"
    return plot.stacked_bars(title, traces, 190 + 40 * len(timed), "milliseconds")
