"""Reads the logs of nccl-tests.

Before 2025 a log does not name its collective, and people often shorten its list of ranks. Both are inferred from
the rows: the printed bus bandwidth, times the time, divided by the size, is the collective's bus factor, such as
2 (n - 1) / n for an all_reduce of n ranks.
"""

import math
import re
from collections import Counter
from pathlib import Path

from shoal._names import normalize_name
from shoal._readers import InputFile
from shoal.errors import UsageError
from shoal.ops import ELEMENT_BYTES, IN_BLOCKS, OPERATIONS, REDUCING, REDUCTIONS, ROOTED, bus_factor
from shoal.results._nccl_log_parser import Row, Run, parse_runs
from shoal.results._schema import Environment, Measurement, Results, Status

_LOG_WORDS = re.compile(r"busbw|nThread|Out of bounds|N/A")


def recognizes(file: InputFile) -> bool:
    return bool(_LOG_WORDS.search(file.text))


def _number(figures: dict[str, str], column: str) -> float | None:
    try:
        value = float(figures.get(column, ""))
    except ValueError:
        return None
    return value if math.isfinite(value) and value >= 0 else None


def _precision(text: str) -> float:
    """Returns the place value of a number's last printed digit."""
    digits, _, exponent = text.lower().partition("e")
    return 10.0 ** min(int(exponent or 0) - len(digits.partition(".")[2]), 30)


def _seconds_per_unit(run: Run) -> float:
    return 1e-3 if run.header[:1] == ["bytes"] else 1e-6  # The layout of 2017 has milliseconds.


def _seconds(run: Run, figures: dict[str, str]) -> float | None:
    time = _number(figures, "time")
    return time * _seconds_per_unit(run) if time and 1e-4 < time < 1e11 else None


def _factor_range(run: Run, row: Row) -> tuple[float, float]:
    """Returns the lowest and the highest bus factor that the row's rounded numbers allow."""
    figures = row.figures[0]
    time, bandwidth = _number(figures, "time"), _number(figures, "busbw")
    if not (time and row.size and bandwidth is not None):
        return 0, math.inf
    low, high = (
        (bandwidth + sign * _precision(figures["busbw"])) * (time + sign * _precision(figures["time"]))
        for sign in (-0.51, 0.51)  # Rounding is off by half a digit at most.
    )
    scale = 1e9 * _seconds_per_unit(run) / row.size
    return low * scale, high * scale


def _narrowest_factor_range(run: Run) -> tuple[float, float]:
    return min((_factor_range(run, row) for row in run.rows), key=lambda ends: ends[1] - ends[0])


def _blocks_in(row: Row) -> int:
    """For a collective with a block for each rank, the size is the count times the number of ranks."""
    return row.size // (row.count * ELEMENT_BYTES[row.dtype]) if row.count else 1


def _possible_operations(run: Run) -> list[str]:
    row = max(run.rows, key=lambda row: row.size)
    reduces = row.reduction not in ("", "none")
    low, high = _narrowest_factor_range(run)
    listed = len(run.groups.get(0, ()))
    fitting = [
        operation
        for operation in OPERATIONS
        if operation not in ("barrier", "all_to_all_v")
        and (operation in ROOTED) == (row.root >= 0)
        and (operation in IN_BLOCKS) == (_blocks_in(row) > 1)
        and ((operation in REDUCING) == reduces or operation == "send_recv")
    ]
    # Only all_reduce has a factor above 1: from 3 ranks on, 4/3 or more.
    if low > 1 or (listed > 2 and high < 1.2):
        return [operation for operation in fitting if (operation == "all_reduce") == (low > 1)]
    return fitting


def _infer_operation(run: Run, path: Path, given: str | None) -> str:
    named = "all_gather" if run.program == "hypercube" else OPERATIONS.find(run.program)
    if named and run.is_named:
        return named
    candidates = _possible_operations(run)
    # nccl-tests' uneven all-to-all has the columns of the even one.
    for hint in filter(None, (given, named)):
        if not candidates or hint.removesuffix("_v") in candidates:
            return hint
    if len(candidates) == 1:
        return candidates[0]
    for file_name in (path.name, path.resolve().parent.name):
        found = {
            normalize_name(name): name
            for name in candidates or OPERATIONS
            if normalize_name(name) in normalize_name(file_name)
        }
        # A name that is only part of another does not count, as "gather" is part of "allgather".
        whole = [name for key, name in found.items() if sum(key in other for other in found) == 1]
        if len(whole) == 1:
            return whole[0]
    raise UsageError(
        f"{path}, line {run.rows[0].line}: the log does not name its collective, which could be "
        f"{' or '.join(candidates) or 'any'}; put it in the file's name, or pass --collective to shoal report"
    )


def _infer_ranks(run: Run, operation: str, path: Path, given: int | None, notes: list[str]) -> int:
    members = run.groups.get(0, {})
    listed = max(members, default=-1) + 1 if len(run.groups) == 1 else len(members)
    low, high = _narrowest_factor_range(run)
    counted = _blocks_in(max(run.rows, key=lambda row: row.size))
    for ranks in (counted if counted > 1 else 0, given, listed):
        if ranks and low <= bus_factor(operation, ranks) <= high:
            return ranks
    passes = 2 if operation == "all_reduce" else 1
    if bus_factor(operation, 4) != 1 and high < passes:  # Solves factor = passes * (n - 1) / n for n.
        ranks = math.floor(passes / (passes - high))
        if ranks == math.ceil(passes / (passes - max(low, 0))):
            notes.append(f"the log lists {listed} ranks, but its bandwidths are those of {ranks}")
            return ranks
    if given:
        return given
    raise UsageError(
        f"{path}, line {run.rows[0].line}: the log lists {listed} ranks, which does not fit its bandwidths for "
        f"{operation}; pass --ranks to shoal report"
    )


def _status(run: Run, row: Row) -> tuple[Status, str]:
    counts = [count for part in row.figures if (count := _number(part, "#wrong")) is not None]
    if any(counts):
        return "wrong", f"{max(counts):.0f} wrong elements"
    has_error = any(_number(row.figures[0], column) is not None for column in ("error", "res", "delta"))
    if run.out_of_bounds and not any(_number(part, "#wrong") for each in run.rows for part in each.figures):
        return "wrong", "the run had values out of bounds, at this size or another"
    return "correct" if counts or has_error else "unchecked", ""


def _to_results(run: Run, file: InputFile) -> Results:
    path = file.path
    if not run.rows:
        cause = f"line {run.unreadable[0]} is not a whole row" if run.unreadable else "it has no rows"
        note = f"{run.program or 'a run'}: {run.failure or cause}"
        return Results(source=path.name, complete=False, notes=[note])
    notes = [run.failure] if run.failure else []
    operation = _infer_operation(run, path, file.operation)
    ranks = _infer_ranks(run, operation, path, file.ranks, notes)
    for given, found in ((file.operation, operation), (file.ranks, ranks)):
        if given not in (None, found):
            notes.append(f"the log shows {found}, not {given}")
    members = run.groups.get(0, {})
    hosts = list(dict.fromkeys(filter(None, members.values())))
    nodes = len(hosts) if hosts and len(members) == ranks else None
    devices = list(filter(None, run.devices))
    factor = bus_factor(operation, ranks)
    if odd := [row.line for row in run.rows if not (ends := _factor_range(run, row))[0] <= factor <= ends[1]]:
        notes.append(
            f"on {len(odd)} rows the bus bandwidth does not follow from size and time, first on line {odd[0]}"
        )
    if cut := run.unreadable:
        notes.append(f"{len(cut)} rows are cut short or unreadable, first on line {min(cut)}")
    if "cputime" in run.header:
        notes.append("the log's times are those that the CPU took to issue the calls")
    versions = dict([run.library] if run.library else [])
    environment = Environment(ranks=ranks, nodes=nodes, hosts=hosts, devices=devices, versions=versions)
    results = Results(source=path.name, complete=run.has_ended, notes=notes, environment=environment)
    for row in run.rows:
        status, detail = _status(run, row)
        results.add(
            Measurement(
                backend=run.library[0] if run.library else "nccl",
                device=devices[0] if devices else "",
                operation=operation,
                reduction=(REDUCTIONS.find(row.reduction) or row.reduction) if operation in REDUCING else "",
                dtype=row.dtype,
                size_bytes=row.size,
                ranks=ranks,
                nodes=nodes,
                groups=max(len(run.groups), 1),
                variant="hypercube" if run.program == "hypercube" else "",
                status=status,
                detail=detail,
                time_seconds=_seconds(run, row.figures[0]),
                in_place_seconds=_seconds(run, row.figures[1]) if len(row.figures) > 1 else None,
            )
        )
    return results


def read(file: InputFile) -> list[Results]:
    runs = [_to_results(run, file) for run in parse_runs(file.text)]
    kinds = Counter((row.operation, row.ranks) for results in runs for row in results.measurements[:1])
    # Repeats of a collective get numbers, since they may differ in settings that the log does not show.
    for number, results in enumerate(runs, 1) if max(kinds.values(), default=0) > 1 else ():
        results.source += f" (run {number})"
    return runs
