"""Makes the modules of NIXL and DeepEP mean Shoal's, if SHOAL_REPLACE names them.

src/shoal-replace.pth runs this at the start of every Python process that has the variable, and so also in spawned
workers. It therefore imports Shoal's other modules only once a program asks for them.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from shoal.errors import UsageError

_CHOICES = ("gloo", "nixl", "deep_ep")
# The versions whose APIs Shoal follows.
_VERSIONS = {"nixl": "1.5.2", "deep_ep": "2.1.0"}
_PACKAGES = {"nixl": ("nixl", "nixl_rocm"), "deep_ep": ("deep_ep",)}
# For each library, the modules within its packages, and the module of Shoal whose `__all__` fills each.
_SOURCES = {
    "nixl": dict.fromkeys(("", "_api", "_bindings"), "shoal.compat.nixl._replacement"),
    "deep_ep": {"": "shoal.compat.deep_ep", "utils": "shoal.compat.deep_ep.utils"},
}


def replaced() -> set[str]:
    """The libraries that SHOAL_REPLACE names."""
    text = os.environ.get("SHOAL_REPLACE", "").strip()
    names = set(text.lower().replace("-", "_").replace("deepep", "deep_ep").replace(",", " ").split())
    if not names.issubset(_CHOICES):
        raise UsageError(f"SHOAL_REPLACE={text} is not valid; choose from {', '.join(_CHOICES)}")
    return names


def _distribution(package: str, version: str) -> Any:
    from importlib.metadata import Distribution
    from pathlib import Path

    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\nSummary: Replaced by Shoal\n",
        "top_level.txt": package,
    }

    class Replaced(Distribution):
        def read_text(self, filename: str) -> str | None:
            return files.get(filename)

        def locate_file(self, path: Any) -> Any:
            return Path(__file__).parent / path

    return Replaced()


class _Importer:
    """It is the first in `sys.meta_path`, so it wins over an installed original."""

    def __init__(self, libraries: set[str]) -> None:
        self._libraries = {package: library for library in libraries for package in _PACKAGES[library]}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, within = name.partition(".")
        if (library := self._libraries.get(package)) and (source := _SOURCES[library].get(within)):
            return ModuleSpec(name, self, origin=source, is_package=not within)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        pass

    def exec_module(self, module: ModuleType) -> None:
        package, _, within = module.__name__.partition(".")
        library = self._libraries[package]
        source = import_module(_SOURCES[library][within])
        vars(module).update({name: getattr(source, name) for name in source.__all__})
        vars(module).update(__all__=source.__all__, __file__=source.__file__, __version__=_VERSIONS[library])
        for other in () if within else filter(None, _SOURCES[library]):
            import_module(f"{package}.{other}")

    def find_distributions(self, context: Any = None) -> list[Any]:
        """Answers importlib.metadata. Installers such as pip name the folders to search, and see what is there."""
        if "path" in getattr(context, "__dict__", ()):
            return []
        wanted = (getattr(context, "name", None) or "").lower().replace("-", "_")
        return [
            _distribution(package, _VERSIONS[library])
            for package, library in self._libraries.items()
            if wanted in ("", package)
        ]


def install() -> None:
    """A wrong value is reported here, and does not stop the process, which may have nothing to do with Shoal."""
    if any(isinstance(finder, _Importer) for finder in sys.meta_path):
        return
    try:
        libraries = replaced() - {"gloo"}
    except UsageError as error:
        print(f"shoal: {error}", file=sys.stderr)
        libraries = set()
    else:
        if not libraries:
            return
    for library in libraries.intersection(sys.modules):
        print(
            f"shoal: {library} was imported before SHOAL_REPLACE was set, and is not replaced",
            file=sys.stderr,
        )
    sys.meta_path.insert(0, _Importer(libraries.difference(sys.modules)))
