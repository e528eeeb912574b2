"""The latency model in charts: its points, its curves and their 80% bands."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from shoal.errors import UsageError
from shoal.predict import Estimate, LatencyModel, Point
from shoal.report._charts import COLOURS, Figure, axis_of, figure_of, size_axis, time_axis
from shoal.report._prediction import interval
from shoal.report._tables import seconds
from shoal.units import format_size

_MAX_CURVES, _FEWEST_SIZES = 8, 3
_LEGEND = {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom"}


def _traces(
    name: str, style: int, x: Sequence[int], estimate: Estimate, points: list[tuple[int, float]]
) -> list[Any]:
    colour, low, high = COLOURS[style % len(COLOURS)], estimate.low.tolist(), estimate.high.tolist()
    common = {"type": "scatter", "legendgroup": name, "showlegend": False}
    band = {
        "x": [*x, *x[::-1]],
        "y": high + low[::-1],
        "fill": "toself",
        "fillcolor": colour,
        "opacity": 0.18,
    }
    texts = [
        f"{seconds(time)} ({interval(least, most)}), {basis}"
        for time, least, most, basis in zip(estimate.seconds.tolist(), low, high, estimate.basis, strict=True)
    ]
    line = {
        "x": list(x),
        "y": estimate.seconds.tolist(),
        "text": texts,
        "line": {"color": colour, "width": 1.5},
    }
    dots = {
        "x": [at for at, _ in points],
        "y": [time for _, time in points],
        "marker": {"color": colour, "size": 5},
    }
    return [
        common | band | {"mode": "none", "hoverinfo": "skip"},
        common | line | {"mode": "lines", "name": name, "showlegend": True, "hoverinfo": "text+name"},
        common
        | dots
        | {
            "mode": "markers",
            "text": [f"measured: {seconds(time)}" for _, time in points],
            "hoverinfo": "text",
        },
    ]


def _figure(title: str, traces: list[Any], xaxis: dict[str, Any]) -> Figure | None:
    times = [time for trace in traces for time in trace["y"]]
    return (
        figure_of(title, traces, 440, xaxis=xaxis, yaxis=time_axis(times), legend=_LEGEND, showlegend=True)
        if times
        else None
    )


def _by_size(model: LatencyModel, points: list[Point]) -> Figure | None:
    by_layout = defaultdict(list)
    for point in points:
        by_layout[point.ranks, point.nodes or 0].append(point)
    least, most = min(point.size_bytes for point in points), 16 * max(point.size_bytes for point in points)
    traces, layouts = [], sorted(by_layout)
    for style, (ranks, nodes) in enumerate(layouts[:: -(-len(layouts) // _MAX_CURVES)]):
        own, name = by_layout[ranks, nodes], f"{ranks} ranks" + f" on {nodes} nodes" * (nodes > 1)
        sizes = sorted({round(size) for size in np.geomspace(float(least), float(most), 60).tolist()})
        with suppress(UsageError):
            estimate = model.estimate(
                own[0].operation, sizes, ranks, own[0].ranks_per_node, dtype=own[0].known_dtype
            )
            traces += _traces(
                name, style, sizes, estimate, [(point.size_bytes, point.seconds) for point in own]
            )
    return _figure("Time by size, with 80% bands", traces, size_axis([least, most]))


def _by_ranks(model: LatencyModel, points: list[Point]) -> Figure | None:
    """As far as the model can answer, up to four times the measured ranks."""
    operation, dtype, most = points[0].operation, points[0].known_dtype, max(point.ranks for point in points)
    counts = []
    for count in sorted(
        {*(point.ranks for point in points), *np.geomspace(2, 4 * most, 30).round().astype(int).tolist()}
    ):
        with suppress(UsageError):
            model.estimate(operation, 1, count, dtype=dtype)
            counts.append(count)
    node = model._largest_node  # The curves are those of full nodes, so other layouts would not lie on them.
    full = [point for point in points if point.nodes in (None, -(-point.ranks // node))]
    widest = sorted({point.size_bytes for point in points if point.ranks == most})
    traces = []
    for style, size in enumerate(
        dict.fromkeys(widest[index] for index in (0, 2 * len(widest) // 3, -1)) if counts else ()
    ):
        near = [(point.ranks, point.seconds) for point in full if abs(point.size_bytes - size) <= size / 50]
        traces += _traces(
            format_size(size), style, counts, model.estimate(operation, size, counts, dtype=dtype), near
        )
    ticks = [1 << power for power in range(1, (4 * most).bit_length())]
    return _figure("Scaling with ranks", traces, axis_of("ranks", type="log", tickvals=ticks))


def model_charts(model: LatencyModel, points: Sequence[Point]) -> Iterator[tuple[str, list[Figure | None]]]:
    """For each operation, in its commonest dtype. The `points` need not be the model's own."""
    kinds: dict[str, dict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))
    for point in points:
        if 0 < point.size_bytes < 1 << 50:
            kinds[point.operation][point.dtype].append(point)
    for operation, by_dtype in kinds.items():
        own = max(by_dtype.values(), key=len)
        if len({point.size_bytes for point in own}) >= _FEWEST_SIZES and any(
            figures := [_by_size(model, own), _by_ranks(model, own)]
        ):
            yield f"{operation}, {own[0].dtype}", figures
