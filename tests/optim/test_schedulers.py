import math

import pytest
import torch

from helpers import POINTS, train, values
from steadytrain import optim

CASES = {
    "constant scheduler.warmup_steps=4": lambda step: min(1, step / 4),
    "step scheduler.step_size=1 scheduler.gamma=0.5": lambda step: 0.5 ** ((step - 1) // 6),
    "step scheduler.step_size=1 scheduler.gamma=0.5 scheduler.first_epoch=2": lambda step: (
        0.5 if step > 12 else 1
    ),
    "cosine scheduler.warmup_steps=2": lambda step: (
        step / 2 if step <= 2 else (1 + math.cos(math.pi * (step - 3) / 16)) / 2
    ),
    "linear scheduler.hold=0.5 scheduler.final_factor=0.1": lambda step: min(1, 1 - 0.9 * (step - 10) / 9),
    "noam scheduler.warmup_steps=4": lambda step: 2 * min(step**-0.5, step * 4**-1.5),
    "torch scheduler.build._target_=torch.optim.lr_scheduler.ExponentialLR +scheduler.build.gamma=0.5": lambda step: (
        0.5 ** ((step - 1) // 6)
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_rate_at_each_step(case):
    train(*POINTS, *f"scheduler={case}".split(), "optimizer.lr=0.1", "trainer.max_epochs=3", "run_dir=run")
    assert values("run", "train/lr") == pytest.approx([0.1 * CASES[case](step) for step in range(1, 19)])


def test_plateau_equals_torchs():
    ours, theirs = (torch.optim.SGD([torch.zeros(1)], lr=1) for _ in range(2))
    scheduler = optim.Plateau(ours, factor=0.5, patience=1, rtol=0.05)
    reference = torch.optim.lr_scheduler.ReduceLROnPlateau(theirs, factor=0.5, patience=1, threshold=0.05)
    for loss in [5, 4.9, 4.8, 4, 4.1, math.nan, 3.9, 3.9, 3, 3, 3]:
        scheduler.epoch_finished({"val/loss": loss})
        reference.step(loss)
        assert ours.param_groups[0]["lr"] == theirs.param_groups[0]["lr"]
    assert ours.param_groups[0]["lr"] < 0.2
