"""Results as a page with charts."""

import json
from collections.abc import Iterable, Iterator, Sequence
from html import escape

from shoal.predict import LatencyModel, Point, Topology, systems_in
from shoal.report._charts import Figure, curves, pair_map, rank_maps, step_bars
from shoal.report._model_charts import model_charts
from shoal.report._page import page, tag
from shoal.report._profile import profile_tables, site_bars, summary_lines
from shoal.report._tables import (
    Table,
    environment_facts,
    measurement_tables,
    path_tables,
    problems,
    scan_table,
    setup_line,
    step_table,
)
from shoal.results import Results
from shoal.trace import Profile

_BAD = ("WRONG", "FAILED", "SKIPPED", "SLOW")


def _table(table: Table) -> Iterator[str]:
    def row(name: str, cells: list[str]) -> str:
        styles = (
            "bad" if cell in _BAD else "text" if index < table.text_columns else ""
            for index, cell in enumerate(cells)
        )
        return (
            "<tr>"
            + "".join(tag(name, cell, style) for cell, style in zip(cells, styles, strict=True))
            + "</tr>"
        )

    yield tag("h3", table.title)
    if table.rows:
        yield "<div class=scroll><table>" + row("th", table.header)
        yield from (row("td", cells) for cells in table.rows)
        yield "</table></div>"
    yield from (tag("p", line) for line in table.footer)


def _charts(figures: Iterable[Figure | None]) -> Iterator[str]:
    yield "<div class=charts>"
    for figure in filter(None, figures):
        height, content = figure["layout"]["height"], escape(json.dumps(figure))
        yield f'<div class=chart style="height:{height}px" data-figure="{content}"></div>'
    yield "</div>"


def _of_one_file(results: Results) -> Iterator[str]:
    yield tag("h2", results.source or "This run")
    facts = environment_facts(results)
    yield "<dl>" + "".join(tag("dt", name) + tag("dd", text) for name, text in facts.items()) + "</dl>"
    yield from (tag("p", note, "note") for note in filter(None, [*results.notes, setup_line(results)]))
    for table in (
        *map(step_table, results.steps),
        *map(scan_table, results.scans),
        *path_tables(results, False),
    ):
        yield from _table(table)
    yield from _charts([step_bars(results.steps), *map(pair_map, results.scans)])
    yield from _charts(rank_maps(results))
    if results.measurements:
        yield "<details>" + tag("summary", f"All {len(results.measurements)} measurements")
        for table in measurement_tables(results, detailed=True):
            yield from _table(table)
        yield "</details>"


def _of_model(title: str, model: LatencyModel, points: Sequence[Point]) -> Iterator[str]:
    for index, (name, figures) in enumerate(model_charts(model, points)):
        yield tag("h2", title) * (index == 0) + tag("h3", name)
        yield from _charts(figures)


def _body(
    runs: Sequence[Results], findings: Sequence[Table], baselines: Sequence[LatencyModel]
) -> Iterator[str]:
    for results in runs:
        lines = problems(results) + ["The run did not reach its end."] * (not results.complete)
        yield from (tag("p", f"{results.source}: {line}".removeprefix(": "), "problem") for line in lines)
    for table in findings:
        yield from _table(table)
    for operation, common, figures in curves(runs):
        yield tag("h2", operation) + tag("p", common, "note")
        yield from _charts(figures)
    for system in systems_in(runs):
        yield from _of_model(f"The model of {system}", LatencyModel(system, Topology()), system.points)
        for baseline in baselines:
            yield from _of_model(f"{system}, over the model of {baseline.system}", baseline, system.points)
    for results in runs:
        yield from _of_one_file(results)


def format_page(runs: Sequence[Results], findings: Sequence[Table], baselines: Sequence[LatencyModel]) -> str:
    from plotly.offline import get_plotlyjs

    return page("Shoal report", _body(runs, findings, baselines), get_plotlyjs())


def format_prediction(tables: Sequence[Table], models: Sequence[LatencyModel]) -> str:
    from plotly.offline import get_plotlyjs

    parts = [part for table in tables for part in _table(table)]
    for model in models:
        parts += _of_model(f"The model of {model.system}", model, model._system.points)
    return page("Shoal prediction", parts, get_plotlyjs())


def format_profile(profile: Profile) -> str:
    from plotly.offline import get_plotlyjs

    parts = [tag("p", line) for line in summary_lines(profile)]
    parts += _charts([site_bars(profile)])
    parts += (part for table in profile_tables(profile) for part in _table(table))
    return page("Shoal report", parts, get_plotlyjs())
