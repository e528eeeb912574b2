"""Lets OmegaConf resolve `${a.b}`, `${.sibling}` and `${oc.env:NAME,default}`, after checking Shoal's limits.

OmegaConf has no limits of its own: a dozen values that each repeat the previous one would fill the memory. It also
has resolvers that import modules, and it resolves while it merges. So a text with `${` is kept as bytes, which
OmegaConf does not interpret, until that text and everything that it refers to have passed the check.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from shoal._names import printable, quoted, suggest_choices
from shoal.bench.kinds.config._yaml import MAX_DEPTH, MAX_VALUES
from shoal.errors import UsageError

_MAX_CHARACTERS = 10_000
_MAX_LEVELS = 2 * MAX_DEPTH
# A value costs 1 each time that it is used, and a reference costs more because it is slower.
_REFERENCE_COST, _MAX_COST = 10, 2 * MAX_VALUES
_INNERMOST = re.compile(r"\$\{\s*([^${}]*)\}")

Keys = tuple[str, ...]


def defer_references(value: Any) -> Any:
    """Hides texts with `${` from OmegaConf as bytes, and `???` too, which a merge would silently drop."""
    if isinstance(value, dict):
        return {key: defer_references(child) for key, child in value.items()}
    if isinstance(value, list):
        return list(map(defer_references, value))
    return value.encode() if isinstance(value, str) and ("${" in value or value == "???") else value


@contextmanager
def omegaconf_errors(where: str) -> Iterator[None]:
    try:
        yield
    except (OmegaConfBaseException, RecursionError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(f"{where}: {printable(cause[:200])}") from None


def _child_keys(node: Any) -> dict[str, Any]:
    """Maps each key of a mapping or list, as a reference spells it, to the key itself."""
    keys = range(len(node)) if isinstance(node, ListConfig) else node if isinstance(node, DictConfig) else ()
    return {str(key): key for key in keys}


def _env_arguments(arguments: str) -> tuple[str, str | None]:
    name, comma, default = (part.strip().strip("\"'") for part in arguments.partition(","))
    return name, default if comma else None


def _quote_for_omegaconf(reference: re.Match[str]) -> str:
    """Quotes what OmegaConf's grammar would refuse or convert: a default of oc.env, or a key with spaces."""
    resolver, colon, arguments = reference[1].strip().partition(":")
    if not colon:
        return f"${{oc.select:{resolver!r}}}" if re.search(r"[\s()'\"]", resolver) else reference[0]
    name, default = _env_arguments(arguments)
    return reference[0] if default in (None, "null") else f"${{oc.env:{name},{default!r}}}"


class Interpolation:
    """Resolves only what is asked for, so a mistake in a task that is not run is harmless."""

    def __init__(self, config: DictConfig, path: Path) -> None:
        self._config, self._path = config, path
        self._costs: dict[Keys, int] = {}
        self._total_cost = 0

    def resolve(self, key: str) -> Any:
        """Returns a top-level value as plain dicts, lists and strings."""
        self._total_cost += self._check(self._config, key, (key,), depth=0)
        self._check_cost(self._total_cost, (key,))
        with omegaconf_errors(self._where((key,))):
            value = self._config[key]
            return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value

    def _where(self, keys: Keys) -> str:
        return f"{self._path}: {printable('.'.join(keys))}"

    def _check_cost(self, cost: int, keys: Keys) -> int:
        if cost > _MAX_COST:
            problem = f"with every ${{...}} spelled out, the file is over the limit of {MAX_VALUES} values"
            raise UsageError(f"{self._where(keys)}: {problem}")
        return cost

    def _check(self, parent: Any, key: Any, keys: Keys, depth: int) -> int:
        """Checks `parent[key]`, which is at `keys`, and hands its texts to OmegaConf. Returns its cost."""
        if keys in self._costs:
            return self._costs[keys]
        where, cost = self._where(keys), 1
        if depth > _MAX_LEVELS:
            raise UsageError(
                f"{where}: its ${{...}} go in a circle, or past the limit of {_MAX_LEVELS} levels"
            )
        with omegaconf_errors(where):
            value = parent[key]
            if isinstance(value, bytes):
                cost += self._check_text(value.decode(), keys, depth + 1)
                parent[key] = _INNERMOST.sub(_quote_for_omegaconf, value.decode())
                if isinstance(text := parent[key], str) and "${" not in text:
                    parent[key] = text  # OmegaConf would otherwise resolve it again at every use.
        for name, child in _child_keys(value).items():
            cost = self._check_cost(cost + self._check(value, child, (*keys, name), depth + 1), keys)
        self._costs[keys] = cost
        return cost

    def _check_text(self, text: str, keys: Keys, depth: int) -> int:
        """Checks the references from the inside out, because an inner one is a part of the outer one's key."""
        where, cost = self._where(keys), 0
        while found := _INNERMOST.search(text):
            if len(text) > _MAX_CHARACTERS:
                raise UsageError(f"{where}: its text grows past the limit of {_MAX_CHARACTERS} characters")
            target, target_cost = self._check_reference(found[1].strip(), keys, depth)
            cost = self._check_cost(cost + _REFERENCE_COST + target_cost, keys)
            if found[0] == text:
                return cost
            if not isinstance(target, str):
                raise UsageError(f"{where}: {quoted(found[0])} is not text, so it must stand alone")
            text = text[: found.start()] + target + text[found.end() :]
        if "${" in text:
            raise UsageError(f"{where}: {quoted(text)} has a ${{ that does not start a valid reference")
        return cost

    def _check_reference(self, reference: str, keys: Keys, depth: int) -> tuple[Any, int]:
        """Returns the value that a reference in the text at `keys` stands for, and its cost."""
        where, (resolver, colon, arguments) = self._where(keys), reference.partition(":")
        if colon:
            name, default = _env_arguments(arguments)
            if resolver != "oc.env":
                raise UsageError(f"{where}: the resolver {quoted(resolver)} is not known; only oc.env is")
            if name not in os.environ and default is None:
                raise UsageError(f"{where}: the environment variable {quoted(name)} is not set")
            return os.environ.get(name, None if default == "null" else default), 0
        levels_up = len(reference) - len(reference.lstrip("."))
        route = (*(keys[:-levels_up] if levels_up else ()), *re.findall(r"[^.\[\]]+", reference))
        node, cost = self._config, 0
        for length, name in enumerate(route or ("",), 1):
            if name not in (children := _child_keys(node)):
                raise UsageError(
                    f"{where}: {quoted(reference)} names no key; {suggest_choices(name, children)}"
                )
            if length == len(route) or isinstance(node[children[name]], bytes):
                cost += self._check(node, children[name], route[:length], depth)
            node = node[children[name]]
        return node, cost
