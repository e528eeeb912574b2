"""The output files and the comparison with a baseline, which `shoal bench` and `shoal report` both offer."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shoal._files import check_writable, is_stream, write_text
from shoal._readers import markers_in
from shoal.errors import UsageError

if TYPE_CHECKING:
    from shoal.predict import LatencyModel
    from shoal.report import Table
    from shoal.results import Results

FINDING = 3  # the exit code for a hang, a regression or a suspect measurement
PANEL = "Results"


def option(panel: str, text: str, *names: str, show_default: bool = False, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=show_default, **more)


Html = Annotated[Path | None, option(PANEL, "Write an HTML page with charts.", metavar="FILE")]
Csv = Annotated[Path | None, option(PANEL, "Write the measurements as CSV.", metavar="FILE")]
NcclPerf = Annotated[Path | None, option(PANEL, "Write aiconfigurator's nccl_perf table.", metavar="FILE")]
_BASELINE_HELP = "Compare with these results, and exit with code 3 on a regression. May be repeated."
Baseline = Annotated[list[Path] | None, option(PANEL, _BASELINE_HELP, metavar="FILE")]
_TOLERANCE_HELP = "How much slower than the baseline a result may be, on top of the measured noise."
Tolerance = Annotated[float, option(PANEL, _TOLERANCE_HELP, min=0, metavar="PERCENT", show_default=True)]


def _baseline_models(baselines: Sequence["Results"]) -> list["LatencyModel"]:
    from shoal.predict import LatencyModel, Topology, systems_in

    # Shoal's own results record each row's noise, so they are compared row by row and need no model.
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
        """Checks the output paths before any work is done, so that none overwrites an input or other results."""
        if not self.tolerance < float("inf"):
            raise UsageError("--tolerance must be a number")
        taken = {path.resolve() for path in (*inputs, *self.baselines)}
        outputs = (self.html, b""), (self.csv, b""), (self.nccl_perf, b"message_size"), (json, json_mark)
        for path, own_marker in outputs:
            if path is None:
                continue
            check_writable(path)
            if is_stream(path):
                continue
            if path.resolve() in taken:
                raise UsageError(f"{path} is named twice, and would be written over")
            if markers_in(path) - {own_marker}:  # `--html *.log` would turn the first log into the page.
                raise UsageError(f"{path} holds measurements of another kind, and would be written over")
            taken.add(path.resolve())

    def read_baselines(self, operation: str | None = None, ranks: int | None = None) -> list["Results"]:
        from shoal.results import read_files

        return read_files(self.baselines, operation, ranks)

    def _compare(
        self, runs: Sequence["Results"], baselines: Sequence["Results"], models: Sequence["LatencyModel"]
    ) -> tuple[list["Table"], bool]:
        """Compares with the baselines' rows and `models`. Returns tables, and whether there is a regression."""
        from shoal.predict import judge
        from shoal.report import comparison_table, normality_table
        from shoal.results import compare

        checks, tolerance = [judge(runs, model) for model in models], self.tolerance / 100
        tables = list(map(normality_table, checks))
        try:
            comparison = compare(runs, baselines, tolerance)
        except UsageError as error:
            if not any(check.judged for check in checks):
                reasons = [reason for check in checks for reason in check.unjudged]
                raise UsageError(". And ".join([str(error), *reasons[:1]])) from None
            return tables, all(check.has_slow_rows(tolerance) for check in checks if check.judged)
        # The models decide only if some rows have no counterpart in the baseline.
        is_slow = bool(checks) and all(check.has_slow_rows(tolerance) for check in checks)
        has_regression = bool(comparison.regressions) or (is_slow and comparison.not_in_baseline > 0)
        return [comparison_table(comparison), *tables], has_regression

    def check_comparable(self, planned: "Results", baselines: Sequence["Results"]) -> None:
        """Raises an error before a run if none of its `planned` rows could be compared with the baselines."""
        succeeded = {"status": "unchecked", "time_seconds": 1.0}
        rows = [row.model_copy(update=succeeded) for row in planned.measurements]
        runs = [planned.model_copy(update={"measurements": rows})]
        self._compare(runs, baselines, _baseline_models(baselines))

    def deliver(self, runs: Sequence["Results"], baselines: Sequence["Results"]) -> bool:
        """Writes the output files and prints the comparison. Returns whether there is a regression."""
        from shoal.report import as_text, table_lines

        models = _baseline_models(baselines)
        tables: list[Table] = []
        try:
            tables, has_regression = self._compare(runs, baselines, models) if baselines else ([], False)
        finally:
            self._write(runs, tables, models)
        for table in tables:
            print(as_text(table_lines(table)), end="")
        return has_regression

    def _write(
        self, runs: Sequence["Results"], tables: list["Table"], models: Sequence["LatencyModel"]
    ) -> None:
        from shoal.report import format_results_page
        from shoal.results import format_csv, format_nccl_perf

        sys.stdout.flush()
        if self.csv:
            write_text(self.csv, format_csv(runs))
        if self.nccl_perf:
            table, notes = format_nccl_perf(runs)
            write_text(self.nccl_perf, table)
            for note in notes:
                print(f"shoal: {self.nccl_perf}: {note}", file=sys.stderr)
        if self.html:
            write_text(self.html, format_results_page(runs, tables, models))
