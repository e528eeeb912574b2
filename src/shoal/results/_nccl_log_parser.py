"""Splits the output of nccl-tests into runs and rows. Every layout since 2017 is understood."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from shoal.ops import DTYPES

_MAX_LINE_LENGTH = 2000
_LAUNCHER_PREFIX = re.compile(
    r"^(?:.{0,60}?<std(?:out|err)>:"  # Open MPI's --tag-output
    r"|\s*[\w.-]{1,80}(?: \d+)?:(?= |#|$)"  # srun -l, PALS, pdsh
    r"|\[[\w./-]+\]:?"  # MPICH, torchrun, kubectl
    r"| ?\[?\d{4}-\d\d-\d\d[T ][\d:.,]+Z?\]?:?){1,3}"  # a timestamp
)
_DEBUG = re.compile(r":\d+:\d+ \[\d+\] (?:\S+ )?[NR]CCL (?:INFO|WARN|TRACE)|[NR]CCL version ")
_RANK = re.compile(
    r"Rank\s+(\d+)\s+(?:Group\s+(\d+)\s+)?(?:Pid\s+\d+\s+)?(?:on\s+(\S+)|uses)\s+device\s+\d+\s+\[[^\]]*\](.*)"
)
_PROGRAM = re.compile(r"\b([a-z_]+)_perf\b")
_VERSION = re.compile(r"([NR]CCL) version\s*:?\s*(\d+\.\d+\.\d+)|([nr]ccl)-library=(\d+)(\d\d)(\d\d)\b")
_NUMBER = re.compile(r"N/A|[+-]?(?:nan|inf)|-?\d{1,20}(?:\.\d+)?(?:e[+-]?\d{1,3})?", re.IGNORECASE | re.ASCII)
_TIME_COLUMNS = ("time", "cputime")


@dataclass
class Row:
    line: int
    size: int
    count: int
    dtype: str
    reduction: str
    root: int
    figures: list[dict[str, str]]  # the printed numbers by column name: first out of place, then in place


@dataclass
class Run:
    program: str = ""  # such as "all_reduce", for all_reduce_perf
    is_named: bool = False  # whether `program` comes from nccl-tests itself, and not from a command line
    failure: str = ""
    library: tuple[str, str] | None = None  # name and version
    groups: dict[int, dict[int, str]] = field(default_factory=dict)  # the host of each rank of each group
    devices: dict[str, None] = field(default_factory=dict)
    header: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    unreadable: list[int] = field(default_factory=list)  # line numbers
    has_ended: bool = False
    out_of_bounds: int = 0  # the number of wrong values, which the run prints at its end

    def figure_columns(self) -> list[str]:
        starts = [index for index, name in enumerate(self.header) if name in _TIME_COLUMNS]
        if not starts:
            return ["time", "algbw", "busbw", "#wrong"]
        end = starts[1] if len(starts) > 1 else len(self.header)
        return ["time", *(name for name in self.header[starts[0] + 1 : end] if name != "timestamp")]


def _without_debug_output(line: str, run: Run) -> str:
    """NCCL's own lines can start in the middle of a row, with the host's name joined to a number."""
    if not (found := _DEBUG.search(line)):
        return line
    before = line[: found.start()]
    if found.group().endswith("version "):
        return before
    for host in run.groups.get(0, {}).values():
        if host and before.endswith(host):
            return before.removesuffix(host)
    return re.sub(r"[A-Za-z][\w.-]*$", "", before[:300])


def _starts_row(words: list[str]) -> bool:
    numbers = all(word.isascii() and word.isdecimal() and len(word) < 20 for word in words[:2])
    return len(words) > 2 and numbers and DTYPES.find(words[2]) is not None


def _parse_row(number: int, words: list[str], run: Run) -> Row | None:
    rest, columns = words[3:], run.figure_columns()
    reduction = rest.pop(0).lower() if rest and not _NUMBER.fullmatch(rest[0]) else ""
    numbers = [word for word in rest if _NUMBER.fullmatch(word)]
    has_root = "root" in run.header if run.header else len(numbers) % len(columns) == 1
    root = numbers.pop(0) if has_root and numbers else "-1"
    if len(numbers) < len(columns) or not root.lstrip("-").isdecimal() or any("," in word for word in rest):
        return None
    starts = range(0, min(len(numbers) // len(columns), 2) * len(columns), len(columns))
    figures = [dict(zip(columns, numbers[start:], strict=False)) for start in starts]
    return Row(number, int(words[0]), int(words[1]), DTYPES.get(words[2]), reduction, int(root), figures)


class _Parser:
    def __init__(self) -> None:
        self.runs = [Run()]
        # Other output can split a row over several lines, so a row is parsed only when the next one starts.
        self._pending_row: tuple[int, list[str]] | None = None

    def finish_row(self) -> None:
        if self._pending_row:
            run, (number, words) = self.runs[-1], self._pending_row
            if row := _parse_row(number, words, run):
                run.rows.append(row)
            else:
                run.unreadable.append(number)
        self._pending_row = None

    def _run_for_heading(self) -> Run:
        """A heading after a table starts the next run."""
        self.finish_row()
        if self.runs[-1].header or self.runs[-1].rows or self.runs[-1].unreadable or self.runs[-1].failure:
            self.runs.append(Run())
        return self.runs[-1]

    def _read_heading(self, line: str, words: list[str]) -> None:
        if rank := _RANK.search(line):
            run = self._run_for_heading()
            run.groups.setdefault(int(rank[2] or 0), {})[int(rank[1][:9])] = rank[3] or ""
            run.devices[rank[4].strip()] = None
        elif "algbw" in words and words[0] in ("size", "bytes"):
            earlier, run = self.runs[-1], self._run_for_heading()
            if run is not earlier and not earlier.has_ended:  # The header is only repeated.
                run.program, run.is_named = earlier.program, earlier.is_named
                run.groups, run.devices = earlier.groups, earlier.devices
            run.header = words
        elif "nthread" in words or "nccl-tests version" in line:
            self._run_for_heading()
        elif ended := re.search(r"Out of bounds values\s*:\s*(\d{1,18})", line):
            self.finish_row()
            self.runs[-1].has_ended, self.runs[-1].out_of_bounds = True, int(ended[1])
        elif (program := _PROGRAM.search(line)) and "concluded" not in line and not self._pending_row:
            run = self._run_for_heading()
            if not run.is_named:
                run.program, run.is_named = program[1], "test starting" in line

    def read(self, number: int, whole_line: str) -> None:
        line = _without_debug_output(whole_line, self.runs[-1])
        words = line.split()
        if _starts_row(words):
            self.finish_row()
            self._pending_row = number, words
        elif words and self._pending_row and all(map(_NUMBER.fullmatch, words[:4])):
            self._pending_row[1].extend(words)
        elif words and words[0].isdecimal() and len(words) > 8 and self.runs[-1].header:
            self.runs[-1].unreadable.append(number)
        elif words := line.lower().lstrip("# ").split():
            self._read_heading(line, words)
        if re.search("Test (NCCL|CUDA) failure|Test timeout", whole_line):
            self.runs[-1].failure = self.runs[-1].failure or whole_line.strip()[:300]
        if version := _VERSION.search(whole_line):
            numbers = version[2] or ".".join(str(int(part[:9])) for part in version.groups()[3:])
            self.runs[-1].library = (version[1] or version[3]).lower(), numbers


def parse_runs(text: str) -> Iterator[Run]:
    parser = _Parser()
    for number, line in enumerate(text.split("\n"), 1):
        parser.read(number, _LAUNCHER_PREFIX.sub("", line[:_MAX_LINE_LENGTH]))
    parser.finish_row()
    return (run for run in parser.runs if run.rows or run.unreadable or run.failure or run.header)
