"""Plotly figures, as plain data."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from statistics import median
from typing import Any, NamedTuple

from shoal.ops import bus_bandwidth
from shoal.report._tables import group_label, operation_label, seconds
from shoal.results import GOOD, Measurement, Results, Scan, Step
from shoal.units import format_size

Figure = dict[str, Any]
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f5fbf", "#666666")
_DASHES = ("solid", "dash", "dot", "dashdot")
_HEAT = [[0, "#f4f7fb"], [0.35, "#fdd49e"], [0.7, "#ef6548"], [1, "#7f0000"]]
_MAX_HEAT_ROWS = 80
_MAX_RANKS_IN_A_MATRIX = 256


def _text(text: str) -> str:
    """Plotly reads tags in labels."""
    return escape(text, quote=False)


def figure_of(title: str, traces: list[dict[str, Any]], height: int, **layout: Any) -> Figure:
    margin = {"l": 60, "r": 20, "t": 40, "b": 50}
    title_block = {"text": _text(title), "font": {"size": 14}, "x": 0, "xref": "container", "pad": {"l": 8}}
    return {"data": traces, "layout": {"title": title_block, "height": height, "margin": margin, **layout}}


def axis_of(title: str, **more: Any) -> dict[str, Any]:
    return {"title": {"text": title}, "automargin": True, **more}


def size_axis(sizes: Sequence[int]) -> dict[str, Any]:
    first, last = min(sizes).bit_length() - 1, max(sizes).bit_length()
    ticks = [1 << power for power in range(first, last + 1, max((last - first) // 7, 1))]
    return axis_of("size", type="log", tickvals=ticks, ticktext=list(map(format_size, ticks)))


def time_axis(times: Sequence[float]) -> dict[str, Any]:
    low, high = math.floor(math.log10(min(times))), math.ceil(math.log10(max(times)) + 1e-9)
    ticks = [
        step * 10.0**power
        for power in range(low, high + 1)
        for step in ((1, 2, 5) if high - low < 4 else (1,))
    ]
    narrow = {"range": [low, high]} if high - low < 3 else {}
    return axis_of("", type="log", tickvals=ticks, ticktext=list(map(seconds, ticks)), **narrow)


class _Series(NamedTuple):
    backend: str
    source: str
    task: str
    framework: str
    device: str
    dtype: str
    group: str
    variant: str


def _by_operation(runs: Sequence[Results]) -> dict[str, dict[_Series, list[Measurement]]]:
    found: dict[str, dict[_Series, list[Measurement]]] = defaultdict(lambda: defaultdict(list))
    for results in runs:
        for row in results.measurements:
            if row.status in GOOD and row.bus_bytes_per_second:
                task = row.task if row.layout == row.task or row.variant else ""
                series = _Series(
                    row.backend,
                    results.source,
                    task,
                    row.framework,
                    row.device,
                    row.dtype,
                    group_label(row),
                    row.variant,
                )
                found[operation_label(row)][series].append(row)
    return found


def _names(all_series: list[_Series]) -> tuple[list[str], str]:
    """What tells each apart, and what they have in common."""
    values = {field: {getattr(series, field) for series in all_series} for field in _Series._fields}
    telling = [field for field in _Series._fields if len(values[field]) > 1 or field == "backend"]

    def names(fields: list[str]) -> list[str]:
        return [
            ", ".join(filter(None, (getattr(series, field) for field in fields))) for series in all_series
        ]

    # A file mostly implies its framework and device.
    short = names([field for field in telling if field not in ("framework", "device")])
    common = ", ".join(
        filter(None, (getattr(all_series[0], field) for field in _Series._fields if field not in telling))
    )
    return short if len(set(short)) == len(short) else names(telling), common


def _curve(name: str, rows: list[Measurement], style: int, of_time: bool) -> dict[str, Any]:
    by_size = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.size_bytes):
        by_size[row.size_bytes].append(row)
    times = [median(row.time_seconds or 0 for row in same) for same in by_size.values()]
    rates = [
        bus_bandwidth(rows[0].operation, size, rows[0].ranks, time) / 1e9
        for size, time in zip(by_size, times, strict=True)
    ]
    return {
        "type": "scatter",
        "mode": "lines+markers",
        "name": _text(name),
        "x": list(by_size),
        "y": times if of_time else rates,
        "text": [
            f"{format_size(size)}: {seconds(time)}, {rate:.4g} GB/s"
            for size, time, rate in zip(by_size, times, rates, strict=True)
        ],
        "hoverinfo": "text+name",
        "hoverlabel": {"namelength": -1},
        "line": {
            "color": COLOURS[style % len(COLOURS)],
            "dash": _DASHES[style // len(COLOURS) % len(_DASHES)],
        },
    }


def curves(runs: Sequence[Results]) -> Iterator[tuple[str, str, list[Figure]]]:
    """Each operation, what its series share, and its latency and bandwidth. A series keeps its colour."""
    styles: dict[_Series, int] = {}
    legend = {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom", "maxheight": 0.45}
    for operation, by_series in _by_operation(runs).items():
        names, common = _names(list(by_series))
        everything = [row for rows in by_series.values() for row in rows]
        axes = {
            "Latency": time_axis([row.time_seconds or 0 for row in everything]),
            "Bus bandwidth": axis_of("GB/s", rangemode="tozero"),
        }
        layout = {
            "xaxis": size_axis([row.size_bytes for row in everything]),
            "legend": legend,
            "showlegend": True,
        }
        figures = []
        for title, axis in axes.items():
            traces = [
                _curve(name, rows, styles.setdefault(series, len(styles)), title == "Latency")
                for name, (series, rows) in zip(names, by_series.items(), strict=True)
            ]
            figures.append(figure_of(title, traces, 400 + 19 * min(len(traces), 16), yaxis=axis, **layout))
        yield operation, common, figures


def _heat(z: list[list[float | None]], text: list[list[str]], title: str, **more: Any) -> dict[str, Any]:
    most = max((value for row in z for value in row if value), default=1)
    colours = {
        "colorscale": _HEAT,
        "zmin": 1,
        "zmax": min(max(most, 2), 4),
        "colorbar": {"title": {"text": title}, "thickness": 14},
    }
    return {
        "type": "heatmap",
        "z": z,
        "text": text,
        "hoverinfo": "text",
        "hoverongaps": False,
        **colours,
        **more,
    }


def _rank_axis(ranks: int) -> dict[str, Any]:
    return axis_of("rank", showgrid=False, zeroline=False, **({"dtick": 1} if ranks <= 32 else {}))


def rank_maps(results: Results) -> Iterator[Figure]:
    """Each rank's own time against the middle rank's, so that a slow one shows as a stripe."""
    by_backend = defaultdict(list)
    for row in results.measurements:
        if row.timing and any(row.timing.by_rank_seconds):
            label = f"{row.task} {operation_label(row)} {row.dtype} {format_size(row.size_bytes)}".strip()
            by_backend[row.backend].append((_text(label), row.timing))
    for backend, rows in by_backend.items():
        rows = rows[:: -(-len(rows) // _MAX_HEAT_ROWS)]
        width, bins = rows[0][1].ranks_per_bin, len(rows[0][1].by_rank_seconds)
        z, text = [], []
        for label, timing in rows:
            middle = median(filter(None, timing.by_rank_seconds))
            z.append([time and time / middle for time in timing.by_rank_seconds])
            whom = [
                f"rank {index}" if width == 1 else f"ranks from {index * width}"
                for index in range(len(z[-1]))
            ]
            text.append(
                [
                    f"{label}<br>{ranks}: {seconds(time)}"
                    for ranks, time in zip(whom, timing.by_rank_seconds, strict=True)
                ]
            )
        labels = axis_of(
            "",
            tickvals=list(range(len(rows))),
            ticktext=[label for label, _ in rows],
            autorange="reversed",
            showgrid=False,
            zeroline=False,
        )
        trace = _heat(z, text, "x the<br>middle rank", x0=0, dx=width, xgap=int(bins <= 64), ygap=1)
        yield figure_of(
            f"Time by rank: {backend}",
            [trace],
            170 + 18 * len(rows),
            xaxis=_rank_axis(bins * width),
            yaxis=labels,
        )


def pair_map(scan: Scan) -> Figure | None:
    ranks = range(min(scan.ranks, _MAX_RANKS_IN_A_MATRIX))
    links = {pair: link for link in scan.links for pair in (link.ranks, link.ranks[::-1])}
    if not links:
        return None
    cells = [[links.get((one, other)) for other in ranks] for one in ranks]
    z = [[link.slowdown if link else None for link in row] for row in cells]
    text = [
        [
            f"ranks {link.ranks[0]} and {link.ranks[1]}: {seconds(link.time_seconds)}" if link else ""
            for link in row
        ]
        for row in cells
    ]
    axis = _rank_axis(scan.ranks)
    return figure_of(
        f"Time by pair: {scan.backend}",
        [_heat(z, text, "x the<br>usual link", xgap=1, ygap=1)],
        460,
        xaxis=axis,
        yaxis=axis | {"autorange": "reversed"},
    )


def step_bars(steps: Sequence[Step]) -> Figure | None:
    """Where a step's time goes."""
    timed = [step for step in steps if step.groups]
    if not timed:
        return None
    parts: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(timed))
    for index, step in enumerate(timed):
        if step.compute_in_step_seconds:
            parts["compute"][index] = step.compute_in_step_seconds
        for cost in step.groups:
            parts[f"{cost.group}, exposed"][index] = cost.exposed_seconds
    names = [_text(step.backend) for step in timed]
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": _text(part),
            "y": names,
            "x": [time * 1e3 for time in times],
            "marker": {"color": COLOURS[-1 if part == "compute" else index % 7]},
        }
        for index, (part, times) in enumerate(parts.items())
    ]
    yaxis = axis_of("", autorange="reversed", type="category")
    return figure_of(
        "The parts of a step, each on the rank where it is largest",
        traces,
        190 + 40 * len(timed),
        barmode="stack",
        xaxis=axis_of("milliseconds"),
        yaxis=yaxis,
        showlegend=True,
    )
