"""Opens a file of results, whichever tool wrote it."""

from collections.abc import Sequence
from pathlib import Path

from shoal._files import decode, read_bytes
from shoal.errors import UsageError
from shoal.results._json import parse_results
from shoal.results._model import Results
from shoal.results._nccl_log import parse_log
from shoal.results._perf_table import looks_like_a_table, parse_parquet, parse_table
from shoal.results._timings import looks_like_timings, parse_timings
from shoal.units import MIB

MAX_BYTES = 256 * MIB


def read_results(path: Path, operation: str | None = None, ranks: int | None = None) -> list[Results]:
    """One for each run or system in the file. `operation` and `ranks` serve logs that do not say."""
    content = read_bytes(path, MAX_BYTES)
    if content.startswith(b"PAR1"):
        return parse_parquet(content, path)
    if content.startswith((b"PK\x03\x04", b"\x1f\x8b")):
        raise UsageError(f"{path}: a spreadsheet or an archive; save it as CSV, or unpack it")
    text = decode(content, path)
    if text.lstrip().startswith("{") or path.suffix.lower() == ".json":
        return [parse_results(text, path)]
    if looks_like_a_table(text):
        return parse_table(text, path)
    if looks_like_timings(text):
        return parse_timings(text, path)
    if runs := parse_log(text, path, operation, ranks):
        return runs
    raise UsageError(
        f"{path}: no measurements found; expected Shoal's JSON, an nccl-tests log or an nccl_perf table"
    )


def read_files(
    paths: Sequence[Path], operation: str | None = None, ranks: int | None = None
) -> list[Results]:
    """Files of one name are told apart by their folders."""
    runs = []
    for path in paths:
        for results in read_results(path, operation, ranks):
            if any(other.name == path.name and other != path for other in paths):
                results.source = str(path.parent / results.source)
            runs.append(results)
    return runs
