"""The files and the comparison that `bench` and `report` both offer."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shoal.errors import UsageError
from shoal.files import check_writable, is_stream, write_text

if TYPE_CHECKING:
    from shoal.results._compare import Comparison
    from shoal.results._model import Results

FINDING = 3
PANEL = "Results"
Html = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write a page with charts.", rich_help_panel=PANEL)
]
Csv = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write the measurements as CSV.", rich_help_panel=PANEL)
]
NcclPerf = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Write aiconfigurator's nccl_perf table.", rich_help_panel=PANEL),
]
Baseline = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE",
        help="Exit 3 if slower than this beyond the noise. May be repeated.",
        rich_help_panel=PANEL,
    ),
]
Tolerance = Annotated[
    float,
    typer.Option(
        min=0, metavar="PERCENT", help="The slowdown allowed on top of the noise.", rich_help_panel=PANEL
    ),
]


def _marks_in(path: Path) -> set[bytes]:
    """`--html *.log` would make the first log the page."""
    with suppress(OSError), path.open("rb") as file:
        head = file.read(1 << 16)
        if not head.startswith((b"<!doctype", b"source,")):
            return {
                mark
                for mark in (b"nThread", b"busbw", b"message_size", b"PAR1", b"shoal-results")
                if mark in head
            }
    return set()


@dataclass
class Outputs:
    html: Path | None
    csv: Path | None
    nccl_perf: Path | None
    baselines: list[Path]
    tolerance: float

    def check(self, inputs: Sequence[Path], json: Path | None = None) -> None:
        """Before any work, and so that no file is written over one that is needed."""
        if not self.tolerance < float("inf"):
            raise UsageError("--tolerance must be a number")
        taken = {path.resolve() for path in (*inputs, *self.baselines)}
        for path, own_mark in (
            (self.html, b""),
            (self.csv, b""),
            (self.nccl_perf, b"message_size"),
            (json, b"shoal-results"),
        ):
            if path is None:
                continue
            check_writable(path)
            if is_stream(path):
                continue
            if path.resolve() in taken:
                raise UsageError(f"{path} is named twice, and would be written over")
            if _marks_in(path) - {own_mark}:
                raise UsageError(f"{path} holds measurements of another kind, and would be written over")
            taken.add(path.resolve())

    def read_baselines(self, operation: str | None = None, ranks: int | None = None) -> list["Results"]:
        from shoal.results._read import read_results

        return [results for path in self.baselines for results in read_results(path, operation, ranks)]

    def deliver(self, runs: Sequence["Results"], baselines: Sequence["Results"]) -> bool:
        """Whether there is a regression."""
        from shoal.report._tables import comparison_table
        from shoal.report._terminal import as_text, table_lines
        from shoal.results._compare import compare

        comparison = None
        try:
            comparison = compare(runs, baselines, self.tolerance / 100) if baselines else None
        finally:
            self._write(runs, comparison)
        if comparison:
            print(as_text(table_lines(comparison_table(comparison))), end="")
        return bool(comparison and comparison.regressions)

    def _write(self, runs: Sequence["Results"], comparison: "Comparison | None") -> None:
        from shoal.report._html import format_page
        from shoal.results._csv import format_csv
        from shoal.results._perf_table import format_table

        sys.stdout.flush()
        if self.csv:
            write_text(self.csv, format_csv(runs))
        if self.nccl_perf:
            table, notes = format_table(runs)
            write_text(self.nccl_perf, table)
            for note in notes:
                print(f"shoal: {self.nccl_perf}: {note}", file=sys.stderr)
        if self.html:
            write_text(self.html, format_page(runs, comparison))
