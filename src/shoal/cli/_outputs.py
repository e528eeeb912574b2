"""What the commands share: declaring options, printing, output files, and the comparison with a baseline."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from shoal import predict, report, results
from shoal._files import check_writable, is_stream, write_text
from shoal._names import printable
from shoal._readers import markers_in
from shoal.errors import UsageError

if TYPE_CHECKING:
    from shoal.results import Results

FINDING = 3  # the exit code for a hang, a regression or a suspect measurement
RESULTS_PANEL = "Results"  # the heading of these options in the help


def option(flags: str, metavar: str | None, text: str, panel: str | None = None, **more: Any) -> Any:
    """The help ends with the option's default, unless that is None or a boolean."""
    return typer.Option(*flags.split(), metavar=metavar, help=text, rich_help_panel=panel, **more)


def argument(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text)


def print_lines(lines: Iterable[str], stream: TextIO | None = None) -> None:
    print("".join(printable(line) + "\n" for line in lines), end="", file=stream, flush=True)


def print_note(text: str) -> None:
    print_lines([f"shoal: {text}"], sys.stderr)


Html = Annotated[Path | None, option("--html", "FILE", "Write an HTML page with charts.", RESULTS_PANEL)]
Csv = Annotated[Path | None, option("--csv", "FILE", "Write the measurements as CSV.", RESULTS_PANEL)]
_NCCL_PERF_HELP = "Write aiconfigurator's nccl_perf table."
NcclPerf = Annotated[Path | None, option("--nccl-perf", "FILE", _NCCL_PERF_HELP, RESULTS_PANEL)]
_BASELINE_HELP = "Compare with these results, and exit with code 3 on a regression. May be repeated."
Baseline = Annotated[list[Path] | None, option("--baseline", "FILE", _BASELINE_HELP, RESULTS_PANEL)]
_TOLERANCE_HELP = "How much slower than the baseline a result may be, on top of the measured noise."
Tolerance = Annotated[float, option("--tolerance", "PERCENT", _TOLERANCE_HELP, RESULTS_PANEL, min=0)]


def _baseline_models(baselines: Sequence["Results"]) -> list["predict.LatencyModel"]:
    # Shoal's own results record each row's noise, so they are compared row by row and need no model.
    imported = [each for each in baselines if not any(row.timing for row in each.measurements)]
    return [predict.LatencyModel(system, predict.Topology()) for system in predict.systems_in(imported)]


@dataclass
class Outputs:
    html: Path | None
    csv: Path | None = None
    nccl_perf: Path | None = None
    baselines: Sequence[Path] = ()
    tolerance: float = 0  # in percent
    json: Path | None = None  # only checked here; each command writes its own JSON

    def check(self, inputs: Sequence[Path], json_marker: bytes = b"shoal-results") -> None:
        """Checks the output paths before any work is done, so that none overwrites an input or other results."""
        if not self.tolerance < float("inf"):
            raise UsageError("--tolerance must be a number")
        taken = {path.resolve() for path in (*inputs, *self.baselines)}
        # A marker is a word by which a format is recognized. An output may replace a file of its own format.
        measurements = (self.nccl_perf, b"message_size"), (self.json, json_marker)
        for path, own_marker in (self.html, b""), (self.csv, b""), *measurements:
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

    def _compare(
        self, runs: Sequence["Results"], baselines: Sequence["Results"], models: list["predict.LatencyModel"]
    ) -> tuple[list["report.Table"], bool]:
        """Compares with the baselines' rows and `models`. Returns tables, and whether there is a regression."""
        checks, tolerance = [predict.judge(runs, model) for model in models], self.tolerance / 100
        tables = list(map(report.normality_table, checks))
        try:
            comparison = results.compare(runs, baselines, tolerance)
        except UsageError as error:
            if not any(check.judged for check in checks):
                reasons = [reason for check in checks for reason in check.unjudged]
                raise UsageError(". And ".join([str(error), *reasons[:1]])) from None
            return tables, all(check.has_slow_rows(tolerance) for check in checks if check.judged)
        # The models decide only if some rows have no counterpart in the baseline.
        is_slow = bool(checks) and all(check.has_slow_rows(tolerance) for check in checks)
        has_regression = bool(comparison.regressions) or (is_slow and comparison.not_in_baseline > 0)
        return [report.comparison_table(comparison), *tables], has_regression

    def check_comparable(self, planned: "Results", baselines: Sequence["Results"]) -> None:
        """Raises an error before a run if none of its `planned` rows could be compared with the baselines."""
        succeeded = {"status": "unchecked", "time_seconds": 1.0}
        rows = [row.model_copy(update=succeeded) for row in planned.measurements]
        runs = [planned.model_copy(update={"measurements": rows})]
        self._compare(runs, baselines, _baseline_models(baselines))

    def write_and_compare(self, runs: Sequence["Results"], baselines: Sequence["Results"]) -> bool:
        """Writes the files even if the comparison raises. Returns whether there is a regression."""
        models = _baseline_models(baselines)
        tables: list[report.Table] = []
        try:
            tables, has_regression = self._compare(runs, baselines, models) if baselines else ([], False)
        finally:
            if self.csv:
                write_text(self.csv, results.format_csv(runs))
            if self.nccl_perf:
                text, notes = results.format_nccl_perf(runs)
                write_text(self.nccl_perf, text)
                for note in notes:
                    print_note(f"{self.nccl_perf}: {note}")
            if self.html:
                write_text(self.html, report.format_results_page(runs, tables, models))
        print_lines(report.table_lines(*tables))
        return has_regression
