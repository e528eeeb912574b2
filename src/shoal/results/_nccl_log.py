"""Turns the runs of an nccl-tests log into results.

Before 2025 a log does not name its collective, and people shorten its list of ranks. Both are settled against the
rows: the printed bus bandwidth, times the time, over the size, is the collective's bus factor.
"""

import math
from collections import Counter
from pathlib import Path

from shoal._names import folded
from shoal.errors import UsageError
from shoal.ops import ELEMENT_BYTES, IN_BLOCKS, OPERATIONS, REDUCING, REDUCTIONS, ROOTED, bus_factor
from shoal.results._model import Environment, Measurement, Results, Status
from shoal.results._nccl_text import Row, Run, runs_in


def _figure(block: dict[str, str], column: str) -> float | None:
    try:
        value = float(block.get(column, ""))
    except ValueError:
        return None
    return value if math.isfinite(value) and value >= 0 else None


def _last_digit(text: str) -> float:
    digits, _, exponent = text.lower().partition("e")
    return 10.0 ** min(int(exponent or 0) - len(digits.partition(".")[2]), 30)


def _unit(run: Run) -> float:
    return 1e-3 if run.header[:1] == ["bytes"] else 1e-6  # The first layout has milliseconds.


def _seconds(run: Run, block: dict[str, str]) -> float | None:
    time = _figure(block, "time")
    return time * _unit(run) if time and 1e-4 < time < 1e11 else None


def _factor_range(run: Run, row: Row) -> tuple[float, float]:
    """The bus factors that the row's rounded figures allow."""
    block = row.blocks[0]
    time, bandwidth = _figure(block, "time"), _figure(block, "busbw")
    if not (time and row.size and bandwidth is not None):
        return 0, math.inf
    low, high = (
        (bandwidth + sign * _last_digit(block["busbw"])) * (time + sign * _last_digit(block["time"]))
        for sign in (-0.51, 0.51)
    )
    scale = 1e9 * _unit(run) / row.size
    return low * scale, high * scale


def _sharpest_range(run: Run) -> tuple[float, float]:
    return min((_factor_range(run, row) for row in run.rows), key=lambda ends: ends[1] - ends[0])


def _blocks_in(row: Row) -> int:
    return row.size // (row.count * ELEMENT_BYTES[row.dtype]) if row.count else 1


def _candidates(run: Run) -> list[str]:
    row = max(run.rows, key=lambda row: row.size)
    reduces = row.reduction not in ("", "none")
    low, high = _sharpest_range(run)
    listed = len(run.groups.get(0, ()))
    fitting = [
        operation
        for operation in OPERATIONS
        if operation not in ("barrier", "all_to_all_v")
        and (operation in ROOTED) == (row.root >= 0)
        and (operation in IN_BLOCKS) == (_blocks_in(row) > 1)
        and ((operation in REDUCING) == reduces or operation == "send_recv")
    ]
    if low > 1 or (listed > 2 and high < 1.2):
        return [operation for operation in fitting if (operation == "all_reduce") == (low > 1)]
    return fitting


def _operation(run: Run, path: Path, given: str | None) -> str:
    named = "all_gather" if run.program == "hypercube" else OPERATIONS.find(run.program)
    if named and run.is_named:
        return named
    candidates = _candidates(run)
    # nccl-tests' uneven all-to-all has the columns of the even one.
    for hint in filter(None, (given, named)):
        if not candidates or hint.removesuffix("_v") in candidates:
            return hint
    if len(candidates) == 1:
        return candidates[0]
    for place in (path.name, path.resolve().parent.name):
        found = [name for name in candidates or OPERATIONS if folded(name) in folded(place)]
        # "allgather" holds "gather" too.
        whole = [
            name
            for name in found
            if not any(name != other and folded(name) in folded(other) for other in found)
        ]
        if len(whole) == 1:
            return whole[0]
    raise UsageError(
        f"{path}, line {run.rows[0].line}: the log does not name its collective, which could be "
        f"{' or '.join(candidates) or 'any'}; put it in the file's name, or pass --collective to shoal report"
    )


def _ranks(run: Run, operation: str, path: Path, given: int | None, notes: list[str]) -> int:
    members = run.groups.get(0, {})
    listed = max(members, default=-1) + 1 if len(run.groups) == 1 else len(members)
    low, high = _sharpest_range(run)
    counted = _blocks_in(max(run.rows, key=lambda row: row.size))
    for ranks in (counted if counted > 1 else 0, given, listed):
        if ranks and low <= bus_factor(operation, ranks) <= high:
            return ranks
    passes = 2 if operation == "all_reduce" else 1
    if bus_factor(operation, 4) != 1 and high < passes:
        fewest, most = math.ceil(passes / (passes - max(low, 0))), math.floor(passes / (passes - high))
        if fewest == most:
            notes.append(f"the log lists {listed} ranks, but its bandwidths are those of {most}")
            return most
    if given:
        return given
    raise UsageError(
        f"{path}, line {run.rows[0].line}: the log lists {listed} ranks, which does not fit its bandwidths for "
        f"{operation}; pass --ranks to shoal report"
    )


def _status(run: Run, row: Row) -> tuple[Status, str]:
    counts = [count for block in row.blocks if (count := _figure(block, "#wrong")) is not None]
    if any(counts):
        return "wrong", f"{max(counts):.0f} wrong elements"
    has_error = any(_figure(row.blocks[0], column) is not None for column in ("error", "res", "delta"))
    is_told_apart = (
        any(_figure(block, "#wrong") for other in run.rows for block in other.blocks)
        if run.out_of_bounds
        else True
    )
    if not is_told_apart:
        return "wrong", "the run had values out of bounds, at this size or another"
    return "correct" if counts or has_error else "unchecked", ""


def _results(run: Run, path: Path, operation: str | None, ranks: int | None) -> Results:
    if not run.rows:
        cause = f"line {run.unreadable[0]} is not a whole row" if run.unreadable else "it has no rows"
        return Results(
            source=path.name, complete=False, notes=[f"{run.program or 'a run'}: {run.failure or cause}"]
        )
    notes = [run.failure] if run.failure else []
    asked = operation, ranks
    operation = _operation(run, path, operation)
    ranks = _ranks(run, operation, path, ranks, notes)
    notes += [
        f"the log shows {found}, not {hint}"
        for hint, found in zip(asked, (operation, ranks), strict=True)
        if hint not in (None, found)
    ]
    members = run.groups.get(0, {})
    hosts = list(dict.fromkeys(filter(None, members.values())))
    nodes = len(hosts) if hosts and len(members) == ranks else None
    devices = list(filter(None, run.devices))
    factor = bus_factor(operation, ranks)
    if odd := [row.line for row in run.rows if not (ends := _factor_range(run, row))[0] <= factor <= ends[1]]:
        notes.append(
            f"on {len(odd)} rows the bus bandwidth does not follow from size and time, first on line {odd[0]}"
        )
    if run.unreadable:
        notes.append(
            f"{len(run.unreadable)} rows are cut short or unreadable, first on line {min(run.unreadable)}"
        )
    if "cputime" in run.header:
        notes.append("the times are the CPU's, for issuing the calls")
    results = Results(
        source=path.name,
        complete=run.out_of_bounds is not None,
        notes=notes,
        environment=Environment(
            ranks=ranks,
            nodes=nodes,
            hosts=hosts,
            devices=devices,
            versions=dict([run.library] if run.library else []),
        ),
    )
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
                time_seconds=_seconds(run, row.blocks[0]),
                in_place_seconds=_seconds(run, row.blocks[1]) if len(row.blocks) > 1 else None,
            )
        )
    return results


def parse_log(text: str, path: Path, operation: str | None, ranks: int | None) -> list[Results]:
    runs = [_results(run, path, operation, ranks) for run in runs_in(text)]
    kinds = Counter((row.operation, row.ranks) for results in runs for row in results.measurements[:1])
    # Runs of one kind may differ in settings that the log does not show.
    for number, results in enumerate(runs, 1) if max(kinds.values(), default=0) > 1 else ():
        results.source += f" (run {number})"
    return runs
