import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shoal.cli._findings import As, Files, Html, Json, Perfetto, StallAfter, backend_named, say
from shoal.cli._outputs import FINDING
from shoal.errors import ShoalError, UsageError

if TYPE_CHECKING:
    from shoal.diagnose import Finding, Follower, Job

_NO_TRACE = "no rank left a trace; does the job use torch.distributed, with Shoal installed in its Python?"


def _prepare(folder: Path) -> None:
    """The watchers of a job's hosts may share a folder."""
    from shoal.diagnose import is_running
    from shoal.trace import NothingToRead, open_trace

    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{folder}: cannot be made a folder: {error.strerror}") from None
    with suppress(NothingToRead):
        trace = open_trace([folder]) if any(folder.glob("rank*.calls")) else None
        if trace and (not is_running(trace) or any(rank.is_local for rank in trace.ranks.values())):
            raise UsageError(f"{folder} already holds a trace; name a new folder")


class _Watcher:
    """Nothing that goes wrong in here may cost the user the job."""

    def __init__(self, job: "Job", follower: "Follower", files: Files) -> None:
        self._job, self._follower, self._files = job, follower, files
        self._has_complained = False
        self.found: Finding | None = None

    def _complain(self, error: Exception) -> None:
        if not self._has_complained:
            say(
                [
                    f"shoal: {error}"
                    if isinstance(error, ShoalError)
                    else f"shoal: the diagnosis failed: {error!r}"
                ],
                sys.stderr,
            )
        self._has_complained = True

    def _tell(self, found: "Finding") -> None:
        from shoal.report import finding_lines

        before, self.found = self.found, found
        if not before or (before.verdict, before.sites) != (found.verdict, found.sites):
            say(finding_lines(found), sys.stderr)
        self._files.write(found, self._follower.trace)

    def look(self) -> None:
        from shoal.report import finding_lines

        try:
            if (found := self._follower.look()) and found.verdict == "ok":
                say(finding_lines(found), sys.stderr)
            elif found:
                self.found = None
                self._tell(found)
        except Exception as error:
            self._complain(error)

    def look_back(self, code: int, backend: str | None) -> None:
        from shoal.diagnose import Finding, diagnose

        try:
            has_trace = self._follower.has_trace()
            found = (
                diagnose(self._follower.read(), None, backend)
                if has_trace
                else Finding(verdict="ok", summary=_NO_TRACE)
            )
            # What was seen while the job stood still beats what is left after it has been ended.
            if not (self.found and code and (self._job.was_interrupted or found.verdict == "ok")):
                self._tell(found)
        except Exception as error:
            self._complain(error)


def _is_a_hang(found: "Finding | None") -> bool:
    """A crash that left nobody waiting is none."""
    if found and found.verdict == "rank_exited":
        return any(fact.waits_for for fact in found.facts)
    return found is not None and found.verdict != "ok"


def watch(
    command: Annotated[
        list[str],
        typer.Argument(metavar="-- COMMAND...", help="Such as torchrun --nproc-per-node 2 train.py"),
    ],
    kill: Annotated[bool, typer.Option("--kill", help="End the job at a finding, and exit 3.")] = False,
    stall_after: StallAfter = 300.0,
    json: Json = None,
    html: Html = None,
    perfetto: Perfetto = None,
    trace: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep the trace here.")] = None,
    backend: As = None,
) -> None:
    """Run a job unchanged, and say within seconds why it hangs. Its output and exit code pass through."""
    from shoal.diagnose import POLL_SECONDS, Follower, Job

    backend, files = backend_named(backend), Files(json, html, perfetto)
    with ExitStack() as stack:
        folder = trace or Path(
            stack.enter_context(
                tempfile.TemporaryDirectory(prefix="shoal-trace-", ignore_cleanup_errors=True)
            )
        )
        _prepare(folder)
        files.check(map(Path, (word for word in command if len(word) < 255)))
        job = Job(command, folder)
        watcher = _Watcher(job, Follower(folder, stall_after, allows_a_series=True), files)
        while (code := job.wait(POLL_SECONDS)) is None and not (kill and watcher.found):
            watcher.look()
        if code is not None:
            watcher.look_back(code, backend)
        if code is None or (kill and _is_a_hang(watcher.found) and not job.was_interrupted):
            job.kill()
            if code is None and (found := watcher.found):  # A launcher's last words bury the report.
                say(
                    [f"shoal: ended the job, as reported above: {found.verdict}: {found.summary}"], sys.stderr
                )
            code = FINDING
    raise typer.Exit(code)
