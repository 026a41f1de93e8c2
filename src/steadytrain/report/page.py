"""A self-contained HTML page. All text is escaped here, so users' text stays text."""

import base64
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from steadytrain.files.tables import show
from steadytrain.report.advice import Answer
from steadytrain.report.formats import Figure, Table, as_csv, as_latex, numeric_columns

_FIRST_LINE = '<!doctype html><html lang="en"><meta charset="utf-8">'
_CONTROLS = """<form id="controls" autocomplete="off">
<label>x axis <select name="axis"><option>step</option><option>time</option><option>learning rate</option></select></label>
<label>y scale <select name="scale"><option>auto</option><option>linear</option><option>log</option><option>without outliers</option></select></label>
<label>smoothing <input name="smoothing" type="range" min="0" max="1" step="0.05" value="0"></label>
<label{hidden}><input name="bands" type="checkbox" checked> repeats as mean and range</label>
<span>Drag to zoom; double-click to zoom out.</span>
<div id="legend"></div>
</form><noscript>The charts need JavaScript.</noscript>"""
_SAVE = '<span class="save"><button value="png">PNG</button><button value="svg">SVG</button></span>'


class Picture(NamedTuple):
    """A PNG image, which may be a table's cell."""

    encoded: str  # in base64
    description: str


class Shaded(NamedTuple):
    """A cell of a confusion matrix."""

    samples: int
    share: float  # of its row
    is_right: bool


class Page:
    """A page, built part by part. page.js finds its parts by their ids and classes."""

    def __init__(self, title: str) -> None:
        self._title, self._parts = title, list[str]()
        self.data: dict[str, Any] = {"runs": []}  # for page.js
        self.text(title, "h1")

    def text(self, text: str, tag: str = "p") -> None:
        """Adds text in an HTML element, by default a paragraph."""
        self._parts.append(_element(tag, text))

    def answer(self, answer: Answer) -> None:
        """Adds the box that says what came of the runs, and what to do next."""
        steps = [
            f"<li>{escape(text)}{command and _element('code', command)}</li>"
            for text, command in answer.steps
        ]
        self._parts += [
            f'<section class="answer{" bad" * answer.is_bad}">{_element("strong", answer.headline)}',
            *(_element("p", finding) for finding in answer.findings),
            *(["<h3>What to do next</h3><ul>", *steps, "</ul>"] if steps else []),
            "</section>",
        ]

    def facts(self, facts: Iterable[tuple[str, str]]) -> None:
        """Adds a list of names, each with its value."""
        self._parts += [
            "<dl>",
            *(_element("dt", name) + _element("dd", value) for name, value in facts),
            "</dl>",
        ]

    def table(self, table: Table, name: str, exact: Sequence[Sequence[Any]] = ()) -> None:
        """Adds a table that sorts and downloads. `exact` is its CSV, if that has more digits or columns.

        The table named "runs" has a row for each run of `data`, in order.
        """
        self._parts.append(_table(table, name, exact))

    def details(self, summary: str, text: str) -> None:
        """Adds a block of text that is folded away under its summary."""
        self._parts.append(f"<details>{_element('summary', summary)}{_element('pre', text)}</details>")

    def picture(self, picture: Picture) -> None:
        """Adds an image, embedded in the page."""
        self._parts.append(_image(picture))

    def frames(self, title: str, frames: Mapping[int, Picture | Table | str], best: int | None) -> None:
        """Adds a tag's contents by step, with a slider that chooses one. It begins at the best step, or at the last."""
        steps = list(frames)
        shown = steps.index(best) if best in steps else len(steps) - 1
        slider = f'<input type="range" aria-label="step" max="{len(steps) - 1}" value="{shown}" autocomplete="off">'
        self._parts.append(
            f'<figure class="frames"><figcaption>{escape(title)} {slider if steps[1:] else ""}</figcaption>'
        )
        for index, (step, frame) in enumerate(frames.items()):
            if isinstance(frame, Table):
                content = _table(frame, "matrix")
            else:
                content = _image(frame) if isinstance(frame, Picture) else _element("pre", frame)
            caption = _element("p", f"step {step}" + ", the best" * (step == best))
            self._parts.append(f"<div{'' if index == shown else ' hidden'}>{caption}{content}</div>")
        self._parts.append("</figure>")

    def controls(self, has_repeats: bool) -> None:
        """Adds the controls that all charts share. The switch for repeats shows only if there are any."""
        self._parts.append(_CONTROLS.format(hidden="" if has_repeats else " hidden"))

    def charts(self, heading: str, charts: Mapping[str, Any]) -> None:
        """Adds a section of charts, unless there are none. `charts` says, by title, what page.js is to draw."""
        if charts:
            self.text(heading, "h2")
            figures = (
                f'<figure><figcaption>{escape(title)}</figcaption>{_SAVE}<div class="chart" data-chart="{escape(json.dumps(chart))}"></div></figure>'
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


def _element(tag: str, text: str, attributes: str = "") -> str:
    return f"<{tag}{attributes}>{escape(text)}</{tag}>"


def _image(picture: Picture) -> str:
    return f'<img alt="{escape(picture.description)}" src="data:image/png;base64,{escape(picture.encoded)}">'


def _table(table: Table, name: str, exact: Sequence[Sequence[Any]] = ()) -> str:
    plain = table._replace(rows=[list(map(_plain, row)) for row in table.rows])
    sides = [' class="number"' * is_numeric for is_numeric in numeric_columns(plain)]
    head = "".join(_element("th", text, side) for text, side in zip(table.header, sides, strict=True))
    body = "\n".join(f"<tr>{''.join(map(_cell, row, sides))}</tr>" for row in table.rows)
    files = {"CSV": ("csv", as_csv(exact or [plain.header, *plain.rows])), "LaTeX": ("tex", as_latex(plain))}
    links = "".join(
        f'<a download="{name}.{ending}" href="data:text/plain;charset=utf-8,{quote(text, errors="replace")}">{label}</a>'
        for label, (ending, text) in files.items()
    )
    notes = "".join(_element("p", note) for note in table.notes)
    return (
        f'<div class="table {name}"><div><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'
        f'<span class="save">{links}</span>{notes}</div>'
    )


def _plain(cell: Any) -> Any:
    return cell.samples if isinstance(cell, Shaded) else None if isinstance(cell, Picture) else cell


def _cell(cell: Any, side: str) -> str:
    if isinstance(cell, Picture):
        return f"<td>{_image(cell)}</td>"
    if isinstance(cell, Shaded):
        colour = f"rgb(var(--{'right' if cell.is_right else 'wrong'}) / {0.6 * cell.share**0.5:.2f})"
        return _element("td", str(cell.samples), f'{side} style="background: {colour}"')
    if isinstance(cell, Figure):
        order = "" if cell.value is None else f' data-value="{cell.value}"'
        return f"<td{side}{order}>{_element('b', cell.text) if cell.is_best else escape(cell.text)}</td>"
    return _element("td", show(cell), side)
