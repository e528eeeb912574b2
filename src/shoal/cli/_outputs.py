"""The files and the comparison that `bench` and `report` both offer."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shoal._files import check_writable, is_stream, write_text
from shoal.errors import UsageError

if TYPE_CHECKING:
    from shoal.predict import LatencyModel
    from shoal.report import Table
    from shoal.results import Results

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


def option(panel: str, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False, **more)


def _marks_in(path: Path) -> set[bytes]:
    """`--html *.log` would make the first log the page."""
    with suppress(OSError), path.open("rb") as file:
        head = file.read(1 << 16)
        if not head.startswith((b"<!doctype", b"source,")):
            return {
                mark
                for mark in (b"nThread", b"busbw", b"message_size", b"time_us", b"PAR1", b"shoal-results")
                if mark in head
            }
    return set()


def _models_of(baselines: Sequence["Results"]) -> list["LatencyModel"]:
    from shoal.predict import LatencyModel, Topology, systems_in

    # Shoal's own results have each row's noise, and are compared row by row.
    foreign = [each for each in baselines if not any(row.timing for row in each.measurements)]
    return [LatencyModel(system, Topology()) for system in systems_in(foreign)]


@dataclass
class Outputs:
    html: Path | None
    csv: Path | None
    nccl_perf: Path | None
    baselines: list[Path]
    tolerance: float

    def check(
        self, inputs: Sequence[Path], json: Path | None = None, json_mark: bytes = b"shoal-results"
    ) -> None:
        """Before any work, and so that no file is written over one that is needed."""
        if not self.tolerance < float("inf"):
            raise UsageError("--tolerance must be a number")
        taken = {path.resolve() for path in (*inputs, *self.baselines)}
        for path, own_mark in (
            (self.html, b""),
            (self.csv, b""),
            (self.nccl_perf, b"message_size"),
            (json, json_mark),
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
        from shoal.results import read_files

        return read_files(self.baselines, operation, ranks)

    def _compare(
        self, runs: Sequence["Results"], baselines: Sequence["Results"], models: Sequence["LatencyModel"]
    ) -> tuple[list["Table"], bool]:
        """Rows that the baseline has too are compared with those, and all with the `models`."""
        from shoal.predict import judge
        from shoal.report import comparison_table, normality_table
        from shoal.results import compare

        judged, tolerance = [judge(runs, model) for model in models], self.tolerance / 100
        tables = list(map(normality_table, judged))
        try:
            comparison = compare(runs, baselines, tolerance)
        except UsageError as error:
            if not any(each.judged for each in judged):
                whys = [why for each in judged for why in each.unjudged]
                raise UsageError(". And ".join([str(error), *whys[:1]])) from None
            return tables, all(each.has_slow_rows(tolerance) for each in judged if each.judged)
        is_slow = (
            comparison.only_here > 0
            and bool(judged)
            and all(each.has_slow_rows(tolerance) for each in judged)
        )
        return [comparison_table(comparison), *tables], is_slow or bool(comparison.regressions)

    def check_comparable(self, planned: "Results", baselines: Sequence["Results"]) -> None:
        """Refuses baselines that will have nothing to say about the `planned` rows."""
        rows = [
            row.model_copy(update={"status": "unchecked", "time_seconds": 1.0})
            for row in planned.measurements
        ]
        self._compare([planned.model_copy(update={"measurements": rows})], baselines, _models_of(baselines))

    def deliver(self, runs: Sequence["Results"], baselines: Sequence["Results"]) -> bool:
        """Whether there is a regression."""
        from shoal.report import as_text, table_lines

        models = _models_of(baselines)
        tables: list[Table] = []
        try:
            tables, has_regression = self._compare(runs, baselines, models) if baselines else ([], False)
        finally:
            self._write(runs, tables, models)
        for table in tables:
            print(as_text(table_lines(table)), end="")
        return has_regression

    def _write(
        self, runs: Sequence["Results"], findings: list["Table"], models: Sequence["LatencyModel"]
    ) -> None:
        from shoal.report import format_page
        from shoal.results import format_csv, format_table

        sys.stdout.flush()
        if self.csv:
            write_text(self.csv, format_csv(runs))
        if self.nccl_perf:
            table, notes = format_table(runs)
            write_text(self.nccl_perf, table)
            for note in notes:
                print(f"shoal: {self.nccl_perf}: {note}", file=sys.stderr)
        if self.html:
            write_text(self.html, format_page(runs, findings, models))
