"""Lays out tables as text for a terminal. A number is never cut or wrapped, however narrow the terminal is."""

from collections.abc import Iterator
from itertools import chain

from rich.cells import cell_len

from shoal._names import printable
from shoal.report import _tables as tables
from shoal.report._tables import Table, seconds
from shoal.results import Results, describe


def _lines_of(table: Table) -> Iterator[str]:
    names = [["", *name.split("\n")][-2:] for name in table.header]  # two lines each, aligned at the bottom
    header = [row for row in zip(*names, strict=True) if any(row)]
    rows = [list(map(printable, row)) for row in (*header, *table.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    if table.title:
        yield table.title
    for number, row in enumerate(rows, 1):
        cells = []
        for column, cell in enumerate(row):
            gap = " " * (widths[column] - cell_len(cell))
            cells.append(cell + gap if column < table.text_columns else gap + cell)
        yield "  " + "  ".join(cells).rstrip()
        if number == len(header):
            yield "  " + "-" * (sum(widths) + 2 * len(widths) - 2)
    yield from (f"  {line}" for line in table.footer)
    yield ""


def table_lines(*all_tables: Table) -> Iterator[str]:
    return chain.from_iterable(map(_lines_of, all_tables))


def _details(results: Results) -> Iterator[str]:
    yield from (f"{name}: {text}" for name, text in tables.environment_facts(results).items())
    for row in results.measurements:
        if row.timing:
            yield f"iterations of {describe(row)}: {', '.join(map(seconds, row.timing.samples_seconds[:100]))}"


def results_lines(results: Results, detailed: bool = False) -> Iterator[str]:
    yield from table_lines(*tables.measurement_tables(results, detailed))
    yield from table_lines(*tables.other_tables(results, detailed))
    if detailed:
        yield from _details(results)
    yield from tables.setup_lines(results)
    yield from tables.problems(results)
