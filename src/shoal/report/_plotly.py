"""Builds Plotly figures as plain dictionaries. In Plotly, a "trace" is one curve, set of bars or heatmap."""

import math
from collections.abc import Sequence
from html import escape
from typing import Any

from shoal.units import format_seconds, format_size

Json = dict[str, Any]
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f5fbf", "#666666")
LEGEND_BELOW = {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom"}
_HEAT_COLOURS = [[0, "#f4f7fb"], [0.35, "#fdd49e"], [0.7, "#ef6548"], [1, "#7f0000"]]


def label(text: str) -> str:
    """Plotly interprets HTML tags in labels, so any text from a user's file must go through this."""
    return escape(text, quote=False)


def figure(title: str, traces: list[Json], height: int, **layout: Any) -> Json:
    margin = {"l": 60, "r": 20, "t": 40, "b": 50}
    heading = {"text": label(title), "font": {"size": 14}, "x": 0, "xref": "container", "pad": {"l": 8}}
    return {"data": traces, "layout": {"title": heading, "height": height, "margin": margin, **layout}}


def axis(title: str = "", /, **more: Any) -> Json:
    return {"title": {"text": title}, "automargin": True, **more}


def size_axis(sizes: Sequence[int]) -> Json:
    first, last = min(sizes).bit_length() - 1, max(sizes).bit_length()
    ticks = [1 << power for power in range(first, last + 1, max((last - first) // 7, 1))]
    return axis("size", type="log", tickvals=ticks, ticktext=list(map(format_size, ticks)))


def time_axis(times: Sequence[float]) -> Json:
    low, high = math.floor(math.log10(min(times))), math.ceil(math.log10(max(times)) + 1e-9)
    steps = (1, 2, 5) if high - low < 4 else (1,)
    ticks = [step * 10.0**power for power in range(low, high + 1) for step in steps]
    narrow = {"range": [low, high]} if high - low < 3 else {}
    return axis(type="log", tickvals=ticks, ticktext=list(map(format_seconds, ticks)), **narrow)


def scatter(mode: str, x: Sequence[float], y: Sequence[float], **more: Any) -> Json:
    return {"type": "scatter", "mode": mode, "x": x, "y": y, **more}


def bars(name: str, rows: Sequence[str], lengths: Sequence[float], colour: str) -> Json:
    style = {"type": "bar", "orientation": "h", "marker": {"color": colour}}
    return style | {"name": label(name), "y": list(map(label, rows)), "x": lengths}


def stacked_bars(title: str, traces: list[Json], height: int, unit: str) -> Json:
    rows = axis(autorange="reversed", type="category")
    return figure(title, traces, height, barmode="stack", xaxis=axis(unit), yaxis=rows, showlegend=True)


def heatmap(slowdowns: list[list[float | None]], texts: list[list[str]], legend: str, **more: Any) -> Json:
    highest = max((value for row in slowdowns for value in row if value), default=1)
    scale = {"colorscale": _HEAT_COLOURS, "zmin": 1, "zmax": min(max(highest, 2), 4)}
    hover = {"text": texts, "hoverinfo": "text", "hoverongaps": False}
    colorbar = {"title": {"text": legend}, "thickness": 14}
    return {"type": "heatmap", "z": slowdowns, "colorbar": colorbar, "ygap": 1, **scale, **hover, **more}
