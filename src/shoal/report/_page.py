"""The frame of a page that needs no network and no other file."""

from collections.abc import Iterable
from html import escape
from importlib.resources import files
from string import Template


def tag(name: str, text: str, style: str = "") -> str:
    return f"<{name}{f' class={style}' if style else ''}>{escape(text)}</{name}>"


def page(title: str, parts: Iterable[str], plotly: str = "") -> str:
    template = Template(files("shoal.report").joinpath("page.html").read_text(encoding="utf-8"))
    return template.substitute(title=title, body="\n".join(parts), plotly=plotly)
