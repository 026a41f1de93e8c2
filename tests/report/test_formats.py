"""How numbers are rounded, and that text stays text."""

import math
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from steadytrain.ranking.intervals import Difference
from steadytrain.report.formats import Figure, Table, as_latex, as_markdown, with_deviation, with_interval

SIGNS = r"""[a_b] 50% R&D \x $1 #{} ~^ <b>|--* `it's` "q" é λ≤Ω→µ…"""


@pytest.mark.parametrize(
    ("mean", "deviation", "text"),
    [
        (0.41234, 0.01267, "0.412 ± 0.013"),
        (0.41234, 0.0996, "0.41 ± 0.10"),
        (87.81, 1.44, "87.8 ± 1.4"),
        (48211.0, 1349.0, "48200 ± 1300"),
        (1.8787e-06, 4.2e-08, "(1.879 ± 0.042)e-06"),
        (3.3e25, 5.1e25, "(3.3 ± 5.1)e+25"),
        (-0.0001, 0.5, "0.00 ± 0.50"),
        (1.0, 0.0, "1.000 ± 0"),
        (1234.56, None, "1235"),
        (math.inf, None, "inf"),
    ],
)
def test_digits_follow_the_deviation(mean, deviation, text):
    assert with_deviation(mean, deviation) == text


def test_a_rounded_number_is_within_a_twentieth_of_its_deviation():
    draw = random.Random(0)
    for _ in range(2000):
        mean = draw.gauss(0, 1) * 10 ** draw.uniform(-12, 12)
        spread = abs(mean) * 10 ** draw.uniform(-5, 2)
        shown, shown_spread, power = re.fullmatch(
            r"\(?(\S+) ± ([\d.]+)\)?(.*)", with_deviation(mean, spread)
        ).groups()
        assert [float(shown + power), float(shown_spread + power)] == pytest.approx(
            [mean, spread], abs=spread / 19
        )
        ends = [mean, mean - spread, mean + spread]
        found = re.split(r"[ ,\[\]]+", with_interval(Difference(*ends, 3)).rstrip("]"))
        assert list(map(float, found)) == pytest.approx(ends, abs=spread / 19)


def test_markdown_shows_the_signs_themselves():
    from markdown import markdown  # TensorBoard brings it

    table = Table(["_key_", "a_b"], [["a|b <i>*x*</i> [l](u)\n`c`", Figure("1.0 ± 0.1", True)]])
    html = markdown(as_markdown(table).replace("\\<", "&lt;"), extensions=["tables"])
    assert re.findall(r"<t[dh](?: [^>]*)?>(.*?)</t[dh]>", html) == [
        *("_key_", "a_b"),
        *(r"a|b &lt;i&gt;*x*&lt;/i&gt; [l](u)\n`c`", "<strong>1.0 ± 0.1</strong>"),
    ]


@pytest.mark.processes
@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext"
)
def test_latex_compiles_and_shows_the_signs_themselves():
    numbers = [Figure(with_deviation(2e-6, 3e-8), True), Figure(with_interval(Difference(-1, -2, 0.5, 3)))]
    rows = [[SIGNS, *numbers], [SIGNS, Figure("nan"), Figure("-inf")], ["*", Figure(""), None]]
    Path("table.tex").write_text(
        as_latex(Table(["a_key", "val/loss", "Δ val/loss"], rows, ["two\n\\lines"], [2]))
    )
    preamble = r"\documentclass{article}\usepackage{booktabs}\pdfpagewidth=20in"
    Path("paper.tex").write_text(preamble + r"\begin{document}\input{table}\end{document}")
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper"], capture_output=True, stdin=subprocess.DEVNULL
    )
    assert done.returncode == 0, done.stdout.decode(errors="replace")
    text = subprocess.check_output(["pdftotext", "-layout", "paper.pdf", "-"], text=True)
    assert text.count("50% R&D \\x") == text.count("<b>|--*") == 2 and "lines" not in text
    assert all(part in text for part in ("(2.000 ± 0.030) × 10", "−6", "−1.0 [−2.0, +0.5]", "λ≤", "−∞"))
