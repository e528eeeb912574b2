"""A diagnosis as a page, with its wait-for graph."""

import math
from collections import defaultdict
from collections.abc import Iterator
from html import escape

from shoal.diagnose import Fact, Finding
from shoal.report._finding import frames_of, source_line
from shoal.report._page import page, tag
from shoal.units import format_ranks

_MAX_NODES = 24
_MAX_FACTS = 200
_WIDTH, _HEIGHT = 190, 62  # of a node
_ARROW = (
    '<marker id="tip" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="7" markerHeight="7" orient="auto">'
    '<path d="M0 0 8 4 0 8z"/></marker>'
)

Point = tuple[float, float]


def _nodes(found: Finding) -> list[tuple[list[int], list[Fact]]]:
    """Ranks of which the same is said are one node."""
    said: dict[int, list[int]] = defaultdict(list)
    for index, fact in enumerate(found.facts):
        for rank in fact.ranks:
            said[rank].append(index)
    alike: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for rank in [*said, *sorted({rank for fact in found.facts for rank in fact.waits_for} - set(said))]:
        alike[tuple(said[rank])].append(rank)
    return [(ranks, [found.facts[index] for index in indices]) for indices, ranks in alike.items()]


def _on_the_border(centre: Point, towards: Point) -> Point:
    across, down = towards[0] - centre[0], towards[1] - centre[1]
    share = 1 / max(abs(across) / (_WIDTH / 2 + 3), abs(down) / (_HEIGHT / 2 + 3))
    return centre[0] + across * share, centre[1] + down * share


def _edge(start: Point, end: Point) -> str:
    """Bent, so that two which run against each other stay apart."""
    if start == end:
        x, y = start[0], start[1] - _HEIGHT / 2
        return f'<path class="edge" d="M{x - 15:.0f} {y:.0f} c-15 -45 45 -45 30 -2"/>'
    bend = (
        (start[0] + end[0]) / 2 + (end[1] - start[1]) / 8,
        (start[1] + end[1]) / 2 - (end[0] - start[0]) / 8,
    )
    points = _on_the_border(start, bend), bend, _on_the_border(end, bend)
    return '<path class="edge" d="M{} Q{} {}"/>'.format(*(f"{x:.0f} {y:.0f}" for x, y in points))


def _node(at: Point, ranks: list[int], facts: list[Fact], is_culprit: bool) -> str:
    fact = next((fact for fact in facts if fact.waits_for), facts[0] if facts else Fact(ranks=ranks, text=""))
    site = f"{fact.site[0].rpartition('/')[2]}:{fact.site[1]}" if fact.site else ""
    lines = format_ranks(ranks), fact.text.partition(" of ")[0].partition(" on ")[0], site
    texts = (
        f'<text y="{17 * row - 12}">{escape(line if len(line) < 28 else line[:26] + "…")}</text>'
        for row, line in enumerate(lines)
    )
    box = f'<rect x="{-_WIDTH // 2}" y="{-_HEIGHT // 2}" width="{_WIDTH}" height="{_HEIGHT}" rx="8"/>'
    start = f'<g class="node{" culprit" * is_culprit}" transform="translate({at[0]:.0f} {at[1]:.0f})">'
    return start + tag("title", f"{format_ranks(ranks)}: {fact.text}") + box + "".join(texts) + "</g>"


def _graph(found: Finding) -> Iterator[str]:
    nodes, blamed = _nodes(found), set(found.culprit_ranks)
    shown = nodes[:_MAX_NODES]
    radius = max(190, 42 * len(shown))
    angles = (math.pi + 2 * math.pi * index / len(shown) for index in range(len(shown)))
    points = [(radius * math.cos(angle), 0.62 * radius * math.sin(angle)) for angle in angles]
    left, top = min(x for x, _ in points) - _WIDTH / 2 - 8, min(y for _, y in points) - _HEIGHT - 10
    width, height = (
        max(x for x, _ in points) + _WIDTH / 2 + 8 - left,
        max(y for _, y in points) + _HEIGHT - top,
    )
    yield tag("h2", "Who waits for whom")
    view = f"{left:.0f} {top:.0f} {width:.0f} {height:.0f}"
    yield f'<svg class="waits" role="img" width="{width:.0f}" viewBox="{view}">{_ARROW}'
    for start, (_, facts) in zip(points, shown, strict=True):
        needed = {rank for fact in facts for rank in fact.waits_for}
        yield from (
            _edge(start, end)
            for end, (ranks, _) in zip(points, shown, strict=True)
            if needed.intersection(ranks)
        )
    yield from (
        _node(at, ranks, facts, blamed.issuperset(ranks))
        for at, (ranks, facts) in zip(points, shown, strict=True)
    )
    yield "</svg>"
    more = f" It shows the first {len(shown)} of {len(nodes)} nodes." if len(nodes) > len(shown) else ""
    yield tag("p", f"An arrow points at the ranks that are waited for. Those to blame are red.{more}", "note")


def _facts(title: str, facts: list[Fact]) -> Iterator[str]:
    yield tag("h2", title)
    for fact in facts[:_MAX_FACTS]:
        yield tag("p", f"{format_ranks(fact.ranks)}: {fact.text}")
        yield from (tag("pre", f"{frame[0]}:{frame[1]}  {source_line(frame)}") for frame in frames_of(fact))
    if more := facts[_MAX_FACTS:]:
        yield tag("p", f"and {len(more)} more, which --json lists", "note")


def format_finding_page(found: Finding) -> str:
    parts = [tag("p", f"{found.verdict}: {found.summary}", "" if found.verdict == "ok" else "problem")]
    parts += [tag("p", f"Likely fix: {found.fix}")] * bool(found.fix)
    parts += [tag("p", f"Note: {note}", "note") for note in found.notes]
    if found.facts:
        parts += [*_graph(found), *_facts("What each rank does", found.facts)]
    if found.unmatched:
        parts += _facts("Calls that nothing has matched", found.unmatched)
    return page("Shoal diagnosis", parts)
