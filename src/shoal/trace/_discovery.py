"""Finds the files of a trace among the user's paths, and passes them to the reader of their format."""

import os
from collections.abc import Sequence
from pathlib import Path

from shoal._readers import InputFile, find_reader, unknown_format
from shoal.errors import UsageError
from shoal.trace._model import Trace
from shoal.trace._read import SEGMENT, TRACE_FILE, TraceReader


def _is_foreign_trace(path: Path) -> bool:
    return not path.is_dir() and find_reader(InputFile(path), "trace") is not None


def _files_in(path: Path) -> list[Path]:
    try:
        if not path.is_dir():
            path.stat()
            return [path]
        files = [path / name for name in sorted(os.listdir(path))]
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}") from None
    return [file for file in files if TRACE_FILE.fullmatch(file.name) or _is_foreign_trace(file)]


def trace_files(paths: Sequence[Path]) -> list[Path]:
    """Replaces each folder with those of its files that are part of a trace."""
    return list(dict.fromkeys(file for path in paths for file in _files_in(path)))


def open_trace(paths: Sequence[Path], reader: TraceReader | None = None) -> Trace:
    """Reads Shoal's own trace with `reader`. If there is no such trace, all files must have one other format."""
    files = trace_files(paths)
    where = str(paths[0]) + (" and the others" if paths[1:] else "")
    if any(SEGMENT.fullmatch(file.name) for file in files):
        return (reader or TraceReader()).read(files, where)
    if not (files := [file for file in files if not TRACE_FILE.fullmatch(file.name)]):
        raise UsageError(
            f"{where}: no trace or flight-recorder dump is there; was the job run with SHOAL_TRACE set?"
        )
    if not (foreign := find_reader(InputFile(files[0]), "trace")):
        raise unknown_format(files[0], "trace")
    if others := [file for file in files if not foreign.recognizes(InputFile(file))]:
        raise unknown_format(others[0], "trace")
    trace: Trace = foreign.read(files, where)
    return trace
