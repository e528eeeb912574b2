"""Lays out tables as text for a terminal. A number is never cut or wrapped, however narrow the terminal is."""

from collections.abc import Iterable, Iterator

from rich.cells import cell_len

from shoal._names import printable
from shoal.report import _tables as tables
from shoal.report._tables import Table, seconds
from shoal.results import Results, describe


def table_lines(table: Table) -> Iterator[str]:
    names = [["", *name.split("\n")][-2:] for name in table.header]
    header = [row for row in zip(*names, strict=True) if any(row)]
    rows = [list(map(printable, row)) for row in (*header, *table.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    if table.title:
        yield table.title
    for number, row in enumerate(rows, 1):
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = (
            cell + gap if index < table.text_columns else gap + cell
            for index, (cell, gap) in enumerate(zip(row, gaps, strict=True))
        )
        yield "  " + "  ".join(cells).rstrip()
        if number == len(header):
            yield "  " + "-" * (sum(widths) + 2 * len(widths) - 2)
    yield from (f"  {line}" for line in table.footer)
    yield ""


def _details(results: Results) -> Iterator[str]:
    yield from (f"{name}: {text}" for name, text in tables.environment_facts(results).items())
    for row in results.measurements:
        if row.timing:
            yield f"iterations of {describe(row)}: {', '.join(map(seconds, row.timing.samples_seconds[:100]))}"


def results_lines(results: Results, detailed: bool = False) -> Iterator[str]:
    for table in (*tables.measurement_tables(results, detailed), *tables.other_tables(results, detailed)):
        yield from table_lines(table)
    if detailed:
        yield from _details(results)
    yield from tables.setup_lines(results)
    yield from tables.problems(results)


def as_text(lines: Iterable[str]) -> str:
    return "".join(printable(line) + "\n" for line in lines)
