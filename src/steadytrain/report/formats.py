"""Writes a table as text, Markdown, LaTeX or CSV. In each of them, a user's text stays text."""

import io
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from steadytrain.files.tables import aligned, printable, show, write_rows
from steadytrain.ranking.intervals import Difference

_DIGITS = 4  # of a number whose deviation is not known
# pdfLaTeX has these only as mathematics.
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi omega"
_SYMBOLS = {
    unicodedata.lookup(
        f"greek {'small' if name.islower() else 'capital'} letter {name.lower().replace('mbd', 'md')}"
    ): name
    for name in f"{_GREEK} Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega".split()
} | {"≤": "leq", "≥": "geq", "≠": "neq", "≈": "approx", "∞": "infty"}
_IN_LATEX = {
    **{sign: "\\" + sign for sign in "#$%&_{}"},
    # After the \\ that ends a row, a bracket or a star would be read as its argument.
    **{sign: f"{{{sign}}}" for sign in "[]*"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r'\texttt{"}',
    "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}",
    **{sign: f"$\\{name}$" for sign, name in _SYMBOLS.items()},
}


class Figure(NamedTuple):
    """A cell of numbers that we have formatted, and that LaTeX therefore sets as mathematics."""

    text: str
    is_best: bool = False
    value: float | None = None  # by which a page sorts it

    def __str__(self) -> str:
        return self.text


class Table(NamedTuple):
    """A table for people. A cell is a `Figure`, or anything else, which is shown as text."""

    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    notes: Sequence[str] = ()
    breaks: Sequence[int] = ()  # the rows that begin a new group


# Numbers


def with_deviation(mean: float, deviation: float | None) -> str:
    """Returns "0.412 ± 0.013": the deviation to two digits, and the mean to the same place."""
    if not deviation:
        return f"{mean:#.{_DIGITS}g}".rstrip(".") + ("" if deviation is None else " ± 0")
    (mean_text, deviation_text), power = _to_place_of(deviation, mean, deviation)
    return f"({mean_text} ± {deviation_text}){power}" if power else f"{mean_text} ± {deviation_text}"


def with_interval(difference: Difference) -> str:
    """Returns "-0.031 [-0.052, -0.010]", to two digits of the interval's half width."""
    if difference.mean is None:
        return ""
    if difference.low is None or difference.high is None:
        return f"{difference.mean:+.{_DIGITS - 1}g}"
    numbers = difference.mean, difference.low, difference.high
    if difference.low == difference.high:
        return "{:+.3g} [{:+.3g}, {:+.3g}]".format(*numbers) if difference.mean else "0 [0, 0]"
    texts, power = _to_place_of((difference.high - difference.low) / 2, *numbers, sign="+")
    return "{1}{0} [{2}{0}, {3}{0}]".format(power, *texts)


def _to_place_of(spread: float, *numbers: float, sign: str = "") -> tuple[list[str], str]:
    """Rounds numbers to the second digit of `spread`. Returns them, and the power of ten taken out, as "e-06" or ""."""
    top = _exponent(max(map(abs, numbers)))
    place = max(_exponent(spread) - 1, top - 8)  # Past nine digits, a float32 has only noise.
    power = 0 if -4 <= top <= 4 else top
    decimals = max(0, power - place)
    texts = [f"{round(number, -place) / 10.0**power + 0.0:{sign}.{decimals}f}" for number in numbers]
    return texts, f"e{power:+03d}" if power else ""


def _exponent(number: float) -> int:
    """Returns the power of ten of a number's first digit, once it is rounded to two."""
    return int(f"{number:.1e}".partition("e")[2]) if math.isfinite(number) else 0


# Tables


def as_text(table: Table) -> str:
    """Returns the table in columns. A terminal has no bold, so the best has a star."""

    def cell(value: Any) -> str:
        return printable(show(value)) + (" *" if _is_best(value) else "")

    lines = aligned(map(cell, row) for row in [table.header, *table.rows]).split("\n")
    for row in reversed(table.breaks):
        lines.insert(1 + row, "")
    starred = (
        ["* is the best of its column."]
        if any(_is_best(value) for row in table.rows for value in row)
        else []
    )
    notes = [*starred, *map(printable, table.notes)]
    return "\n".join([*lines, *([""] if notes else []), *notes]) + "\n"


def as_markdown(table: Table) -> str:
    """Returns the table as GitHub's Markdown, with its notes as paragraphs below it."""

    def text(value: Any) -> str:
        # Within a word an underscore is no markup. A colon or a dot may begin a link.
        markup = r"[\\`*|<>\[\]&~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
        return re.sub(markup, r"\\\g<0>", printable(show(value)))

    def line(cells: Iterable[Any]) -> str:
        texts = (
            f"**{cell}**" if _is_best(cell) else str(cell) if isinstance(cell, Figure) else text(cell)
            for cell in cells
        )
        return f"| {' | '.join(texts)} |"

    rule = line("---:" if is_numeric else "---" for is_numeric in numeric_columns(table))
    lines = [line(table.header), rule, *map(line, table.rows)]
    return "\n\n".join(["\n".join(lines), *map(text, table.notes)]) + "\n"


def as_latex(table: Table) -> str:
    """Returns a `tabular` for the booktabs package, with its notes as comments."""

    def cell(value: Any) -> str:
        if not isinstance(value, Figure):
            text = "".join(_IN_LATEX.get(sign, sign) for sign in printable(show(value)))
            return re.sub("-(?=-)", "-{}", text)  # Two hyphens would become a dash.
        formula = re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", value.text)
        formula = formula.replace("±", r"\pm").replace("inf", r"\infty").replace("nan", r"\mathrm{NaN}")
        formula = formula and "$" + formula.replace(" [", r"\ [") + "$"
        return rf"\textbf{{\boldmath{formula}}}" if value.is_best else formula

    header, *rows = (" & ".join(map(cell, row)) + r" \\" for row in [table.header, *table.rows])
    for row in reversed(table.breaks):
        rows.insert(row, r"\midrule")
    alignment = "".join("r" if is_numeric else "l" for is_numeric in numeric_columns(table))
    comments = [f"% {printable(note)}" for note in (r"Needs \usepackage{booktabs}.", *table.notes)]
    body = [r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*comments, rf"\begin{{tabular}}{{{alignment}}}", *body, r"\end{tabular}"]) + "\n"


def as_csv(rows: Iterable[Sequence[Any]]) -> str:
    """Returns the rows as CSV, with all the digits of each number."""
    text = io.StringIO()
    write_rows(text, ([str(cell) if isinstance(cell, Figure) else cell for cell in row] for row in rows))
    return text.getvalue()


def numeric_columns(table: Table) -> list[bool]:
    """Returns for each column whether it has numbers, which line up on the right."""
    return [
        any(isinstance(row[at], Figure | int | float) for row in table.rows)
        for at in range(len(table.header))
    ]


def _is_best(cell: Any) -> bool:
    return isinstance(cell, Figure) and cell.is_best
