"""Reads delimited text as spreadsheets save it, in any locale."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from shoal._names import folded
from shoal.errors import UsageError

_MAX_LINES_ABOVE_HEADER = 50
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.]\d{2,3})*[,.]\d{3}")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.IGNORECASE | re.ASCII)


def _cell(text: str) -> str:
    """Spreadsheets mark text as ="256" or '256."""
    text = text.strip()
    return text[2:-1] if text.startswith('="') and text.endswith('"') else text.removeprefix("'")


def find_header(text: str, columns: Collection[str]) -> tuple[int, str] | None:
    """The index and delimiter of the first line that names two of `columns`."""
    wanted = set(map(folded, columns))
    for index, line in enumerate(text.split("\n", _MAX_LINES_ABOVE_HEADER)[:_MAX_LINES_ABOVE_HEADER]):
        for delimiter in ",;\t|":
            if len(wanted & {folded(cell.strip("\"'# ")) for cell in line[:10_000].split(delimiter)}) >= 2:
                return index, delimiter
    return None


def rows_of(text: str, path: Path, columns: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number, and its cells by folded column name."""
    skipped, delimiter = find_header(text, columns) or (0, ",")
    reader = csv.reader(
        io.StringIO(text.split("\n", skipped)[-1]), delimiter=delimiter, skipinitialspace=True
    )
    try:
        header = [folded(_cell(name).lstrip("#")) for name in next(reader)]
        if twice := [name for name in columns if header.count(folded(name)) > 1]:
            raise UsageError(f"{path}, line {skipped + 1}: the column {twice[0]} appears twice")
        for raw in reader:
            cells, line = list(map(_cell, raw)), skipped + reader.line_num
            if not any(cells) or cells[0].startswith("#") or list(map(folded, cells)) == header:
                continue
            if any(cells[len(header) :]):
                raise UsageError(f"{path}, line {line}: {len(cells)} cells, but the header has {len(header)}")
            yield line, dict(zip(header, cells + [""] * len(header), strict=False))
    except csv.Error as error:
        raise UsageError(f"{path}, line {skipped + reader.line_num}: {error}") from None


def _ungrouped(text: str) -> str:
    return re.sub("[ '\u2019_]", "", text)


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Of one column. None if it has only numbers like 1,234, which read both ways."""
    in_doubt = False
    for cell in map(_ungrouped, cells):
        marks = re.findall("[,.]", cell)
        if len(set(marks)) == 2 or (len(marks) == 1 and not _GROUPED.fullmatch(cell)):
            return str(marks[-1])
        in_doubt |= "," in marks
    return None if in_doubt else "."


def parse_number(text: str, mark: str) -> float | None:
    whole, found, fraction = _ungrouped(text).partition(mark)
    if _GROUPED.fullmatch(whole):
        whole = re.sub("[,.]", "", whole)
    elif mark == "," and not found:
        whole, found, fraction = whole.partition(".")
    plain = whole + ("." + fraction if found else "")
    return float(plain) if _NUMBER.fullmatch(plain) else None


def parse_count(text: str) -> int | None:
    """1,024 and 1.024 are both 1024, since a count has no fraction."""
    plain = _ungrouped(text)
    if _GROUPED.fullmatch(plain):
        plain = re.sub("[,.]", "", plain)
    value = parse_number(plain, "," if plain.rfind(",") > plain.rfind(".") else ".")
    return int(value) if value is not None and 0 <= value < 2**53 and value.is_integer() else None
