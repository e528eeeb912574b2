"""The parts of Hydra that a config may lean on: its name, a defaults list and overrides."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shoal._names import advice, folded, printable, quoted
from shoal.bench.config._yaml import MAX_DEPTH, parse_yaml, read_yaml
from shoal.errors import UsageError

Tree = dict[str, Any]
_MAX_FILES = 32


def find_config(folder: Path, name: str) -> Path:
    paths = [folder / (name + suffix) for suffix in ("", ".yaml", ".yml")]
    try:
        found = [path for path in paths if path.is_file()]
        others = sorted(path.stem for path in folder.glob("*.y*ml"))
    except OSError as error:
        raise UsageError(f"{folder}: cannot be searched: {error.strerror}") from None
    if not found:
        raise UsageError(
            f"{folder}: it has no config {quoted(name)}" + (f"; {advice(name, others)}" if others else "")
        )
    return found[0]


def _merged(base: Any, over: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {key: _merged(base.get(key), value) for key, value in over.items()}


def _with_defaults(path: Path, opened: list[Path]) -> Tree:
    opened.append(path)
    if len(opened) > _MAX_FILES:
        raise UsageError(
            f"{opened[0]}: its defaults lists name each other, or over the limit of {_MAX_FILES} files"
        )
    own = read_yaml(path)
    entries = own.pop("defaults") if isinstance(own.get("defaults"), list) else []
    tree: Tree = {}
    for entry in entries if "_self_" in entries else [*entries, "_self_"]:
        if isinstance(entry, dict):
            for group, name in entry.items():
                if name is not None and "hydra/" not in group:
                    tree = _merged(
                        tree, {group: _with_defaults(find_config(path.parent / group, str(name)), opened)}
                    )
        else:
            tree = _merged(
                tree,
                own if entry == "_self_" else _with_defaults(find_config(path.parent, str(entry)), opened),
            )
    return tree


def _override(tree: Tree, argument: str, optional: Sequence[str]) -> None:
    """As in Hydra, a new key takes a `+`, so that a misspelt one is not silently ignored. `~` removes one."""
    dotted, equals, text = argument.partition("=")
    keys, where = dotted.lstrip("+~").strip().split("."), f"the override {quoted(argument)}"
    if len(keys) > MAX_DEPTH or not (equals or dotted.startswith("~")):
        raise UsageError(f"{where} is not like task.collective.iterations=20")
    node: Any = tree
    for depth, key in enumerate(keys, 1):
        is_last = depth == len(keys)
        if (
            isinstance(node, list)
            and key.isdecimal()
            and len(key) < 9
            and int(key) < len(node)
            and is_last
            and equals
        ):
            node[int(key)] = parse_yaml(text, where)
            return
        if not isinstance(node, dict):
            raise UsageError(f"{where}: {printable('.'.join(keys[: depth - 1]))} has no keys")
        key = key if key in node else next((known for known in node if folded(known) == folded(key)), key)
        if key not in node and not (dotted.startswith("+") or (is_last and depth > 1 and key in optional)):
            raise UsageError(f"{where}: there is no key {quoted(key)}; {advice(key, node)}, or add it with +")
        if not is_last:
            node = node.setdefault(key, {})
        elif dotted.startswith("~"):
            node.pop(key, None)
        else:
            node[key] = _merged(node.get(key), parse_yaml(text, where))


def compose(path: Path, overrides: Sequence[str], optional: Sequence[str]) -> Tree:
    """An override may set the `optional` keys though the file lacks them."""
    tree = _with_defaults(path, [])
    tree.pop("hydra", None)
    for argument in overrides:
        if not argument.lstrip("+~").startswith(("hydra.", "hydra/")):
            _override(tree, argument, optional)
    return tree
