"""HTML rendering of blocks, as a self-contained page or as a fragment for a notebook."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import jinja2

from collinea.report.blocks import MAX_TABLE_ROWS, Block, Figure
from collinea.report.style import DARK_MODE_COLOURS
from collinea.text import escape_control_characters


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("collinea.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["kind"] = lambda block: type(block).__name__
    environment.globals |= {"in_the_dark": DARK_MODE_COLOURS, "most_rows": MAX_TABLE_ROWS}
    environment.filters["printable"] = escape_control_characters
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment


def render_template(template_name: str, with_plotly: bool, **context: Any) -> str:
    """Render a template with the variables in `context`, and with the plotly.js source inlined if `with_plotly`."""
    plotly_source = ""
    if with_plotly:
        from plotly.offline import get_plotlyjs

        plotly_source = get_plotlyjs()
    return _get_environment().get_template(template_name).render(plotly=plotly_source, **context)


def render_page(title: str, subtitle: str, blocks: Sequence[Block]) -> str:
    return render_template(
        "report.html", any(isinstance(block, Figure) for block in blocks), title=title, subtitle=subtitle, blocks=blocks
    )


def render_fragment(blocks: Sequence[Block]) -> str:
    return render_template("fragment.html", False, blocks=blocks)
