"""Draws the manual's pictures: PYTHONPATH=tests python -m benchmarks.picture. It needs Chromium, pdflatex and pdftoppm."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits

from benchmarks.measuring import ROOT, run
from browsing import open_page
from steadytrain.data import Spirals

DOCS = ROOT / "docs"
RUN = (
    ROOT / "src" / "train.py",
    "data=spirals",
    "data.train._target_=benchmarks.picture.OneBadSample",
    "data.train.size=128000",
    "data.batch_size=128",
    "data.shuffle=false",
    "optimizer=sgd",
    "optimizer.lr=0.1",
    "optimizer.momentum=0.9",
    "trainer.clip_norm=null",
    "trainer.max_epochs=1",
    "trainer.log_every=5",
    "checkpoint.every_steps=100",
    "+policy.signaller._target_=toys.Signaller",
)


class OneBadSample(Spirals):
    def __init__(self, size, seed):
        super().__init__(size, seed)
        self.tensors[0][128 * 399] *= 10_000


def steadytrain(*words):
    subprocess.run([sys.executable, "-m", "steadytrain", *map(str, words)], capture_output=True)


def spike():
    undoing = (*RUN, "policy.spike.action=rollback", "run_dir=undone")
    run(*RUN, "run_dir=left_alone")
    killed = subprocess.run(
        [sys.executable, *undoing], env=os.environ | {"SIGNAL_AT": "750", "SIGNAL": "SIGKILL"}
    )
    assert killed.returncode == -9
    run(*undoing)
    print(run("-m", "steadytrain", "verify", "undone")[1])
    run("-m", "steadytrain", "report", "left_alone", "undone")
    with open_page("report.html", width=900) as page:
        page.choose("scale", "without outliers")
        picture = page.saved_chart("train/loss_step", "PNG")
    (DOCS / "spike.png").write_bytes(picture)


def top_of(folder, name, height, theme="light"):
    run("-m", "steadytrain", "report", folder)
    with open_page(f"{folder}/report.html", 1040, height, theme) as page:
        # The scratch folder's name says nothing to a reader.
        page.browser.locator(".answer, dl").evaluate_all(
            "(parts, folder) => parts.forEach((part) => (part.innerHTML = part.innerHTML.replaceAll(folder, '')))",
            os.getcwd() + "/",
        )
        page.settle()
        page.browser.screenshot(path=DOCS / name)


def sweep():
    grid = ("data=spirals", "trainer.max_epochs=4", "optimizer.lr=0.001,0.01,0.1", "seed=0,1,2")
    steadytrain("train", "-m", *grid, "run_dir=outputs/rates")
    top_of("outputs/rates", "report_sweep.png", 1175)
    columns = ("--metric", "val/loss", "--metric", "test/accuracy", "--format", "latex")
    Path("rates.tex").write_text(
        subprocess.check_output(
            [sys.executable, "-m", "steadytrain", "table", "outputs/rates", *columns], text=True
        )
    )
    steadytrain("plot", "outputs/rates", "--tag", "val/loss", "--output", "rates.pdf")
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        r"\pdfpagewidth=7.4in\pdfpageheight=2.6in\hoffset=-0.9in\voffset=-0.95in"
        r"\shipout\hbox{\raisebox{1.3in}{\input{rates}}\quad\includegraphics{rates}}\end{document}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], check=True, capture_output=True)
    subprocess.run(["pdftoppm", "-png", "-r", "130", "-singlefile", "paper.pdf", DOCS / "paper"], check=True)


def diverged():
    steadytrain(
        "train",
        "data=spirals",
        "optimizer=sgd",
        "optimizer.lr=100",
        "trainer.clip_norm=null",
        "run_dir=outputs/wild",
    )
    top_of("outputs/wild", "report_diverged.png", 995, "dark")


def layers():
    steadytrain(
        "train",
        *("data=spirals", "model.layers=6", "optimizer=sgd", "trainer.clip_norm=null", "trainer.log_every=2"),
        *(
            "+policy=[layers,schedule]",
            "policy.schedule.epoch2value_multiplier={1:300}",
            "run_dir=outputs/by_layer",
        ),
    )
    steadytrain("report", "outputs/by_layer")
    with open_page("outputs/by_layer/report.html", 1040, 3500) as page:
        last = page.show("Update (relative to the weights)").bounding_box()
        top = page.browser.get_by_role("heading", name="Layers", exact=True).bounding_box()["y"] - 10
        clip = {"x": 0, "y": top, "width": 1040, "height": last["y"] + last["height"] + 10 - top}
        page.browser.screenshot(path=DOCS / "report_layers.png", clip=clip)


def mistakes():
    """On the UCI handwritten digits of Alpaydin and Kaynak, which scikit-learn brings."""
    digits = load_digits()
    for at, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        Path(f"digits/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 - 15.9 * pixels).astype("uint8")).save(f"digits/{label}/{at}.png")
    steadytrain(
        "train",
        "data=image_folder",
        "data.path=digits",
        "data.augment=false",
        "trainer.max_epochs=1",
        "run_dir=outputs/digits",
    )
    steadytrain("report", "outputs/digits")
    with open_page("outputs/digits/report.html", 720, 3500) as page:
        page.browser.add_style_tag(content=".mistakes tbody tr:nth-child(n + 5) { display: none }")
        top = page.browser.get_by_text("Worst mistakes").bounding_box()["y"] - 10
        matrix = page.browser.locator(".matrix:visible").bounding_box()
        clip = {"x": 0, "y": top, "width": 720, "height": matrix["y"] + matrix["height"] + 10 - top}
        page.browser.screenshot(path=DOCS / "report_mistakes.png", clip=clip, full_page=True)


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests"), str(ROOT / "src")])
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for draw in spike, sweep, diverged, layers, mistakes:
            draw()
