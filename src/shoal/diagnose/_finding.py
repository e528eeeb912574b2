"""What a diagnosis says. This is also its JSON."""

import json
from typing import Literal

from pydantic import BaseModel

from shoal.trace import Frame

Verdict = Literal["ok", "deadlock", "mismatch", "rank_exited", "stalled", "potential_deadlock"]


class Site(BaseModel):
    rank: int
    file: str
    line: int


class Fact(BaseModel):
    """Something that is true of several ranks alike."""

    ranks: list[int]
    text: str
    site: Frame | None = None
    waits_for: list[int] = []
    stack: list[Frame] = []  # innermost first


class Finding(BaseModel):
    format: Literal["shoal-diagnosis"] = "shoal-diagnosis"
    version: Literal[1] = 1
    verdict: Verdict
    summary: str
    culprit_ranks: list[int] = []
    sites: list[Site] = []
    facts: list[Fact] = []
    fix: str = ""
    unmatched: list[Fact] = []
    notes: list[str] = []

    def as_json(self) -> str:
        """Not pydantic's own, which refuses the file names that are not UTF-8."""
        return json.dumps(self.model_dump(), indent=1) + "\n"


def folded(facts: list[Fact]) -> list[Fact]:
    """Ranks that do the same become one entry."""
    alike: dict[object, Fact] = {}
    for fact in facts:
        key = fact.text, fact.site, tuple(fact.waits_for), tuple(fact.stack)
        alike.setdefault(key, fact.model_copy(update={"ranks": []})).ranks.extend(fact.ranks)
    for fact in alike.values():
        fact.ranks = sorted(set(fact.ranks))
    return list(alike.values())


def finding(verdict: Verdict, summary: str, culprits: list[int], facts: list[Fact], fix: str) -> Finding:
    """The culprits' sites come first. A site that many ranks share is listed for the first few."""
    facts, blamed = folded(facts), set(culprits)
    sites = [
        Site(rank=rank, file=fact.site[0], line=fact.site[1])
        for fact in facts
        if fact.site
        for rank in fact.ranks[:16]
    ]
    sites.sort(key=lambda site: site.rank not in blamed)
    return Finding(
        verdict=verdict, summary=summary, culprit_ranks=sorted(blamed), sites=sites, facts=facts, fix=fix
    )
