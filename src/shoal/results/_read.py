"""Reads files of results, in any format that `shoal._readers` lists."""

from collections.abc import Sequence
from pathlib import Path

from shoal._readers import InputFile, find_reader, unknown_format
from shoal.results._schema import Results


def read_results(path: Path, operation: str | None = None, ranks: int | None = None) -> list[Results]:
    """Returns one `Results` for each run or system. `operation` and `ranks` are for logs that lack them."""
    file = InputFile(path, operation, ranks)
    reader = find_reader(file, "results")
    runs: list[Results] = reader.read(file) if reader else []
    if not runs:
        raise unknown_format(path, "results")
    return runs


def read_files(
    paths: Sequence[Path], operation: str | None = None, ranks: int | None = None
) -> list[Results]:
    """Where two files have the same name, the `source` of their results includes the folder."""
    runs = []
    for path in paths:
        for results in read_results(path, operation, ranks):
            if any(other.name == path.name and other != path for other in paths):
                results.source = str(path.parent / results.source)
            runs.append(results)
    return runs
