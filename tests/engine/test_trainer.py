"""The trainer on its own, without Hydra or a job around it."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from helpers import plain_batches
from steadytrain.data import Datasets
from steadytrain.engine import Trainer
from steadytrain.optim import Constant
from steadytrain.runs import Checkpoints, RunFolder
from steadytrain.tasks import Classification
from toys import Points


def test_a_trainer_of_five_lines_equals_a_plain_loop():
    model = torch.nn.Linear(4, 3)
    plain = copy.deepcopy(model)

    data = Datasets(train=Points(90, 0), valid=Points(41, 1), batch_size=16, shuffle=False)
    data.prepare()
    sgd, checkpoints = torch.optim.SGD(model.parameters(), lr=0.1), Checkpoints(folder=RunFolder("run"))
    trainer = Trainer(
        model, Classification(), data, sgd, Constant(sgd), checkpoints, max_epochs=3, device="cpu"
    )
    assert trainer.run().status == "completed"

    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for _, inputs, labels in plain_batches(epochs=3):
        optimizer.zero_grad()
        F.cross_entropy(plain(inputs), labels).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.processes
def test_the_engine_does_not_import_hydra():
    imports = "import sys, steadytrain.engine, steadytrain.data; sys.exit('hydra' in sys.modules)"
    subprocess.run([sys.executable, "-c", imports], check=True)
