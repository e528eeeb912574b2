"""Writes and reads Shoal's own JSON format for results."""

from pathlib import Path

from pydantic import ValidationError
from pydantic_core import from_json

from shoal._files import write_text
from shoal._names import printable, quoted
from shoal._readers import InputFile, check_version
from shoal.errors import UsageError
from shoal.results._schema import FORMAT, VERSION, Results


def save(results: Results, path: Path) -> None:
    write_text(path, results.model_dump_json(indent=1) + "\n")


def recognizes(file: InputFile) -> bool:
    return file.text.lstrip().startswith("{") or file.path.suffix.lower() == ".json"


def read(file: InputFile) -> list[Results]:
    path = file.path
    try:
        content = from_json(file.text)  # This parser refuses more than 200 levels of nesting.
    except ValueError as error:
        raise UsageError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise UsageError(f'{path}: not a file of Shoal results: expected "format": "{FORMAT}"')
    check_version(path, content.get("version"), VERSION)
    try:
        return [Results.model_validate(content | {"source": path.name})]
    except ValidationError as error:
        first = error.errors()[0]
        where = printable(".".join(map(str, first["loc"])))
        value = "" if first["type"] == "missing" else f", not {quoted(first['input'])}"
        raise UsageError(f"{path}: {where}: {first['msg']}{value}") from None
