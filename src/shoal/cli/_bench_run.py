"""Runs a planned benchmark: progress, files and the exit code."""

import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from shoal._launch import Launch
from shoal._names import printable
from shoal.bench import Run
from shoal.cli._outputs import FINDING, Outputs
from shoal.errors import ShoalError, UsageError
from shoal.report import as_text, plan_lines, results_lines
from shoal.results import GOOD, Results

_SECONDS_FOR_RANK_0 = 20
_SECONDS_BETWEEN_LINES = 5


@contextmanager
def errors_from_rank_0_first(launch: Launch | None) -> Iterator[None]:
    """All ranks find the same mistake, and a launcher ends the job at the first exit. So let rank 0 say it."""
    try:
        yield
    except UsageError:
        if launch and launch.rank:
            time.sleep(_SECONDS_FOR_RANK_0)
        raise


def _checked_baselines(run: Run, json: Path | None, outputs: Outputs, inputs: list[Path]) -> list[Results]:
    """All that can be wrong with the files shows before the run."""
    outputs.check(inputs, json)
    if baselines := outputs.read_baselines():
        planned = Results()
        for task in run.tasks:
            for backend in task.backends:
                planned.add(task.outcome(backend, "skipped"))
        outputs.check_comparable(planned, baselines)
    return baselines


def show_plan(
    run: Run, launch: Launch | None, json: Path | None, outputs: Outputs, inputs: list[Path], is_local: bool
) -> None:
    if launch and launch.rank:
        return
    _checked_baselines(run, json, outputs, inputs)
    print(as_text(iter([*run.notes, *plan_lines(run)])), end="")
    for task, shortfall in zip(run.tasks, run.shortfalls_on_one_host(), strict=True) if is_local else ():
        if shortfall:
            raise ShoalError(f"{task.name} would be skipped: {shortfall}")


@contextmanager
def _progress(run: Run) -> Iterator[Callable[[int], None]]:
    """Drawn only between tasks: a thread that drew it would take a core from a rank."""
    console, total = Console(stderr=True), len(run.tasks)
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    quiet: Any = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal, **quiet) as bar:
        line = bar.add_task("starting the ranks", total=total)

        def show(done: int) -> None:
            nonlocal next_line
            what = printable(str(run.tasks[done])) if done < total else ""
            bar.update(line, completed=done, description=what, refresh=True)
            if what and not console.is_terminal and time.monotonic() > next_line:
                print(f"[{done + 1}/{total}] {what}", file=sys.stderr, flush=True)
                next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

        yield show


def _log_folder() -> Path | None:
    if not (name := os.environ.get("RUN_LOG_DIR", "").strip()):
        return None
    try:
        Path(name).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"RUN_LOG_DIR={name} cannot be made a folder: {error.strerror}") from None
    return Path(name)


def _on_termination(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise ShoalError("ended by SIGTERM")


def _print(results: Results, run: Run, folder: Path | None) -> None:
    text = as_text(results_lines(results, run.extended_logging))
    print(text, end="", flush=True)
    if folder:
        try:
            with (folder / "dlcomm.log").open("a", encoding="utf-8") as log:
                log.write(as_text(iter([f"== {results.environment.started}", *results.notes])) + text)
        except OSError as error:
            print(f"shoal: {folder / 'dlcomm.log'} cannot be written: {error.strerror}", file=sys.stderr)


def _failure(results: Results) -> ShoalError | None:
    outcomes = results.outcomes()
    counts = Counter(row.status for row in outcomes if row.status not in GOOD)
    if not counts:
        return None
    return ShoalError(
        f"of {len(outcomes)} results, " + ", ".join(f"{count} {status}" for status, count in counts.items())
    )


def run_and_report(
    run: Run, launch: Launch | None, json: Path | None, outputs: Outputs, inputs: list[Path]
) -> None:
    """Only rank 0 prints, writes and judges. The other ranks exit 0 unless they fail themselves."""
    leads = not (launch and launch.rank)
    folder = _log_folder() if leads else None
    json = json or (folder and folder / time.strftime(f"shoal-%Y%m%d-%H%M%S-{os.getpid()}.json"))
    baselines = _checked_baselines(run, json, outputs, inputs) if leads else []
    start = time.perf_counter()
    from shoal.bench import Record, check_runnable, execute

    record = Record(run, json, time.perf_counter() - start)
    check_runnable(run, launch)
    signal.signal(signal.SIGTERM, _on_termination)
    if not leads:
        return execute(run, launch, record.take, None)
    print(as_text(iter(run.notes)), end="", flush=True)
    error: BaseException | None = None
    with _progress(run) as show:

        def take(news: Any) -> None:
            record.take(news)
            show(record.done)

        try:
            execute(run, launch, take, folder)
        except (ShoalError, KeyboardInterrupt) as caught:
            if not record.done:
                raise
            error = caught
    signal.signal(
        signal.SIGTERM, signal.SIG_IGN
    )  # A launcher that has seen another rank fail leaves time to finish.
    try:
        record.close(str(error) or "interrupted")
    finally:
        _print(record.results, run, folder)
    error = error or _failure(record.results)
    regressed = outputs.deliver([record.results], [] if error else baselines)
    if error:
        raise error
    if regressed or any(scan.slow_ranks or scan.slow_links for scan in record.results.scans):
        raise typer.Exit(FINDING)
    return None
