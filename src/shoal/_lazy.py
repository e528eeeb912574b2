"""Lets a package export names without importing them until they are used."""

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module


def lazy_exports(package: str) -> Callable[[str], object]:
    """A module `__getattr__` for the names that the package's `__init__` imports under `if TYPE_CHECKING:`.

    That block is thus the only list of exports, and type checkers and editors read it too.
    """

    @cache
    def modules_by_name() -> dict[str, str]:
        import ast

        with open(str(sys.modules[package].__file__), "rb") as source:
            blocks = [node for node in ast.parse(source.read()).body if isinstance(node, ast.If)]
        imports = [node for block in blocks for node in block.body if isinstance(node, ast.ImportFrom)]
        return {alias.name: str(node.module) for node in imports for alias in node.names}

    def export(name: str) -> object:
        if name.startswith("_") or name not in modules_by_name():
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(import_module(modules_by_name()[name]), name)
        setattr(sys.modules[package], name, value)
        return value

    return export
