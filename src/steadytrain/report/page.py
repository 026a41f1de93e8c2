"""A self-contained HTML page. All text is escaped here, so users' text stays text."""

import base64
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any

from steadytrain.files.tables import show

_FIRST_LINE = '<!doctype html><html lang="en"><meta charset="utf-8">'
_CONTROLS = """<form id="controls" autocomplete="off">
<label>x axis <select name="axis"><option>step</option><option>time</option><option>learning rate</option></select></label>
<label>y scale <select name="scale"><option>auto</option><option>linear</option><option>log</option><option>without outliers</option></select></label>
<label>smoothing <input name="smoothing" type="range" min="0" max="1" step="0.05" value="0"></label>
<label{hidden}><input name="bands" type="checkbox" checked> repeats as mean and range</label>
<span>Drag to zoom; double-click to zoom out.</span>
<div id="legend"></div>
</form><noscript>The charts need JavaScript.</noscript>"""


class Page:
    """A page, built part by part. page.js finds its parts by their ids and classes."""

    def __init__(self, title: str) -> None:
        self._title, self._parts = title, list[str]()
        self.data: dict[str, Any] = {"runs": []}  # for page.js
        self.text(title, "h1")

    def text(self, text: str, tag: str = "p") -> None:
        """Adds text in an HTML element, by default a paragraph."""
        self._parts.append(f"<{tag}>{escape(text)}</{tag}>")

    def table(self, rows: Iterable[Sequence[Any]], header: Sequence[str] = (), kind: str = "plain") -> None:
        """Adds a table, sortable if it has a header. The kind "runs" has a row for each run of `data`, in order."""

        def row(cells: Sequence[Any], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{escape(show(cell))}</{tag}>" for cell in cells) + "</tr>"

        head = f"<thead>{row(header, 'th')}</thead>" if header else ""
        body = "\n".join(row(cells, "td") for cells in rows)
        self._parts.append(f'<div class="table {kind}"><table>{head}<tbody>{body}</tbody></table></div>')

    def details(self, summary: str, text: str) -> None:
        """Adds a block of text that is folded away under its summary."""
        self._parts.append(
            f"<details><summary>{escape(summary)}</summary><pre>{escape(text)}</pre></details>"
        )

    def image(self, png: bytes, description: str) -> None:
        """Adds a PNG image, embedded in the page."""
        self._parts.append(_image(base64.b64encode(png).decode(), description))

    def frames(self, title: str, frames: Sequence[tuple[int, Mapping[str, str]]]) -> None:
        """Adds logged images or texts, given by step as media.jsonl has them, with a slider that chooses one."""
        last = len(frames) - 1
        slider = f'<input type="range" aria-label="step" max="{last}" value="{last}" autocomplete="off">'
        self._parts.append(
            f'<figure class="frames"><figcaption>{escape(title)} {slider if last else ""}</figcaption>'
        )
        for index, (step, frame) in enumerate(frames):
            shown = (
                _image(str(frame["png"]), title)
                if "png" in frame
                else f"<pre>{escape(str(frame['text']))}</pre>"
            )
            self._parts.append(
                f"<div{'' if index == last else ' hidden'}><p>step {int(step)}</p>{shown}</div>"
            )
        self._parts.append("</figure>")

    def controls(self, has_repeats: bool) -> None:
        """Adds the controls that all charts share. The switch for repeats shows only if there are any."""
        self._parts.append(_CONTROLS.format(hidden="" if has_repeats else " hidden"))

    def charts(self, heading: str, charts: Mapping[str, Any]) -> None:
        """Adds a section of charts, unless there are none. `charts` says, by title, what page.js is to draw."""
        if charts:
            self.text(heading, "h2")
            figures = (
                f'<figure><figcaption>{escape(title)}</figcaption><div class="chart" data-chart="{escape(json.dumps(chart))}"></div></figure>'
                for title, chart in charts.items()
            )
            self._parts += ['<div class="charts">', *figures, "</div>"]

    def html(self) -> str:
        """Returns the whole page, with its styles, data and scripts inside it."""
        from plotly.offline import get_plotlyjs

        own = files(__package__)
        scripts = get_plotlyjs(), own.joinpath("page.js").read_text(encoding="utf-8")
        digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
        # The browser runs these two scripts and no other, and fetches nothing.
        allowed = " ".join(f"'sha256-{digest}'" for digest in digests)
        policy = f"default-src 'none'; img-src data: blob:; style-src 'unsafe-inline'; script-src {allowed}"
        data = json.dumps(self.data, separators=(",", ":"), allow_nan=False).replace("<", r"\u003c")
        parts = [
            _FIRST_LINE,
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
            f"<title>{escape(self._title)}</title>",
            f"<style>{own.joinpath('page.css').read_text(encoding='utf-8')}</style>",
            *self._parts,
            f'<script id="data" type="application/json">{data}</script>',
            *(f"<script>{script}</script>" for script in scripts),
            "</html>\n",
        ]
        return "\n".join(parts)


def is_report(path: Path) -> bool:
    """Returns whether a file begins as the report of every release does."""
    with path.open("rb") as file:
        return file.read(len(_FIRST_LINE) + 1) == f"{_FIRST_LINE}\n".encode()


def _image(encoded: str, description: str) -> str:
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{escape(encoded)}">'
