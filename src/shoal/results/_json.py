"""Saves and opens Shoal's own results."""

from pathlib import Path

from pydantic import ValidationError
from pydantic_core import from_json

from shoal._files import write_text
from shoal._names import printable, quoted
from shoal.errors import UsageError
from shoal.results._model import FORMAT, VERSION, Results


def save(results: Results, path: Path) -> None:
    write_text(path, results.model_dump_json(indent=1) + "\n")


def parse_results(text: str, path: Path) -> Results:
    try:
        content = from_json(text)  # It refuses more than 200 levels.
    except ValueError as error:
        raise UsageError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise UsageError(f'{path}: not a file of Shoal results, which has "format": "{FORMAT}"')
    if content.get("version") != VERSION:
        raise UsageError(
            f"{path}: its format version is {quoted(content.get('version'))}, and this Shoal reads {VERSION}; "
            "upgrade Shoal"
        )
    try:
        return Results.model_validate(content | {"source": path.name})
    except ValidationError as error:
        first = error.errors()[0]
        where = printable(".".join(map(str, first["loc"])))
        value = "" if first["type"] == "missing" else f", not {quoted(first['input'])}"
        raise UsageError(f"{path}: {where}: {first['msg']}{value}") from None
