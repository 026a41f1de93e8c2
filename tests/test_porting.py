"""Moving in from a plain loop, from Lightning and from Hugging Face's datasets."""

import argparse
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import steadytrain
from helpers import COMMON, doc_blocks, file_named_in, record, seeded
from losses import Drifting
from toys import Points

pytestmark = pytest.mark.extras

STILL = ("optimizer=sgd", "optimizer.lr=1e-30", "trainer.max_steps=1", *COMMON)


def write_files(page):
    for block in (text for language, text in doc_blocks(page) if language == "python"):
        file_named_in(block).write_text(block)


@pytest.mark.many_runs
@pytest.mark.filterwarnings("ignore")
def test_all_three_forms_give_the_same_weights(monkeypatch):
    write_files("porting.md")
    monkeypatch.syspath_prepend(".")
    _, lit, ours = (runpy.run_path(name) for name in ("plain.py", "lit.py", "ours.py"))
    plain = torch.load("plain.pt")
    torch.testing.assert_close(torch.load("ours.pt"), plain)
    assert record("outputs/ours")["metrics"]["val/f1"] == pytest.approx(
        lit["trainer"].callback_metrics["f1"].item()
    )
    run = steadytrain.fit(
        *STILL, "init_from=lit.ckpt", model=ours["make_model"](), train=ours["make_data"](9, 0)
    )
    torch.testing.assert_close(
        dict(run.model.named_parameters()), {k: v for k, v in plain.items() if k[-4:] in ("ight", "bias")}
    )


def test_the_example_of_own_code_learns():
    write_files("own_code.md")
    runpy.run_path("annealed.py")
    assert record(next(Path("outputs").iterdir()))["metrics"]["train/accuracy"] > 0.3


class Marks:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_init_from_takes_the_weights_beside_any_settings_and_runs_none_of_them():
    weights = {f"net.{name}": one + 1 for name, one in seeded(Drifting).state_dict().items()}
    settings = [argparse.Namespace(lr=1), OmegaConf.create({"a": [1]}), np.arange(3), Path("x"), Marks()]
    torch.save(
        {"state_dict": weights | {"loss.weight": torch.ones(3)}, "hyper_parameters": settings}, "last.ckpt"
    )
    run = steadytrain.fit(*STILL, "init_from=last.ckpt", model=Drifting(), train=Points(9, 0))
    assert run.model.weight.equal(weights["net.weight"]) and not Path("ran").exists()


@pytest.mark.many_runs
def test_a_hugging_face_dataset_needs_no_format():
    import datasets

    points = Points(90, 0)
    rows = datasets.Dataset.from_dict({"x": points.points.tolist(), "target": points.labels.tolist()})
    ours, theirs = (
        steadytrain.fit(
            "trainer.max_epochs=1", *COMMON, model=seeded(Drifting), train=data, valid=data
        ).metrics["val/loss"]
        for data in (points, rows)
    )
    assert ours == theirs and rows.format["type"] is None
