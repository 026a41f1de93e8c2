import sys
from pathlib import Path

import psutil
import pytest

from helpers import POINTS, SIGNALLER, Process, wait_until
from steadytrain.files.painter import Painter

ALARM = "+policy.ask={_target_:toys.Asker,request:alarm,step:2}"


@pytest.mark.processes
def test_plots_appear_while_the_training_process_has_not_even_imported_matplotlib():
    plotting = [one for one in POINTS if one != "policy.memory=null"]
    words = (*plotting, "policy.memory.plot_seconds=1e-9", ALARM, SIGNALLER, "run_dir=run")
    process = Process("train", *words, HOLD_AT=5)
    try:
        for plot in "plots/memory.png", "incidents/step_000000002/loss.png":
            wait_until(Path("run", plot).exists)
            assert Path("run", plot).read_bytes().startswith(b"\x89PNG")
        trainer = psutil.Process(process.pid)
        if hasattr(trainer, "memory_maps"):  # not on macOS
            assert not any("matplotlib" in one.path for one in trainer.memory_maps())
        helpers = trainer.children()
    finally:
        process.kill()
    assert len(helpers) == 2
    wait_until(lambda: not any(one.is_running() and one.status() != "zombie" for one in helpers))


@pytest.mark.parametrize("python", ["no-such-program", "false"])
def test_what_the_helper_did_not_draw_is_drawn_at_the_end(python, monkeypatch):
    monkeypatch.setattr(sys, "executable", python)
    painter = Painter()
    painter.paint(Path("plots/one.png").absolute(), {"loss": {"loss": ([1, 2], [3.0, float("nan")])}})
    painter.close()
    assert Path("plots/one.png").read_bytes().startswith(b"\x89PNG")
