import re
from pathlib import Path

import pytest
from chart import chart, headlines

ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*ROOT.glob("*.md"), *MANUAL]


def prose_of(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors_of(page):
    titles = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), anchor


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in MANUAL if f"]({page.relative_to(ROOT)})" not in readme] == []


def test_the_headlines_are_measured_figures_and_the_chart_shows_them():
    figures = (ROOT / "docs/performance.md").read_text()
    assert [ratio for *_, ratio in headlines() if f" {ratio}x" not in figures] == []
    assert (ROOT / "docs/speed.svg").read_text() == chart(), "run benchmarks/chart.py"
