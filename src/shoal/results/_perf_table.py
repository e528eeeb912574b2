"""aiconfigurator's nccl_perf tables. message_size is elements of the whole buffer, and latency milliseconds."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from shoal._names import folded, quoted
from shoal.errors import UsageError
from shoal.ops import DTYPES, ELEMENT_BYTES, OPERATIONS
from shoal.results._csv import as_text
from shoal.results._model import GOOD, Environment, Measurement, Results
from shoal.results._sheet import decimal_mark, find_header, parse_count, parse_number, rows_of

MAX_ROWS = 1_000_000
_NEEDED = ("op_name", "nccl_dtype", "num_gpus", "message_size", "latency")
_COLUMNS = ("framework", "version", "device", "op_name", "kernel_source", *_NEEDED[1:])
_NAMES = {
    "all_reduce": "all_reduce",
    "all_gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "all_to_all": "alltoall",
}

_OWN_DTYPES = ("int8", "float16", "bfloat16")

Cells = dict[str, str]


def looks_like_a_table(text: str) -> bool:
    return find_header(text, _NEEDED) is not None


def _measurement(cells: Cells, where: str, mark: str) -> Measurement:
    operation = OPERATIONS.get(cells["opname"], f"{where}: op_name")
    dtype = DTYPES.get(cells["nccldtype"], f"{where}: nccl_dtype")
    ranks, elements = parse_count(cells["numgpus"]), parse_count(cells["messagesize"])
    milliseconds = parse_number(cells["latency"], mark)
    if not ranks or ranks >= 1 << 31:
        raise UsageError(f"{where}: num_gpus: {quoted(cells['numgpus'])} is not a number of ranks")
    if elements is None:
        raise UsageError(f"{where}: message_size: {quoted(cells['messagesize'])} is not a number of elements")
    if milliseconds is None or not (milliseconds == 0 or 1e-8 < milliseconds < 1e11):
        raise UsageError(
            f"{where}: latency: {quoted(cells['latency'])} is not a time in milliseconds, 0 or more"
        )
    backend = cells.get("kernelsource", "").lower() or "nccl"
    if backend == "oneccl":  # Its tables have other meanings.
        backend, dtype = "ccl", "bfloat16" if dtype == "float16" else dtype
        elements *= ranks if operation == "all_gather" else 1
    return Measurement(
        backend=backend,
        device=cells.get("device", ""),
        operation=operation,
        reduction="sum" if "reduce" in operation else "",
        dtype=dtype,
        size_bytes=min(elements * ELEMENT_BYTES[dtype], 1 << 70),
        ranks=ranks,
        status="unchecked",
        time_seconds=milliseconds / 1e3 or None,
        place=where.rpartition(", ")[2],
    )


def _results(rows: Iterable[tuple[str, Cells]], path: Path, header: str = "") -> list[Results]:
    """One for each device and library version, so that they are never mixed."""
    kept: list[tuple[str, Cells]] = []
    for where, cells in rows:
        if missing := [name for name in _NEEDED if folded(name) not in cells]:
            raise UsageError(
                f"{path}{header}: the header lacks the column {missing[0]}; it needs {', '.join(_NEEDED)}"
            )
        kept.append((where, cells))
    if not kept:
        raise UsageError(f"{path}: the table has no rows")
    mark = decimal_mark(cells["latency"] for _, cells in kept)
    if mark is None:
        where, cells = next(row for row in kept if "," in row[1]["latency"])
        raise UsageError(f"{where}: latency: {quoted(cells['latency'])} reads two ways; use a decimal point")
    systems: dict[tuple[str, str], Results] = {}
    for where, cells in kept:
        measurement = _measurement(cells, where, mark)
        device, version = key = measurement.device, cells.get("version", "")
        if key not in systems:
            systems[key] = Results(
                source=path.name, environment=Environment(devices=[device] if device else [])
            )
        if version:
            systems[key].environment.versions[measurement.backend] = version
        systems[key].add(measurement)
    if len(systems) > 1:
        for key, results in systems.items():
            results.source += f" ({' '.join(key).strip()})"
    return list(systems.values())


def parse_table(text: str, path: Path) -> list[Results]:
    if text.count("\n") > MAX_ROWS + 1:
        raise UsageError(f"{path}: more than the limit of {MAX_ROWS} rows")
    rows = ((f"{path}, line {line}", cells) for line, cells in rows_of(text, path, _NEEDED))
    return _results(rows, path, f", line {(find_header(text, _NEEDED) or (0,))[0] + 1}")


def parse_parquet(content: bytes, path: Path) -> list[Results]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UsageError(f"{path}: reading Parquet takes pyarrow; run `pip install pyarrow`") from None
    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(content))
        if file.metadata.num_rows > MAX_ROWS:
            raise UsageError(f"{path}: more than the limit of {MAX_ROWS} rows")
        wanted = [name for name in file.schema_arrow.names if folded(name) in map(folded, _COLUMNS)]
        records = file.read(wanted, use_threads=False).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(f"{path}: not a valid Parquet file: {error}") from None
    rows = (
        {folded(name): "" if value is None else str(value) for name, value in row.items()} for row in records
    )
    return _results(((f"{path}, row {number}", cells) for number, cells in enumerate(rows, 1)), path)


def format_table(runs: Sequence[Results]) -> tuple[str, list[str]]:
    """The table, and what did not fit into it as it was."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_COLUMNS)
    notes: dict[str, None] = {}
    systems = set()
    for results in runs:
        # Of rows that repeat, aiconfigurator takes the first.
        for row in sorted(results.measurements, key=lambda row: row.dtype not in _OWN_DTYPES):
            if row.status not in GOOD or not row.time_seconds:
                notes["rows without a good result are left out"] = None
            elif row.operation not in _NAMES:
                notes[f"{row.operation} is left out, since aiconfigurator does not know it"] = None
            elif row.reduction not in ("", "sum"):
                notes["reductions other than sum are left out"] = None
            else:
                dtype, width = ("int8", 1) if ELEMENT_BYTES.get(row.dtype) == 1 else ("half", 2)
                if row.dtype not in _OWN_DTYPES:
                    notes[
                        f"{row.dtype} is written as the same bytes of {dtype}, which aiconfigurator knows"
                    ] = None
                version = results.environment.versions.get(row.backend, "")
                source = "NCCL" if row.backend == "nccl" else row.backend
                systems.add((source, version, row.device, row.variant))
                names = (
                    row.framework or "unknown",
                    version,
                    row.device,
                    _NAMES[row.operation],
                    source,
                    dtype,
                )
                writer.writerow(
                    [
                        *map(as_text, names),
                        row.ranks,
                        row.size_bytes // width,
                        f"{row.time_seconds * 1e3:.6g}",
                    ]
                )
    if len(systems) > 1:
        notes["it mixes backends or systems, and aiconfigurator takes the first of rows that repeat"] = None
    return text.getvalue(), list(notes)
