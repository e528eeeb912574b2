"""Tells which of a folder's processes are the ranks of one run."""

from typing import NamedTuple

from pydantic import BaseModel, Field

from shoal.trace._model import RankTrace

MAX_RANKS = 1 << 20


class Header(BaseModel):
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
    is_whole: bool


def is_one_run(processes: list[Process]) -> bool:
    """Its tries included."""
    headers = [process.header for process in processes]
    return (
        len({(header.rank, header.restart) for header in headers}) == len(headers)
        and len({(header.run, header.size) for header in headers}) == 1
    )


def without_helpers(processes: list[Process]) -> list[Process]:
    """A rank may start a process with groups of its own, as torch does to write checkpoints. But one rank may also
    start the others."""
    by_pid = {(process.header.host, process.header.pid): process.header for process in processes}

    def is_a_helper(child: Header) -> bool:
        parent = by_pid.get((child.host, child.parent))
        if parent is None or parent.started_ns >= child.started_ns or parent.size < child.size:
            return False
        return parent.rank == child.rank or (parent.run, parent.size) != (child.run, child.size)

    return [process for process in processes if not is_a_helper(process.header)]


def last_of_a_series(processes: list[Process]) -> list[Process]:
    """Of runs that each began once the one before had ended. Those that overlap are all kept."""
    ordered, end_ns = sorted(processes, key=lambda process: process.header.started_ns), 0
    for index, process in enumerate(ordered):
        # A run's last try is not the first of the next.
        is_a_start = (
            end_ns <= process.header.started_ns and process.header.restart <= ordered[-1].header.restart
        )
        if is_a_start and is_one_run(ordered[index:]):
            return ordered[index:]
        if not process.trace.has_ended:
            break
        end_ns = max(end_ns, process.trace.last_seen_ns)
    return processes
