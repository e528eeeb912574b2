"""The `shoal report` command."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shoal._files import write_text
from shoal.cli._outputs import (
    FINDING,
    Baseline,
    Csv,
    Html,
    NcclPerf,
    Outputs,
    Tolerance,
    argument,
    option,
    print_lines,
)
from shoal.errors import UsageError
from shoal.ops import OPERATIONS

if TYPE_CHECKING:
    from shoal.results import Results

_PATHS_HELP = "Shoal's JSON, nccl-tests logs, nccl_perf tables or CSV timings; or a trace folder."
_COLLECTIVE_HELP = "The collective, for an nccl-tests log that does not name it."
_RANKS_HELP = "The number of ranks, for an nccl-tests log that does not list them all."


def _file_lines(results: "Results") -> Iterator[str]:
    from shoal.report import environment_facts, results_lines

    facts = environment_facts(results)
    system = [facts[name] for name in ("devices", "versions") if name in facts]
    yield "; ".join([f"== {results.source}", *system])
    yield from results.notes
    yield from results_lines(results)
    if not results.complete:
        yield "The run did not reach its end."


def _report_trace(folders: list[Path], outputs: Outputs, has_log_flags: bool) -> None:
    from shoal.report import format_profile_page, profile_tables, summary_lines, table_lines
    from shoal.trace import open_trace, profile_of, trace_files

    has_other_flags = has_log_flags or outputs.csv or outputs.nccl_perf or outputs.baselines
    if has_other_flags or not all(map(Path.is_dir, folders)):
        raise UsageError("a trace cannot be reported together with files of results, and takes only --html")
    outputs.check(trace_files(folders))
    profile = profile_of(open_trace(folders))
    print_lines([*summary_lines(profile), "", *table_lines(*profile_tables(profile))])
    if outputs.html:
        write_text(outputs.html, format_profile_page(profile))


def report(
    paths: Annotated[list[Path], argument("PATH...", _PATHS_HELP)],
    html: Html = None,
    csv: Csv = None,
    nccl_perf: NcclPerf = None,
    baseline: Baseline = None,
    tolerance: Tolerance = 10.0,
    collective: Annotated[str | None, option("--collective", "NAME", _COLLECTIVE_HELP)] = None,
    ranks: Annotated[int | None, option("-n --ranks", "N", _RANKS_HELP, min=1, max=1 << 24)] = None,
) -> None:
    """Print benchmark results as tables, compare them with a baseline, or convert them to HTML or CSV.

    Given a SHOAL_TRACE folder, show where the job's communication time went and which ranks are stragglers.
    """
    from shoal.results import read_files

    operation = None if collective is None else OPERATIONS.get(collective, "--collective")
    outputs = Outputs(html, csv, nccl_perf, baseline or [], tolerance)
    if any(path.is_dir() for path in paths):
        return _report_trace(paths, outputs, has_log_flags=bool(collective or ranks))
    outputs.check(paths)
    runs = read_files(paths, operation, ranks)
    baselines = read_files(outputs.baselines, operation, ranks)
    for results in runs:
        print_lines(_file_lines(results))
    if outputs.write_and_compare(runs, baselines):
        raise typer.Exit(FINDING)
    return None
