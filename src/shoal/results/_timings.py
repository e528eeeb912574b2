"""A plain table of timings, as people make from their nccl-tests logs. Sizes are bytes of the whole buffer."""

from pathlib import Path

from shoal._names import folded, quoted
from shoal.errors import UsageError
from shoal.ops import DTYPES, OPERATIONS, REDUCING
from shoal.results._model import Environment, Measurement, Results
from shoal.results._perf_table import MAX_ROWS
from shoal.results._sheet import decimal_mark, find_header, parse_count, parse_number, rows_of

_NEEDED = ("op", "num_gpus", "bytes", "time_us")


def looks_like_timings(text: str) -> bool:
    return find_header(text, ("op", "bytes", "time_us", "num_nodes")) is not None


def _count(cells: dict[str, str], name: str, where: str, least: int, most: int) -> int:
    count = parse_count(cells[folded(name)])
    if count is None or not least <= count <= most:
        raise UsageError(
            f"{where}: {name}: {quoted(cells[folded(name)])} is not a whole number from {least} to {most}"
        )
    return count


def _measurement(cells: dict[str, str], path: Path, line: int, mark: str) -> Measurement:
    where = f"{path}, line {line}"
    operation, ranks = (
        OPERATIONS.get(cells["op"], f"{where}: op"),
        _count(cells, "num_gpus", where, 1, 1 << 24),
    )
    microseconds = parse_number(cells["timeus"], mark)
    if microseconds is None or not (microseconds == 0 or 1e-5 < microseconds < 1e14):
        raise UsageError(
            f"{where}: time_us: {quoted(cells['timeus'])} is not a time in microseconds, 0 or more"
        )
    return Measurement(
        backend=cells.get("backend") or "nccl",
        device=cells.get("device", ""),
        operation=operation,
        reduction="sum" if operation in REDUCING else "",
        dtype=DTYPES.get(cells.get("dtype") or "float32", f"{where}: dtype"),
        size_bytes=_count(cells, "bytes", where, 0, 1 << 53),
        ranks=ranks,
        nodes=_count(cells, "num_nodes", where, 1, ranks) if cells.get("numnodes") else None,
        status="wrong" if parse_count(cells.get("wrong", "")) else "unchecked",
        time_seconds=microseconds / 1e6 or None,
        place=f"line {line}",
    )


def parse_timings(text: str, path: Path) -> list[Results]:
    """One for each device and version."""
    if text.count("\n") > MAX_ROWS + 1:
        raise UsageError(f"{path}: more than the limit of {MAX_ROWS} rows")
    if not (rows := list(rows_of(text, path, _NEEDED))):
        raise UsageError(f"{path}: the table has no rows")
    if missing := [name for name in _NEEDED if folded(name) not in rows[0][1]]:
        header = find_header(text, _NEEDED) or (0, "")
        raise UsageError(
            f"{path}, line {header[0] + 1}: the header lacks the column {missing[0]}; it needs {', '.join(_NEEDED)}"
        )
    if (mark := decimal_mark(cells["timeus"] for _, cells in rows)) is None:
        line, cells = next(row for row in rows if "," in row[1]["timeus"])
        raise UsageError(
            f"{path}, line {line}: time_us: {quoted(cells['timeus'])} reads two ways; use a decimal point"
        )
    systems: dict[tuple[str, str], Results] = {}
    for line, cells in rows:
        row, version = _measurement(cells, path, line, mark), cells.get("version", "")
        if (row.device, version) not in systems:
            environment = Environment(devices=[row.device] if row.device else [])
            systems[row.device, version] = Results(source=path.name, environment=environment)
        if version:
            systems[row.device, version].environment.versions[row.backend] = version
        systems[row.device, version].add(row)
    return list(systems.values())
