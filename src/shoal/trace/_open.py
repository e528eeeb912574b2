"""Finds the traces or dumps among some paths."""

import os
from collections.abc import Sequence
from pathlib import Path

from shoal.errors import UsageError
from shoal.trace._dumps import RANK_IN_NAME, read_dumps
from shoal.trace._model import Trace
from shoal.trace._read import SEGMENT, TRACE_FILE, Reader


def _files_in(path: Path) -> list[Path]:
    try:
        if not path.is_dir():
            path.stat()
            return [path]
        return [
            path / name
            for name in sorted(os.listdir(path))
            if TRACE_FILE.fullmatch(name) or RANK_IN_NAME.search(name)
        ]
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}") from None


def files_among(paths: Sequence[Path]) -> list[Path]:
    return list(dict.fromkeys(file for path in paths for file in _files_in(path)))


def open_trace(paths: Sequence[Path], reader: Reader | None = None) -> Trace:
    files = files_among(paths)
    where = str(paths[0]) + (" and the others" if paths[1:] else "")
    if any(SEGMENT.fullmatch(file.name) for file in files):
        return (reader or Reader()).read(files, where)
    if not (files := [file for file in files if not file.is_dir() and not TRACE_FILE.fullmatch(file.name)]):
        raise UsageError(
            f"{where}: no trace or flight-recorder dump is there; was the job run with SHOAL_TRACE set?"
        )
    return read_dumps(files, where)
