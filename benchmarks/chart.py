"""Draws the README's table of speed-ups into docs/speed.svg."""

import re
from html import escape
from pathlib import Path

ROOT = Path(__file__).parents[1]
WIDTH, LABELS, ROW = 800, 440, 28


def headlines() -> list[tuple[str, str, str]]:
    return re.findall(r"(?m)^\| (.+) \| (.+) \| ([\d.]+)x \|$", (ROOT / "README.md").read_text())


def chart() -> str:
    rows = headlines()
    scale, height = (WIDTH - LABELS - 60) / max(float(ratio) for *_, ratio in rows), ROW * (len(rows) + 1)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"',
        ' font-family="sans-serif" font-size="13">',
        f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>',
    ]
    for index, (what, peer, ratio) in enumerate(rows):
        top, length = 6 + ROW * index, round(float(ratio) * scale)
        parts += [
            f'<text x="{LABELS - 8}" y="{top + 14}" text-anchor="end">{escape(what)}, vs {escape(peer)}</text>',
            f'<rect x="{LABELS}" y="{top}" width="{length}" height="20" fill="#0072b2"/>',
            f'<text x="{LABELS + length + 6}" y="{top + 14}">{ratio}x</text>',
        ]
    even = round(LABELS + scale)
    parts += [
        f'<path d="M{even} 2V{height - 22}" stroke="#d55e00" stroke-dasharray="3 3"/>',
        f'<text x="{even}" y="{height - 8}" text-anchor="middle" fill="#d55e00">as fast</text>',
    ]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (ROOT / "docs/speed.svg").write_text(chart())
