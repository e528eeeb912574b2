"""A diagnosis as text."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from shoal.diagnose import Fact, Finding
from shoal.trace import Frame, is_library
from shoal.units import format_ranks

_MAX_FACTS = 12
_MAX_FRAMES = 8


def source_line(frame: Frame) -> str:
    """Only of Python files: a trace could name any."""
    with suppress(OSError, ValueError):
        if frame[0].endswith(".py") and os.path.isfile(frame[0]):
            with open(frame[0], errors="replace") as file:
                return next(islice(file, frame[1] - 1, None), "").strip()[:160]
    return ""


def frames_of(fact: Fact) -> list[Frame]:
    """The innermost frame says what it is doing, and the user's own say why."""
    frames = [frame for index, frame in enumerate(fact.stack) if not index or not is_library(frame[0])]
    return frames[:_MAX_FRAMES] or ([fact.site] if fact.site else [])


def fact_lines(facts: list[Fact]) -> Iterator[str]:
    for fact in facts[:_MAX_FACTS]:
        yield f"  {format_ranks(fact.ranks)}: {fact.text}"
        yield from (
            f"      {frame[0]}:{frame[1]}  {source_line(frame)}".rstrip() for frame in frames_of(fact)
        )
    if more := facts[_MAX_FACTS:]:
        yield f"  and {len(more)} more"


def finding_lines(found: Finding) -> Iterator[str]:
    yield f"shoal: {found.verdict}: {found.summary}"
    yield from fact_lines(found.facts)
    if found.verdict == "ok":
        texts = (
            f"its {fact.text} was not matched by {format_ranks(fact.waits_for)}" for fact in found.unmatched
        )
        yield from fact_lines(
            [
                fact.model_copy(update={"text": text})
                for fact, text in zip(found.unmatched, texts, strict=True)
            ]
        )
    if found.fix:
        yield f"  Likely fix: {found.fix}"
    yield from (f"  Note: {note}" for note in found.notes)
