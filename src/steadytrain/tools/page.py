"""A self-contained HTML page. All text is escaped here, so users' text stays text."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from steadytrain.files import write_text
from steadytrain.plotting import Mark, Series, draw, new_figure
from steadytrain.sweeps.leaderboard import show

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2330; max-width: 1120px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em; overflow-wrap: anywhere }
h2 { font-size: 1.15em; margin-top: 2em; border-bottom: 1px solid #d8dce3 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: .8em 0 }
th, td { text-align: left; vertical-align: top; padding: .25em 1.4em .25em 0; border-bottom: 1px solid #eceef2 }
td { overflow-wrap: anywhere } td:first-child { white-space: nowrap }
img { width: 100%; max-width: 550px }
pre { background: #f5f6f8; padding: .8em; overflow: auto; max-height: 26em; white-space: pre-wrap }
"""


class Page:
    """A page, built part by part."""

    def __init__(self, title: str) -> None:
        self._parts = [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">""",
            f"<title>{escape(title)}</title><style>{_STYLE}</style>",
        ]
        self.text(title, "h1")

    def text(self, text: str, tag: str = "p") -> None:
        self._parts.append(f"<{tag}>{escape(text)}</{tag}>")

    def table(self, rows: Iterable[Sequence[Any]], header: Sequence[str] = ()) -> None:
        def row(cells: Sequence[Any], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{escape(show(cell))}</{tag}>" for cell in cells) + "</tr>"

        self._parts += [
            "<table>",
            row(header, "th") if header else "",
            *(row(cells, "td") for cells in rows),
            "</table>",
        ]

    def details(self, summary: str, text: str) -> None:
        self._parts.append(
            f"<details><summary>{escape(summary)}</summary><pre>{escape(text)}</pre></details>"
        )

    def image(self, png: bytes, description: str) -> None:
        self._parts.append(
            f'<img alt="{escape(description)}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
        )

    def chart(self, series: Series, x_label: str, title: str, marks: Sequence[Mark] = ()) -> None:
        figure, (axes,) = new_figure(width=5.5)
        draw(axes, series, x_label, title, marks)
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=150)
        self.image(png.getvalue(), title)

    def save(self, path: Path) -> None:
        write_text(path, "\n".join([*self._parts, "</html>\n"]))
