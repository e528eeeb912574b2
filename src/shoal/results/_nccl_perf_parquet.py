"""Reads aiconfigurator's nccl_perf tables from Parquet files."""

import io

from shoal._names import normalize_name
from shoal._readers import InputFile, check_row_count
from shoal.errors import UsageError
from shoal.results._nccl_perf import COLUMNS, REQUIRED_COLUMNS, parse_rows
from shoal.results._schema import Results
from shoal.results._spreadsheet import Row, check_rows


def recognizes(file: InputFile) -> bool:
    return file.content.startswith(b"PAR1")


def read(file: InputFile) -> list[Results]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UsageError(f"{file.path}: reading Parquet takes pyarrow; run `pip install pyarrow`") from None
    try:
        table = pyarrow.parquet.ParquetFile(io.BytesIO(file.content))
        check_row_count(file.path, table.metadata.num_rows)
        known = set(map(normalize_name, COLUMNS))
        wanted = [name for name in table.schema_arrow.names if normalize_name(name) in known]
        records = table.read(wanted, use_threads=False).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(f"{file.path}: not a valid Parquet file: {error}") from None
    rows = []
    for number, record in enumerate(records, 1):
        cells = {normalize_name(name): "" if value is None else str(value) for name, value in record.items()}
        rows.append(Row(file.path, f"row {number}", cells))
    return parse_rows(check_rows(rows, REQUIRED_COLUMNS, file.path))
