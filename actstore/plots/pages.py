"""HTML files that need nothing beside them. Templates escape every value, and a page may load nothing."""

import base64
import functools
import hashlib
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import jinja2

from actstore.plots.scripts import map_script
from actstore.plots.style import Figure, narrow


@functools.cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("actstore.plots")
    return jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)


def render(template: str, **values: Any) -> bytes:
    script = map_script() + (files("actstore.plots") / "templates/page.js").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = _templates().get_template(template).render(script=script, script_digest=digest, **values)
    return page.encode(errors="replace")


def image(draw: Callable[[], Figure]) -> dict[str, Any]:
    """What a <picture> needs: the figure, and the same for a narrow screen. SVG in an <img> can run no script."""
    figure = draw()
    with narrow():
        stacked = draw()
    return {"source": _source(figure), "narrow": _source(stacked), "width": round(figure.get_figwidth() * 110)}


def _source(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(figure.encoded("svg")).decode()
