"""Reads text files in any common encoding, and writes files so that a crash leaves the old content."""

import os
import re
from pathlib import Path

from shoal.errors import UsageError
from shoal.units import format_size

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le", "utf-16-be", "cp1252"]
# An ANSI code, such as a colour. In UTF-16 and UTF-32, NULs lie between its bytes.
_ANSI_CODE = re.compile(rb"\x1b(\0{0,3})\[\1(?:[0-9;]\1){0,40}[A-Za-z]\1")
# NUL (from network file systems), no-break and thin spaces, the zero-width space, the BOM and DOS's Ctrl-Z.
_INVISIBLE = {0: " ", 0xA0: " ", 0x202F: " ", 0x2009: " ", 0x200B: None, 0xFEFF: None, 0x1A: None}


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            # A pipe has no size, so the length of what was read is checked too.
            too_long = os.fstat(file.fileno()).st_size > limit or len(content := file.read(limit + 1)) > limit
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}") from None
    if too_long:
        raise UsageError(f"{path}: larger than the limit of {format_size(limit)}")
    return content


def decode(content: bytes, path: Path) -> str:
    """Returns the text with Unix line ends and plain spaces, and without colours."""
    import chardet

    # chardet takes a file with ANSI codes or runs of NULs for binary data, so it is shown neither.
    content = _ANSI_CODE.sub(b"", content)
    found = chardet.detect(
        content.replace(bytes(8), b""), include_encodings=_ENCODINGS, max_bytes=len(content) + 1
    )
    text = content.decode(found["encoding"] or "utf-8", errors="replace")
    if re.search("[\x01-\x06]", text[:4096]):
        raise UsageError(f"{path}: not a text file")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").translate(_INVISIBLE)
    if not text.strip():
        raise UsageError(f"{path}: the file is empty")
    return text


def read_text(path: Path, limit: int) -> str:
    return decode(read_bytes(path, limit), path)


def check_writable(path: Path) -> None:
    """Commands call this first, so that a long run does not end with a file that cannot be written."""
    folder = path.resolve().parent
    if path.is_dir():
        raise UsageError(f"{path}: cannot be written: it is a folder")
    if not folder.is_dir():
        raise UsageError(f"{path}: cannot be written: there is no folder {path.parent}")
    if not os.access(path if is_stream(path) else folder, os.W_OK):
        raise UsageError(f"{path}: cannot be written: permission denied")


def is_stream(path: Path) -> bool:
    """Whether `path` is a pipe or a device such as /dev/stdout, which cannot be replaced by renaming."""
    return path.exists() and (not path.is_file() or path.parent in (Path("/dev"), Path("/dev/fd")))


def write_text(path: Path, text: str) -> None:
    content = text.encode(errors="replace")
    target = path.resolve()
    temporary = target.with_name(f".{target.name[:100]}.{os.getpid()}.tmp")
    try:
        if is_stream(path):
            with path.open("ab") as stream:
                stream.write(content)
            return
        try:
            temporary.write_bytes(content)
            if target.exists():
                temporary.chmod(target.stat().st_mode & 0o777)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"{path}: cannot be written: {error.strerror}") from None
