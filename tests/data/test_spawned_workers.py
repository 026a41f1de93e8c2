"""On macOS a loader's workers are spawned, so all that they need must be pickled."""

import pytest

from faults import spawn_workers
from helpers import COMMON, POINTS, Process, assert_same_run, train
from toys import draw_bars

SHORT = ("trainer.max_epochs=1", "trainer.validate=false", "trainer.test=false")
WITH_WORKERS = {
    "dataset": (*POINTS, "+data.train.jitter=0.1", "data.collate=toys.collate_as_dict"),
    "spirals": ("data=spirals", "data.batch_size=400", *COMMON),
    "image_folder": ("data=image_folder", "data.path=bars", "data.augment=true", "model.stages=1", *COMMON),
}


@pytest.mark.processes
@pytest.mark.parametrize("data", WITH_WORKERS)
def test_they_give_the_batches_of_no_workers(data):
    draw_bars("bars")
    train(*WITH_WORKERS[data], *SHORT, "run_dir=alone")
    Process(
        "train", *WITH_WORKERS[data], *SHORT, "data.num_workers=1", "run_dir=run", prepare=spawn_workers
    ).wait(0)
    assert_same_run("alone", "run")
