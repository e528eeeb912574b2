"""Decides which of the processes in a trace folder are the ranks of one run."""

from typing import NamedTuple

from pydantic import BaseModel, Field

from shoal.trace._model import RankTrace

MAX_RANKS = 1 << 20


class Header(BaseModel):
    """The first line of a .calls file."""

    rank: int = Field(ge=0, lt=MAX_RANKS)
    size: int = Field(gt=0, le=MAX_RANKS)
    host: str
    pid: int = Field(gt=0, lt=1 << 31)
    parent: int = 0
    started_ns: int
    run: str
    restart: int
    first_serial: int
    counters: dict[str, int]


class Process(NamedTuple):
    header: Header
    trace: RankTrace
    is_complete: bool  # False if its files are cut short


def is_one_run(processes: list[Process]) -> bool:
    """Restarts of a job count as the same run."""
    headers = [process.header for process in processes]
    return (
        len({(header.rank, header.restart) for header in headers}) == len(headers)
        and len({(header.run, header.size) for header in headers}) == 1
    )


def without_helpers(processes: list[Process]) -> list[Process]:
    """Drops child processes with groups of their own, such as torch's checkpoint writers.

    A child that is another rank of its parent's run stays.
    """
    by_pid = {(process.header.host, process.header.pid): process.header for process in processes}

    def is_helper(child: Header) -> bool:
        parent = by_pid.get((child.host, child.parent))
        if parent is None or parent.started_ns >= child.started_ns or parent.size < child.size:
            return False
        return parent.rank == child.rank or (parent.run, parent.size) != (child.run, child.size)

    return [process for process in processes if not is_helper(process.header)]


def last_run(processes: list[Process]) -> list[Process]:
    """If each run began after the one before had ended, returns the last run. Otherwise returns all processes."""
    ordered, end_ns = sorted(processes, key=lambda process: process.header.started_ns), 0
    for index, process in enumerate(ordered):
        # The last restart of one run must not be taken for the start of the next run.
        starts_run = (
            end_ns <= process.header.started_ns and process.header.restart <= ordered[-1].header.restart
        )
        if starts_run and is_one_run(ordered[index:]):
            return ordered[index:]
        if not process.trace.has_ended:
            break
        end_ns = max(end_ns, process.trace.last_seen_ns)
    return processes
