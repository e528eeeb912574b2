"""Reads YAML within limits of size and depth. Scalars stay text, so the schema decides what `on` or `010` mean."""

import re
from pathlib import Path
from typing import Any

import yaml

from shoal._files import read_text
from shoal._names import printable, quoted
from shoal.errors import UsageError
from shoal.units import MIB

MAX_BYTES = MIB
MAX_DEPTH = 20
MAX_VALUES = 200_000  # after aliases are expanded
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
_CURLY_QUOTES = str.maketrans("\u201c\u201d\u2018\u2019", "\"\"''")


def _check_limits(text: str, source: str) -> None:
    """Counts values and depth on the parser's flat stream of events, before anything recurses or expands."""
    anchored: dict[str, tuple[int, int]] = {}  # the number of values and the depth of each anchor
    unfinished: list[list[Any]] = []  # for each open collection: its anchor, `count` at its start, its depth
    count = 0
    for event in yaml.parse(text, _LOADER):
        line = f"{source}, line {event.start_mark.line + 1 if event.start_mark else 1}"
        depth = 0
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored:
                raise UsageError(f"{line}: the alias {quoted(event.anchor)} names no finished anchor")
            values, depth = anchored[event.anchor]
            count += values
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start, inside = unfinished.pop()
            anchored[anchor] = count - start, (depth := inside + 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            anchored.pop(event.anchor or "", None)
            unfinished.append([event.anchor, count, 0])
            count += 1
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor or ""] = 1, 0
            count += 1
        if unfinished:
            unfinished[-1][2] = max(unfinished[-1][2], depth)
        if len(unfinished) + depth > MAX_DEPTH:
            raise UsageError(f"{line}: nested deeper than the limit of {MAX_DEPTH} levels")
        if count > MAX_VALUES:
            raise UsageError(f"{line}: more than the limit of {MAX_VALUES} values, with aliases spelled out")


def _plain(node: yaml.Node, source: str) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == _NULL else node.value.strip()
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, source) for item in node.value]
    own: dict[str, Any] = {}
    merged: dict[str, Any] = {}
    for key_node, value_node in node.value:
        key, value = key_node.value, _plain(value_node, source)
        line = f"{source}, line {key_node.start_mark.line + 1}"
        if key_node.tag == _MERGE:
            for other in value if isinstance(value, list) else [value]:
                if not isinstance(other, dict):
                    raise UsageError(f"{line}: << takes a mapping, not {quoted(other)}")
                merged = other | merged
        elif not isinstance(key, str):
            raise UsageError(f"{line}: a key must be text")
        elif key.strip() in own:
            raise UsageError(f"{line}: the key {quoted(key)} appears twice")
        else:
            own[key.strip()] = value
    return merged | own


def parse_yaml(text: str, source: str) -> Any:
    try:
        _check_limits(text, source)
        documents = [_plain(node, source) for node in yaml.compose_all(text, _LOADER)]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        if "document start" in str(error.problem):
            raise UsageError(
                f"{source}: it starts with text that is no key; put a # before a title"
            ) from None
        if "nesting depth" in str(error.problem):  # Some versions of libyaml reach their own limit first.
            raise UsageError(f"{source}{line}: nested deeper than the limit of {MAX_DEPTH} levels") from None
        raise UsageError(f"{source}{line}: not valid YAML: {printable(str(error.problem))}") from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise UsageError(f"{source}: not valid YAML: {printable(str(error))}") from None
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise UsageError(f"{source}: it holds {len(documents)} YAML documents; keep one")
    return documents[0] if documents else None


def read_yaml(path: Path) -> dict[str, Any]:
    # Editors indent with tabs, which YAML refuses, and word processors curl quotes, which YAML takes as text.
    saved = read_text(path, MAX_BYTES)
    text = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(4), saved)
    source = f"{path} (with each tab read as 4 spaces)" if text != saved else str(path)
    content = parse_yaml(text.replace("\t", " ").translate(_CURLY_QUOTES), source)
    if not isinstance(content, dict):
        raise UsageError(f"{path}: not a config, which has keys such as framework and order_of_run")
    return content
