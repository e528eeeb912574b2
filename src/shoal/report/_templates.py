"""Renders the Jinja2 templates in templates/. A page needs no network and no other file."""

from jinja2 import Environment, PackageLoader, StrictUndefined


def _plotly_js() -> str:
    from plotly.offline import get_plotlyjs

    return str(get_plotlyjs())


_ENVIRONMENT = Environment(
    loader=PackageLoader("shoal.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)


def render(template: str, **values: object) -> str:
    return _ENVIRONMENT.get_template(template).render(plotly_js=_plotly_js, **values)
