"""Collects what rank 0 reports, and saves it after every task."""

import sys
from datetime import datetime
from pathlib import Path

from shoal._files import is_stream
from shoal.bench._tasks import Outcome, Run
from shoal.bench.ranks import SECRET, relevant_variables
from shoal.results import Environment, Results, save


def _without_secrets(argument: str) -> str:
    name, equals, _ = argument.partition("=")
    return f"{name}=(hidden)" if equals and SECRET.search(argument) else argument


class Record:
    def __init__(self, run: Run, path: Path | None, import_seconds: float) -> None:
        self._run, self._path = run, path
        self.done = 0  # tasks
        self.results = Results(complete=False, notes=run.notes)
        self.results.environment = Environment(
            started=datetime.now().astimezone().isoformat(timespec="seconds"),
            command=["shoal", *map(_without_secrets, sys.argv[1:])],
            variables=relevant_variables(),
            setup_seconds={"import": import_seconds},
        )

    def take(self, news: Environment | list[Outcome]) -> None:
        if isinstance(news, Environment):
            own = self.results.environment
            news.setup_seconds, news.paths = own.setup_seconds | news.setup_seconds, own.paths + news.paths
            self.results.environment = own.model_copy(
                update={name: getattr(news, name) for name in news.model_fields_set}
            )
            return  # An earlier file stays until there is something to replace it with.
        for outcome in news:
            self.results.add(outcome)
        self.done += 1
        if self._path and not is_stream(self._path):
            save(self.results, self._path)

    def close(self, cause: str) -> None:
        """`cause` is why the run ended early, if it did."""
        self.results.complete = self.done == len(self._run.tasks)
        for index, task in enumerate(self._run.tasks[self.done :]):
            for backend in task.backends:
                self.results.add(
                    task.outcome(backend, "skipped", "the run had ended")
                    if index
                    else task.outcome(backend, "failed", cause)
                )
        if self._path and self.done:
            save(self.results, self._path)
