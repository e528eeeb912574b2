"""Resolves Hydra's `${a.b}`, `${.sibling}` and `${oc.env:NAME,default}`.

OmegaConf does this too, but without a limit: a dozen lines that each repeat the last would fill the memory.
"""

import os
import re
from pathlib import Path
from typing import Any

from shoal._names import advice, printable, quoted
from shoal.bench.config._yaml import MAX_DEPTH, MAX_VALUES
from shoal.errors import UsageError

_MAX_CHARACTERS = 10_000
_INNERMOST = re.compile(r"\$\{([^${}]*)\}")

Keys = tuple[str, ...]


def _children(node: Any) -> dict[str, Any]:
    if isinstance(node, list):
        return {str(index): item for index, item in enumerate(node)}
    return node if isinstance(node, dict) else {}


class Interpolation:
    def __init__(self, tree: dict[str, Any], path: Path) -> None:
        self._tree, self._path = tree, path
        self._steps = 0

    def of(self, key: str) -> Any:
        return self._resolved(self._tree[key], (key,), 0)

    def _error(self, keys: Keys, problem: str) -> UsageError:
        return UsageError(f"{self._path}: {printable('.'.join(keys))}: {problem}")

    def _spend(self, steps: int, keys: Keys, depth: int) -> None:
        self._steps += steps
        if depth > 2 * MAX_DEPTH:
            raise self._error(
                keys, f"its ${{...}} go in a circle, or past the limit of {2 * MAX_DEPTH} levels"
            )
        if self._steps > 2 * MAX_VALUES:
            raise self._error(
                keys, f"with every ${{...}} spelled out, the file is over the limit of {MAX_VALUES} values"
            )

    def _resolved(self, value: Any, keys: Keys, depth: int) -> Any:
        self._spend(1, keys, depth)
        if isinstance(value, dict | list):
            children = {
                key: self._resolved(child, (*keys, key), depth + 1) for key, child in _children(value).items()
            }
            return children if isinstance(value, dict) else list(children.values())
        while isinstance(value, str) and (found := _INNERMOST.search(value)):
            self._spend(10, keys, depth)
            if len(value) > _MAX_CHARACTERS:
                raise self._error(keys, f"its text grows past the limit of {_MAX_CHARACTERS} characters")
            target = self._target(found[1].strip(), keys, depth + 1)
            if found[0] == value:
                return target
            if not isinstance(target, str):
                raise self._error(keys, f"{quoted(found[0])} is not text, so it must stand alone")
            value = value[: found.start()] + target + value[found.end() :]
        return value

    def _target(self, reference: str, keys: Keys, depth: int) -> Any:
        resolver, colon, arguments = reference.partition(":")
        if colon:
            name, comma, default = (part.strip().strip("\"'") for part in arguments.partition(","))
            if resolver != "oc.env":
                raise self._error(keys, f"the resolver {quoted(resolver)} is not known; only oc.env is")
            if name not in os.environ and not comma:
                raise self._error(keys, f"the environment variable {quoted(name)} is not set")
            return os.environ.get(name, None if default == "null" else default)
        ups = len(reference) - len(reference.lstrip("."))
        route = (*(keys[:-ups] if ups else ()), *re.findall(r"[^.\[\]]+", reference))
        node: Any = self._tree
        for length, key in enumerate(route):
            node = self._resolved(node, route[:length], depth) if isinstance(node, str) else node
            if key not in (children := _children(node)):
                raise self._error(keys, f"{quoted(reference)} names no key; {advice(key, children)}")
            self._spend(len(children) if isinstance(node, list) else 1, keys, depth)
            node = children[key]
        return self._resolved(node, route, depth)
