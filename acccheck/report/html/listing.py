"""Code as the page shows it: coloured, of bounded length, with the suspect lines marked."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from ...base.log import printable

# A fused C++ kernel can run to many thousands of lines; the dump has them all.
_MAX_LINES, _MAX_WIDTH = 400, 1000


@dataclass(frozen=True)
class Line:
    html: Markup
    marked: bool


@dataclass(frozen=True)
class Listing:
    title: str
    lines: list[Line]
    omitted: int


def listing(
    title: str, language: str, lines: Sequence[str], marked: Collection[int] = ()
) -> Listing:
    start = max(0, min(min(marked, default=0) - _MAX_LINES // 2, len(lines) - _MAX_LINES))
    shown = [printable(line.expandtabs(4)[:_MAX_WIDTH]) for line in lines[start:][:_MAX_LINES]]
    lexer = get_lexer_by_name(language, stripnl=False)
    # Pygments escapes the text, and closes its tags at the end of each line.
    coloured = highlight("\n".join(shown), lexer, HtmlFormatter(nowrap=True)).splitlines()
    return Listing(
        title,
        [Line(Markup(html), at in marked) for at, html in enumerate(coloured, start)],
        len(lines) - len(shown),
    )
