"""Reads tables of measurements as spreadsheets save them, with any delimiter and in any locale."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from shoal._names import Names, normalize_name, quoted
from shoal._readers import InputFile, check_row_count
from shoal.errors import UsageError
from shoal.results._schema import Environment, Measurement, Results

_MAX_LINES_ABOVE_HEADER = 50
_WITH_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.]\d{2,3})*[,.]\d{3}")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.IGNORECASE | re.ASCII)
_PER_SECOND = {"milliseconds": 1e3, "microseconds": 1e6}
_column_key = cache(normalize_name)


def _without_spacing(number: str) -> str:
    return re.sub("[ '\u2019_]", "", number)


def _parse_number(text: str, decimal_mark: str) -> float | None:
    whole, mark, fraction = _without_spacing(text).partition(decimal_mark)
    if _WITH_THOUSANDS.fullmatch(whole):
        whole = re.sub("[,.]", "", whole)
    elif decimal_mark == "," and not mark:
        whole, mark, fraction = whole.partition(".")
    plain = whole + ("." + fraction if mark else "")
    return float(plain) if _NUMBER.fullmatch(plain) else None


def parse_count(text: str) -> int | None:
    """1,024 and 1.024 are both 1024, since a count has no fraction."""
    plain = _without_spacing(text)
    if _WITH_THOUSANDS.fullmatch(plain):
        plain = re.sub("[,.]", "", plain)
    value = _parse_number(plain, "," if plain.rfind(",") > plain.rfind(".") else ".")
    return int(value) if value is not None and 0 <= value < 2**53 and value.is_integer() else None


class Row(NamedTuple):
    """A row of a table. Its methods parse a cell, or raise an error that names the file, line and column."""

    path: Path
    place: str  # such as "line 3"
    cells: dict[str, str]  # by normalized column name

    def text(self, column: str) -> str:
        return self.cells.get(_column_key(column), "")

    def error(self, column: str, problem: str) -> UsageError:
        return UsageError(f"{self.path}, {self.place}: {column}: {quoted(self.text(column))} {problem}")

    def choice(self, column: str, names: Names, default: str = "") -> str:
        return names.get(self.text(column) or default, f"{self.path}, {self.place}: {column}")

    def integer(self, column: str, low: int, high: int, meaning: str = "") -> int:
        count = parse_count(self.text(column))
        if count is None or not low <= count <= high:
            raise self.error(column, f"is not {meaning or f'a whole number from {low} to {high}'}")
        return count

    def seconds(self, column: str, unit: str, decimal_mark: str) -> float | None:
        """A time of 0 means that nothing was measured, and gives None."""
        time = _parse_number(self.text(column), decimal_mark)
        if time is None or not (time == 0 or 1e-11 < time / _PER_SECOND[unit] < 1e8):
            raise self.error(column, f"is not a time in {unit}, 0 or more")
        return time / _PER_SECOND[unit] or None


def find_header(text: str, columns: Collection[str]) -> tuple[int, str] | None:
    """Returns the index and the delimiter of the first line that names at least two of `columns`."""
    wanted = set(map(normalize_name, columns))
    for index, line in enumerate(text.split("\n", _MAX_LINES_ABOVE_HEADER)[:_MAX_LINES_ABOVE_HEADER]):
        for delimiter in ",;\t|":
            names = {normalize_name(cell.strip("\"'# ")) for cell in line[:10_000].split(delimiter)}
            if len(wanted & names) >= 2:
                return index, delimiter
    return None


def _unquote(cell: str) -> str:
    """Spreadsheets mark a cell as text by writing ="256" or '256."""
    cell = cell.strip()
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell.removeprefix("'")


def _rows(file: InputFile, required: Collection[str], skipped: int, delimiter: str) -> Iterator[Row]:
    path, lines = file.path, io.StringIO(file.text.split("\n", skipped)[-1])
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        header = [normalize_name(_unquote(name).lstrip("#")) for name in next(reader)]
        if twice := [name for name in required if header.count(normalize_name(name)) > 1]:
            raise UsageError(f"{path}, line {skipped + 1}: the column {twice[0]} appears twice")
        for raw in reader:
            cells, line = list(map(_unquote, raw)), skipped + reader.line_num
            if not any(cells) or cells[0].startswith("#") or list(map(normalize_name, cells)) == header:
                continue
            if any(cells[len(header) :]):
                raise UsageError(f"{path}, line {line}: {len(cells)} cells, but the header has {len(header)}")
            yield Row(path, f"line {line}", dict(zip(header, cells + [""] * len(header), strict=False)))
    except csv.Error as error:
        raise UsageError(f"{path}, line {skipped + reader.line_num}: {error}") from None


def check_rows(rows: list[Row], required: Collection[str], path: Path, header_place: str = "") -> list[Row]:
    if not rows:
        raise UsageError(f"{path}: the table has no rows")
    if missing := [name for name in required if normalize_name(name) not in rows[0].cells]:
        needs = ", ".join(required)
        raise UsageError(f"{path}{header_place}: the header lacks the column {missing[0]}; it needs {needs}")
    return rows


def read_rows(file: InputFile, required: Collection[str]) -> list[Row]:
    """Leaves out titles above the header, empty rows, comments and repeats of the header."""
    check_row_count(file.path, file.text.count("\n") - 1)
    skipped, delimiter = find_header(file.text, required) or (0, ",")
    rows = list(_rows(file, required, skipped, delimiter))
    return check_rows(rows, required, file.path, f", line {skipped + 1}")


def _decimal_mark(rows: list[Row], column: str) -> str:
    """The comma in 1,234 may be a decimal mark or a thousands separator, so another row must settle it."""
    for row in rows:
        number = _without_spacing(row.text(column))
        marks = re.findall("[,.]", number)
        if len(set(marks)) == 2 or (len(marks) == 1 and not _WITH_THOUSANDS.fullmatch(number)):
            return str(marks[-1])
    if ambiguous := [row for row in rows if "," in row.text(column)]:
        raise ambiguous[0].error(column, "reads two ways; use a decimal point")
    return "."


def results_by_system(
    rows: list[Row], time_column: str, parse_row: Callable[[Row, str], Measurement]
) -> dict[tuple[str, str], Results]:
    """Keeps each device and library version apart. `parse_row` also gets the decimal mark of the times."""
    decimal_mark = _decimal_mark(rows, time_column)
    systems: dict[tuple[str, str], Results] = {}
    for row in rows:
        measurement = parse_row(row, decimal_mark)
        device, version = key = measurement.device, row.text("version")
        if key not in systems:
            environment = Environment(devices=[device] if device else [])
            systems[key] = Results(source=row.path.name, environment=environment)
        if version:
            systems[key].environment.versions[measurement.backend] = version
        systems[key].add(measurement)
    return systems
