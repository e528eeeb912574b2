from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shoal.cli._outputs import FINDING, Baseline, Csv, Html, NcclPerf, Outputs, Tolerance
from shoal.errors import UsageError
from shoal.ops import OPERATIONS

if TYPE_CHECKING:
    from shoal.results import Results


def _lines(results: "Results") -> Iterator[str]:
    from shoal.report import environment_facts, results_lines

    facts = environment_facts(results)
    yield "; ".join(
        [f"== {results.source}", *(facts[name] for name in ("devices", "versions") if name in facts)]
    )
    yield from results.notes
    yield from results_lines(results)
    if not results.complete:
        yield "The run did not reach its end."


def _report_trace(folders: list[Path], outputs: Outputs, has_log_flags: bool) -> None:
    from shoal._files import write_text
    from shoal.report import as_text, format_profile, profile_tables, summary_lines, table_lines
    from shoal.trace import files_among, open_trace, profile_of

    if (
        has_log_flags
        or outputs.csv
        or outputs.nccl_perf
        or outputs.baselines
        or not all(map(Path.is_dir, folders))
    ):
        raise UsageError("a trace is reported by itself, and of the other flags takes only --html")
    outputs.check(files_among(folders))
    profile = profile_of(open_trace(folders))
    lines = [line for table in profile_tables(profile) for line in table_lines(table)]
    print(as_text(iter([*summary_lines(profile), "", *lines])), end="", flush=True)
    if outputs.html:
        write_text(outputs.html, format_profile(profile))


def report(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...", help="Shoal's JSON, nccl-tests logs or nccl_perf tables; or a job's trace."
        ),
    ],
    html: Html = None,
    csv: Csv = None,
    nccl_perf: NcclPerf = None,
    baseline: Baseline = None,
    tolerance: Tolerance = 10.0,
    collective: Annotated[
        str | None, typer.Option(metavar="NAME", help="For a log that does not name its collective.")
    ] = None,
    ranks: Annotated[
        int | None,
        typer.Option("-n", "--ranks", min=1, max=1 << 24, help="For a log that lacks its list of ranks."),
    ] = None,
) -> None:
    """Show results as tables, compare them with a baseline, and turn them into a page or another format.

    Of a SHOAL_TRACE folder, show where the job's communication time went, and which rank is late.
    """
    from shoal.report import as_text
    from shoal.results import read_files

    operation = None if collective is None else OPERATIONS.get(collective, "--collective")
    outputs = Outputs(html, csv, nccl_perf, baseline or [], tolerance)
    if any(path.is_dir() for path in paths):
        return _report_trace(paths, outputs, bool(collective or ranks))
    outputs.check(paths)
    runs = read_files(paths, operation, ranks)
    baselines = outputs.read_baselines(operation, ranks)
    for results in runs:
        print(as_text(_lines(results)), end="")
    if outputs.deliver(runs, baselines):
        raise typer.Exit(FINDING)
    return None
