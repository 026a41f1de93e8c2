"""Draws the README's picture: PYTHONPATH=tests python -m benchmarks.picture. It needs Chromium."""

import os
import subprocess
import sys
import tempfile

from benchmarks.measuring import ROOT, run
from browsing import open_page
from steadytrain.data import Spirals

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


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests"), str(ROOT / "src")])
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        undoing = (*RUN, "policy.spike.action=rollback", "run_dir=undone")
        run(*RUN, "run_dir=left_alone")
        killed = subprocess.run(
            [sys.executable, *undoing], env=os.environ | {"SIGNAL_AT": "750", "SIGNAL": "SIGKILL"}
        )
        assert killed.returncode == -9
        run(*undoing)
        print(run("-m", "steadytrain", "verify", "undone")[1])
        run("-m", "steadytrain", "report", "left_alone", "undone")
        with open_page("report.html") as page:
            page.browser.set_viewport_size({"width": 900, "height": 900})
            page.choose("scale", "without outliers")
            page.show("train/loss_step").locator("..").screenshot(path=ROOT / "docs" / "spike.png")
