"""Matches what people type against the names that are allowed."""

import difflib
import re
from collections.abc import Iterable, Iterator

from shoal.errors import UsageError

_MAX_LISTED = 40


def normalize_name(text: str) -> str:
    """Drops letter case and separators, so that `AllReduce`, `all-reduce` and `all_reduce` are equal."""
    return re.sub(r"[\s_-]+", "", text).casefold()


def quoted(value: object) -> str:
    """Quotes a user's value for an error message, and shortens it if it is long."""
    text = printable(str(value))
    return f'"{text[:57]}..."' if len(text) > 60 else f'"{text}"'


def printable(text: str) -> str:
    """Replaces control characters, which a terminal would act on."""
    return "".join(character if character.isprintable() else "?" for character in text)


def closest_name(text: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_key = {normalize_name(choice): choice for choice in choices}
    close = difflib.get_close_matches(normalize_name(text[:200]), by_key, 1, cutoff)
    return by_key[close[0]] if close else None


def suggest_choices(text: str, choices: Iterable[str]) -> str:
    """Returns the end of an error message: the choice closest to `text`, if any, and the list of choices."""
    listed = list(choices)
    guess = closest_name(text, listed)
    more = ", ..." if len(listed) > _MAX_LISTED else ""
    allowed = printable(", ".join(listed[:_MAX_LISTED])) + more
    return f"did you mean {quoted(guess)}? Choose from {allowed}" if guess else f"choose from {allowed}"


class Names:
    """A set of allowed names. A keyword argument `alias=name` adds another spelling of `name`."""

    def __init__(self, names: Iterable[str], /, **aliases: str) -> None:
        self._names = tuple(names)
        self._by_key = {normalize_name(alias): name for alias, name in aliases.items() if name in self._names}
        self._by_key |= {normalize_name(name): name for name in self._names}

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def find(self, text: str) -> str | None:
        return self._by_key.get(normalize_name(text))

    def get(self, text: object, where: str = "") -> str:
        """Like `find`, but raises for an unknown name. `where` names the setting in the error."""
        if isinstance(text, str) and (name := self.find(text)):
            return name
        problem = f"{quoted(text)} is not valid; {suggest_choices(str(text), self._names)}"
        raise UsageError(f"{where}: {problem}" if where else problem)


_BOOLEANS = Names(
    ("on", "off"), true="on", yes="on", y="on", false="off", no="off", n="off", **{"1": "on", "0": "off"}
)


def parse_bool(text: object, where: str = "") -> bool:
    return text if isinstance(text, bool) else _BOOLEANS.get(text, where) == "on"


def parse_assignments(settings: Iterable[str]) -> dict[str, str]:
    """Parses `key=value` arguments."""
    values: dict[str, str] = {}
    for key, _, value in (setting.partition("=") for setting in settings):
        if key in values:
            raise UsageError(f"the arguments have a key twice: {quoted(key)}")
        values[key] = value
    return values
