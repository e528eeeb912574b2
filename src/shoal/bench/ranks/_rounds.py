"""Lets a task's backends take turns, round after round, so that a noisy moment hits them alike."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Protocol

from shoal.bench._tasks import Outcome, Task
from shoal.bench.ranks._session import Session, Trouble

_SECONDS_PER_TASK = 0.8
_FEWEST_ROUNDS, _MAX_ITERATIONS = 5, 1000


class Contender(Protocol):
    """One backend in one task. All ranks call its methods, and any of them may raise Trouble."""

    def prepare(self) -> None: ...

    def run_round(self, iterations: int, timed: bool) -> None: ...

    def finish(self) -> Outcome:
        """Whole on rank 0 only."""


def _in_rounds(iterations: int, per_round: int) -> Iterator[int]:
    return (min(per_round, iterations - done) for done in range(0, iterations, per_round))


def _schedule(session: Session, task: Task, per_round: int) -> Iterator[tuple[int, bool]]:
    yield from (
        (size, False) for size in _in_rounds(per_round if task.warmup is None else task.warmup, per_round)
    )
    if task.iterations is not None:
        yield from ((size, True) for size in _in_rounds(task.iterations, per_round))
        return
    deadline = time.monotonic() + _SECONDS_PER_TASK
    for done in count(1):
        yield per_round, True
        if done >= _FEWEST_ROUNDS and (
            done * per_round >= _MAX_ITERATIONS or session.control.any(time.monotonic() > deadline)
        ):
            return


def race(
    session: Session, task: Task, per_round: int, enter: Callable[[Sequence[str]], Sequence[Contender]]
) -> list[Outcome]:
    """A backend that raises takes all groups with it, so the others then start again without it."""
    outcomes: dict[str, Outcome] = {}
    # MPI can only serve groups if it serves the world, which the first backend does.
    while left := sorted(
        (name for name in task.backends if name not in outcomes), key=lambda name: name != "mpi"
    ):
        blamed = left
        try:
            with session.pinned(task):
                contenders = list(zip(left, enter(left), strict=True))
                for name, contender in contenders:
                    blamed = [name]
                    contender.prepare()
                for iterations, timed in _schedule(session, task, per_round):
                    for name, contender in contenders:
                        blamed = [name]
                        contender.run_round(iterations, timed)
                for name, contender in contenders:
                    blamed = [name]
                    outcomes[name] = contender.finish()
        except Trouble as trouble:
            outcomes |= {name: task.outcome(name, "failed", str(trouble)) for name in blamed}
        contenders, contender = [], None  # type: ignore[assignment]  # frees the buffers
    return [outcomes[name] for name in task.backends]
