"""Filling templates. Every value is escaped for the template's language, so names from a model stay text."""

import re
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from optimizer.units import format_size

from . import charts, figures
from .terminal import printable

_PLAIN_WORD = re.compile(
    r"(?!.*www\.)([^\W_]|(?<=[^\W_])_(?=[^\W_])|[-+.,;'()/%=?\N{RIGHTWARDS ARROW}])*:?", re.IGNORECASE
)


def render(template: str, **variables: Any) -> str:
    is_html = template.endswith(".html")
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=is_html,
        finalize=_visible if is_html else _markdown_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"size": format_size, "error": figures.format_error, "code": _markdown_code}
    return environment.get_template(template).render(figures=figures, charts=charts, **variables)


def _visible(value: object) -> str:
    return value if isinstance(value, Markup) else printable(value)


def _markdown_text(value: object) -> str:
    """Prose that may quote names. A word that could become markup, a link or a mention is set as code."""
    if isinstance(value, Markup):
        return value
    words = printable(value).replace(" -> ", " \N{RIGHTWARDS ARROW} ").split(" ")
    return " ".join(word if _PLAIN_WORD.fullmatch(word) else _markdown_code(word) for word in words)


def _markdown_code(value: object) -> Markup:
    """A code span, or character references where one could break out of a span, a table cell or an HTML block."""
    text = printable(value)
    if text.strip() and not re.search(r"[`|<\\]", text):
        return Markup(f"`{text}`")
    return Markup("<code>" + re.sub(r"[\W_]", lambda match: f"&#{ord(match[0])};", text) + "</code>")
