"""Reads files as people save them, and writes them so that a crash leaves the old content."""

import codecs
import os
import re
from pathlib import Path

from shoal.errors import UsageError
from shoal.units import format_size

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# What word processors, web pages, DOS and shared disks leave in a text.
_PLAIN = {0: " ", 0xA0: " ", 0x202F: " ", 0x2009: " ", 0x200B: None, 0xFEFF: None, 0x1A: None}


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = b"" if os.fstat(file.fileno()).st_size > limit else file.read(limit + 1)
            too_long = len(content) > limit or os.fstat(file.fileno()).st_size > limit
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}") from None
    if too_long:
        raise UsageError(f"{path}: larger than the limit of {format_size(limit)}")
    return content


def _encoding_of(content: bytes) -> str:
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return encoding
    head = content[:64]
    if head and head[1::2].count(0) > len(head) // 3:
        return "utf-16-le"
    return "utf-16-be" if head and head[::2].count(0) > len(head) // 3 else "utf-8"


def decode(content: bytes, path: Path) -> str:
    try:
        text = content.decode(_encoding_of(content))
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")
    if re.search("[\x01-\x06]", text[:4096]):
        raise UsageError(f"{path}: not a text file")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").translate(_PLAIN)
    if not text.strip():
        raise UsageError(f"{path}: the file is empty")
    return text


def read_text(path: Path, limit: int) -> str:
    return decode(read_bytes(path, limit), path)


def check_writable(path: Path) -> None:
    """So that a long run does not end in a file that cannot be written."""
    folder = path.resolve().parent
    if path.is_dir():
        raise UsageError(f"{path}: cannot be written: it is a folder")
    if not folder.is_dir():
        raise UsageError(f"{path}: cannot be written: there is no folder {path.parent}")
    if not os.access(path if is_stream(path) else folder, os.W_OK):
        raise UsageError(f"{path}: cannot be written: permission denied")


def is_stream(path: Path) -> bool:
    """Such as a pipe or /dev/stdout, which cannot be replaced."""
    return path.exists() and (not path.is_file() or path.parent in (Path("/dev"), Path("/dev/fd")))


def write_text(path: Path, text: str) -> None:
    content = text.encode(errors="replace")
    target = path.resolve()
    draft = target.with_name(f".{target.name[:100]}.{os.getpid()}.tmp")
    try:
        if is_stream(path):
            with path.open("ab") as stream:
                stream.write(content)
            return
        try:
            draft.write_bytes(content)
            if target.exists():
                draft.chmod(target.stat().st_mode & 0o777)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"{path}: cannot be written: {error.strerror}") from None
