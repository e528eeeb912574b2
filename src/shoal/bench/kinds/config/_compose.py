"""Composes a config as Hydra does: from a file, the files in its defaults list, and the command line's overrides.

A config group is a folder of alternative files, called options. `group: option` in a defaults list merges that file
under the key `group`. OmegaConf does the merging, and Hydra's rules for choosing the files are here.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from shoal._names import Names, normalize_name, printable, quoted, suggest_choices
from shoal.bench.kinds.config._interpolation import defer_references, omegaconf_errors
from shoal.bench.kinds.config._yaml import MAX_DEPTH, parse_yaml, read_yaml
from shoal.errors import UsageError

_MAX_FILES = 32


def find_config(folder: Path, name: str) -> Path:
    paths = [folder / (name + suffix) for suffix in ("", ".yaml", ".yml")]
    try:
        found = [path for path in paths if path.is_file()]
        others = sorted(path.stem for path in folder.glob("*.y*ml"))
    except OSError as error:
        raise UsageError(f"{folder}: cannot be searched: {error.strerror}") from None
    if not found:
        hint = f"; {suggest_choices(name, others)}" if others else ""
        raise UsageError(f"{folder}: it has no config {quoted(name)}{hint}")
    return found[0]


def _merge(base: DictConfig, other: Any) -> DictConfig:
    """Lets a list replace a mapping, and a mapping a list. OmegaConf would refuse both."""

    def clear_replaced(old: DictConfig, new: Any) -> None:
        for key in set(old) & set(new):
            if isinstance(old[key], DictConfig) and isinstance(new[key], dict | DictConfig):
                clear_replaced(old[key], new[key])
            else:
                old[key] = None

    clear_replaced(base, other)
    base.merge_with(other)
    return base


@dataclass(eq=False)
class Override:
    """`key=value` changes a key or a group, `+key=value` adds one, and `~key` removes one."""

    where: str  # how error messages name the override
    sign: str  # "+", "~" or ""
    key: str
    value: Any

    @classmethod
    def parse(cls, argument: str) -> "Override":
        key, equals, text = argument.partition("=")
        where, sign = f"the override {quoted(argument)}", key[0] if key.startswith(("+", "~")) else ""
        if key.count(".") >= MAX_DEPTH or not (equals or sign == "~"):
            raise UsageError(f"{where} is not like task.collective.iterations=20")
        return cls(where, sign, key.lstrip("+~").strip(), defer_references(parse_yaml(text, where)))

    @property
    def can_name_an_option(self) -> bool:
        return not isinstance(self.value, dict | bytes)

    def apply(self, config: DictConfig, optional_keys: Sequence[str]) -> None:
        """A new key needs a `+`, so that a misspelt key is an error. Only the `optional_keys` are exempt."""
        node: Any = config
        *parents, last = self.key.split(".")
        for depth, name in enumerate(parents):
            key = self._find(node, name, depth)
            node.setdefault(key, {})
            node = node[key]
        if isinstance(node, ListConfig) and self.sign != "~" and last in map(str, range(len(node))):
            node[int(last)] = self.value
            return
        key = self._find(node, last, len(parents), optional_keys if parents else ())
        if self.sign == "~":
            node.pop(key, None)
        elif isinstance(self.value, dict) and isinstance(node.get(key), DictConfig):
            _merge(node[key], self.value)
        else:
            node[key] = self.value

    def _find(self, node: Any, name: str, depth: int, optional_keys: Sequence[str] = ()) -> str:
        """Returns the key as `node` spells it."""
        if not isinstance(node, DictConfig):
            raise UsageError(f"{self.where}: {printable('.'.join(self.key.split('.')[:depth]))} has no keys")
        known = list(map(str, node))
        key = name if name in known else Names(known).find(name) or name
        if key in known or key in optional_keys or self.sign == "+":
            return key
        raise UsageError(
            f"{self.where}: there is no key {quoted(key)}; {suggest_choices(key, known)}, or add it with +"
        )


class _Composer:
    def __init__(self, path: Path, overrides: list[Override]) -> None:
        self._path, self._overrides, self._files = path, overrides, 0
        self.group_overrides: list[Override] = []  # the overrides that turned out to name a group

    def load(self, path: Path) -> Any:
        """Merges a file with those in its defaults list. The file itself comes last, unless `_self_` places it."""
        self._files += 1
        if self._files > _MAX_FILES:
            raise UsageError(
                f"{self._path}: its defaults lists name each other, or over the limit of {_MAX_FILES} files"
            )
        own = read_yaml(path)
        entries = own.pop("defaults") if isinstance(own.get("defaults"), list) else []
        parts: list[Any] = []
        for entry in entries if "_self_" in entries else [*entries, "_self_"]:
            if entry == "_self_":
                parts.append(defer_references(own))
            elif not isinstance(entry, dict):
                parts.append(self.load(find_config(path.parent, str(entry))))
            else:
                for group, default in entry.items():
                    if "hydra/" not in group:
                        option = self._choose(path.parent / group, default)
                        parts += self.load_group(path.parent, group, option)
        with omegaconf_errors(str(path)):
            return reduce(_merge, parts, OmegaConf.create())

    def _choose(self, folder: Path, option: Any) -> Any:
        """Returns the option of a group in a defaults list, after the overrides that name this group."""
        group = os.path.relpath(folder, self._path.parent)
        for override in self._overrides:
            if normalize_name(override.key) == normalize_name(group) and override.can_name_an_option:
                if override.sign == "+" and option is not None:
                    raise UsageError(f"{override.where}: the defaults list has this group; drop the +")
                if override.sign == "~" and override.value not in (None, option):
                    raise UsageError(f"{override.where}: the defaults list has the option {quoted(option)}")
                option = None if override.sign == "~" else override.value
                self.group_overrides.append(override)
        return option

    def load_group(self, folder: Path, group: str, options: Any) -> list[Any]:
        parts = []
        for name in [] if options is None else options if isinstance(options, list) else [options]:
            content = self.load(find_config(folder / group, str(name)))
            if "/" in group and folder == self._path.parent:
                parts.append({group: content})  # order_of_run may list a task by the path of its group.
            parts.append(reduce(lambda inner, key: {key: inner}, reversed(Path(group).parts), content))
        return parts


def compose(path: Path, overrides: list[Override], optional_keys: Sequence[str]) -> DictConfig:
    """Groups are chosen first, and the other overrides then change the merged config. `${...}` stays unresolved."""
    composer = _Composer(path, overrides)
    config: DictConfig = composer.load(path)
    for override in overrides:
        folder = path.parent / override.key
        if override.sign != "+" or not override.can_name_an_option or override in composer.group_overrides:
            continue
        if override.key and os.path.isdir(folder) and any(folder.glob("*.y*ml")):
            composer.group_overrides.append(override)
            with omegaconf_errors(override.where):
                reduce(_merge, composer.load_group(path.parent, override.key, override.value), config)
    config.pop("hydra", None)
    for override in overrides:
        if override not in composer.group_overrides:
            with omegaconf_errors(override.where):
                override.apply(config, optional_keys)
    return config
