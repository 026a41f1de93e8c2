"""A repeat is the same run, or is refused."""

import csv
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

import stateful
import steadytrain
from helpers import COMMON, OWN, Process, refused, torchrun, train
from steadytrain.errors import UsageError
from steadytrain.state.digests import digest
from toys import Points

CELL = """
import numpy as np, time, torch, steadytrain
from steadytrain.contracts import Task

SCALE, SETTINGS, seen = 1.0, {"power": 2}, []

def squash(x):
    return x.tanh()

class Net(torch.nn.Linear):
    def __init__(self, gain):
        super().__init__(4, 1)
        self.gain, self.calls = gain, 0

    def forward(self, x):
        "Scores."
        self.calls += 1
        seen.append(len(x))
        return super().forward(squash(x)) * self.gain * SCALE

class Error(Task):
    weight = 1.0

    def __init__(self, margin):
        self.margin, self.made = margin, time.time() + 1e-6

    def step(self, model, batch):
        return self.weight * ((model(batch[0]) - batch[1]).abs() + self.margin).pow(SETTINGS["power"]).mean()

class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.x, self.noise = np.arange(160, dtype="f4").reshape(40, 4), np.random.default_rng()
        self.x[7, 2] = 0

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.x[index] + np.float32(self.noise.random()), np.load(f"{index % 2}.npy")

model = Net(0.5)
objects = dict(model=model, task=Error(0.1), train=Rows())
"""
SHORT = ("trainer.max_epochs=2", "run_dir=run", *COMMON)


def cell(text=CELL):
    """The objects that it makes, from code that lies in no file."""
    exec(text, names := {"__name__": "__main__"})
    return names["objects"]


@pytest.fixture
def labels():
    for label in (0, 1):
        np.save(f"{label}.npy", np.float32([label]))


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("* self.gain * SCALE", "* self.gain + SCALE", "the code of Net.forward"),
        ("x.tanh()", "x.relu()", "the code of squash"),
        ("1.0, {", "2.0, {", r"the variable SCALE in Net.forward \(1.0 -> 2.0\)"),
        ('"power": 2', '"power": 1', "the variable SETTINGS"),
        ("weight = 1.0", "weight = 3.0", "the class attribute Error.weight"),
        ("Error(0.1)", "Error(0.2)", r"task.margin \(0.1 -> 0.2\)"),
        ("Net(0.5)", "Net(0.7)", "model.gain"),
        ("model = Net(0.5)", "model = Net(0.5); model.bias.requires_grad = False", "frozen"),
        ("train=Rows())", "train=Rows()); objects['train'].x[7, 2] = 1", "data.train.x"),
        ("model = Net", "np.save('1.npy', np.float32([5])); model = Net", "the samples of data.train"),
    ],
)
def test_an_edit_in_a_notebook_is_named(old, new, named, labels):
    steadytrain.fit(*SHORT, "until=2", **cell())
    with pytest.raises(UsageError, match=rf"(?s){named}.*another run_dir.*resume="):
        steadytrain.fit(*SHORT, **cell(CELL.replace(old, new)))


@pytest.mark.processes
def test_an_edit_is_seen_in_a_script_that_a_profiler_runs(labels):
    def profile(text):
        Path("script.py").write_text(f"{text}steadytrain.fit(*{SHORT}, **objects)\n")
        words = [sys.executable, "-m", "cProfile", "-o", "profile", "script.py"]
        return subprocess.run(words, capture_output=True, text=True).stderr

    profile(CELL)
    assert "a change in: model.gain (0.5 -> 0.7)" in profile(CELL.replace("Net(0.5)", "Net(0.7)"))


@pytest.mark.many_runs
def test_what_changes_no_result_is_no_edit_and_a_resume_takes_one(labels, caplog):
    objects = cell()
    steadytrain.fit(*SHORT, "until=1", **objects)
    steadytrain.fit(*SHORT, "until=2", **objects)
    steadytrain.fit(*SHORT, "until=3", **cell("# Mine\n" + CELL.replace("Scores.", "Predicts.")))
    edited = CELL.replace("Error(0.1)", "Error(0.2)")
    assert steadytrain.fit("resume=run", **cell(edited)).status == "completed"
    assert "Changed since this run was trained: task.margin" in caplog.text
    assert steadytrain.fit(*SHORT, **cell(edited)).status == "completed"
    with pytest.raises(UsageError, match=r"task\.margin"):
        steadytrain.fit(*SHORT, **cell())


def test_a_digest_reads_a_bounded_part_of_what_is_huge():
    huge = torch.zeros(1).expand(2**20, 2**20)
    assert digest(huge) != digest(torch.ones(1).expand(2**20, 2**20))


LAB = """import torch
class Rows(torch.utils.data.TensorDataset):
    def __init__(self):
        super().__init__(torch.arange(80.0).view(40, 2) / 80, torch.load("labels.pt"))
class Net(torch.nn.Sequential):
    def __init__(self, width):
        super().__init__(torch.nn.Linear(2, width), torch.nn.ReLU(), torch.nn.Linear(width, 2))
"""
ON_LAB = (
    *("data=dataset", "+data.train._target_=lab.Rows", "+data.valid._target_=lab.Rows"),
    *("model=custom", "model._target_=lab.Net", "trainer.max_epochs=2", "run_dir=out", *COMMON),
)


def said(*words, expect):
    (process := Process("train", *ON_LAB, *words)).wait(expect)
    return process.output


@pytest.mark.processes
@pytest.mark.parametrize("first", [("+model.width=4",), ("-m", "+model.width=4,8")], ids=["run", "sweep"])
def test_a_command_is_refused_after_an_edit_of_code_or_data(first):
    Path("lab.py").write_text(LAB)
    torch.save(torch.arange(40) % 2, "labels.pt")
    said(*first, expect=0)
    Path("lab.py").write_text(f'"""My lab."""\n{LAB}# The end\n')
    assert "nothing to do" in said(*first, expect=0)
    Path("lab.py").write_text(LAB.replace("ReLU", "Tanh"))
    assert "a change in: lab.py" in said(*first, expect=2)
    Path("lab.py").write_text(LAB)
    torch.save(torch.arange(40) // 20, "labels.pt")
    assert "data.train.tensors" in said(*first, expect=2)


@pytest.mark.processes
@pytest.mark.parametrize("edit", ["code", "data"])
def test_a_leaderboard_never_ranks_jobs_from_before_and_after(edit):
    Path("lab.py").write_text(LAB)
    torch.save(torch.arange(40) % 2, "labels.pt")
    said("-m", "+model.width=4,8", expect=0)
    if edit == "code":
        Path("lab.py").write_text(LAB.replace("ReLU", "Tanh"))
        (job,) = (one.parent for one in Path("out").glob("*/config.yaml") if "width: 8" in one.read_text())
        Process("train", f"resume={job}", "trainer.max_epochs=3").wait(0)
        (report := Process("report", "out")).wait(0)
        told, ranked = report.output, "8"
    else:
        torch.save(torch.arange(40) // 20, "labels.pt")
        told, ranked = said("-m", "+model.width=16", expect=0), "16"
        assert [
            row["model.width"] for row in csv.DictReader(Path("out/leaderboard.csv").read_text().splitlines())
        ] == ["16"]
    assert re.search("outdated: .*model.width=4: it was trained before a change", told)
    assert re.search(f"Winner: .*model.width={ranked},", told)


FROM_FILES = """import torch
from steadytrain.contracts import Task
class Distil(Task):
    def __init__(self, teacher, notes):
        self.teacher, self.notes = torch.load(teacher), notes
    def step(self, model, batch):
        with open(self.notes, "a") as file:
            print(len(batch[0]), file=file)
        return (model(batch[0]) - self.teacher).square().mean()
"""


def save_start(value):
    torch.save({"weight": torch.full((3, 4), value), "bias": torch.zeros(3)}, "start.pt")


LINEAR = (*OWN, "model._target_=stateful.Centred")


@pytest.mark.many_runs
@pytest.mark.parametrize("origin", ["start.pt", "parent", "parent@last"])
def test_a_repeat_is_refused_once_init_from_leads_to_other_weights(origin, caplog):
    def make_origin(seed):
        save_start(float(seed))
        shutil.rmtree("parent", ignore_errors=True)
        train(*LINEAR, f"seed={seed}", "run_dir=parent")

    run = (*LINEAR, f"init_from={origin}", "run_dir=run")
    make_origin(1)
    train(*run, "until=2")
    train(*run, "until=3")
    make_origin(2)
    assert "a change in: the contents of init_from=" in refused("train", *run)
    train("resume=run", "until=4")
    assert "Changed since" not in caplog.text
    shutil.rmtree("parent")
    Path("start.pt").unlink()
    train(*run)


@pytest.mark.processes
def test_a_file_that_the_task_reads_is_compared_and_one_that_it_writes_is_not():
    Path("lab.py").write_text(LAB + FROM_FILES)
    Path("notes.txt").write_text("from another run")
    torch.save(torch.arange(40) % 2, "labels.pt")
    torch.save(torch.zeros(2), "teacher.pt")
    run = (
        "+model.width=4",
        "task=custom",
        "task._target_=lab.Distil",
        "+task.teacher=teacher.pt",
        "+task.notes=notes.txt",
    )
    said(*run, expect=0)
    assert "nothing to do" in said(*run, expect=0)
    torch.save(torch.ones(2), "teacher.pt")
    assert "a change in: the contents of task.teacher=teacher.pt." in said(*run, expect=2)


@pytest.mark.processes
def test_a_leaderboard_never_ranks_jobs_that_began_from_other_contents_of_one_file():
    sweep = ("train", "-m", *LINEAR, "init_from=start.pt", "run_dir=out")
    save_start(1.0)
    Process(*sweep, "optimizer.lr=0.1,0.2").wait(0)
    save_start(2.0)
    (later := Process(*sweep, "optimizer.lr=0.3")).wait(0)
    assert (
        "outdated: optimizer.lr=0.1: it was trained before a change in the contents of init_from"
        in later.output
    )


@pytest.mark.processes
def test_more_seeds_are_not_averaged_with_those_from_other_labels_though_each_draws_its_own_inputs():
    drawn = "super().__init__(torch.randn(40, 2), torch.zeros(40).long())\n        self.labels = torch.load('labels.pt')"
    Path("lab.py").write_text(re.sub(r"super\(\).__init__\(torch.arange.*", drawn, LAB))
    torch.save(torch.arange(40) % 2, "labels.pt")
    assert "outdated" not in said("-m", "+model.width=4", "seed=0,1", expect=0)
    torch.save(torch.arange(40) // 20, "labels.pt")
    told = said("-m", "+model.width=4", "seed=2", expect=0)
    assert told.count("it was trained before a change in data.train.labels") == 2


class Probed(torch.nn.Module):
    """Its queue is drawn at random, and training moves it."""

    def __init__(self, backbone=1.0, std=1.0, head=1.0):
        super().__init__()
        self.backbone, self.head = (
            torch.nn.Linear(4, 4, bias=False).requires_grad_(False),
            torch.nn.Linear(4, 3),
        )
        self.backbone.weight.copy_(backbone * torch.eye(4))
        self.head.weight.data *= head
        self.register_buffer("std", torch.tensor(std))
        self.register_buffer("queue", torch.randn(4))

    def forward(self, x):
        if self.training:
            self.queue.lerp_(x.mean(0), 0.1)
        return self.head(self.backbone(x / self.std))


@pytest.mark.many_runs
@pytest.mark.parametrize(
    ("edit", "is_seeded", "named"),
    [
        ("backbone", False, "the frozen weights"),
        ("std", False, "model.std"),
        ("head", True, "the model's weights"),
    ],
)
def test_a_repeat_with_a_model_that_starts_from_other_values_is_refused(edit, is_seeded, named):
    def build(**settings):
        torch.manual_seed(0) if is_seeded else torch.seed()
        return Probed(**settings)

    def fit(model, *words):
        return steadytrain.fit(*SHORT, *words, model=model, train=Points(90, 0))

    fit(model := build(), "until=1")
    fit(model, "until=2")
    fit(build(), "until=3")
    edited = build(**{edit: 2.0})
    for _ in range(2):
        with pytest.raises(UsageError, match=rf"a change in: the first values of {named}\."):
            fit(edited)
    assert fit(build()).status == "completed"


@pytest.mark.many_runs
@pytest.mark.parametrize("seeds", [(0, 1), (None, 1), (0, None)])
def test_a_repeat_with_a_model_from_another_seed_is_refused(seeds):
    def fit(seed):
        torch.seed() if seed is None else torch.manual_seed(seed)
        return steadytrain.fit(*SHORT, model=torch.nn.Linear(4, 3), train=Points(90, 0))

    fit(seeds[0])
    with pytest.raises(UsageError, match=r"a change in: .* \(another torch.manual_seed\)\."):
        fit(seeds[1])
    assert fit(seeds[0]).status == "completed"


@pytest.mark.many_runs
def test_a_notebook_cell_that_builds_its_model_again_resumes():
    torch.manual_seed(0)
    for words in (["until=1"], []):
        run = steadytrain.fit(*SHORT, *words, model=torch.nn.Linear(4, 3), train=Points(90, 0))
    assert run.status == "completed"


@pytest.mark.processes
def test_a_script_that_seeds_each_process_differently_resumes():
    Path("script.py").write_text(
        "import os, sys, torch, steadytrain, toys\n"
        "torch.manual_seed(int(os.environ['RANK']))\n"
        "model = torch.nn.Sequential(torch.nn.Linear(4, 4).requires_grad_(False), torch.nn.Linear(4, 3))\n"
        f"print(steadytrain.fit(*{SHORT}, *sys.argv[1:], model=model, train=toys.Points(90, 0)).status)\n"
    )
    torchrun("until=1", script="script.py")
    assert torchrun(script="script.py").out.count("completed") == 2


@pytest.mark.many_runs
def test_a_seed_that_is_set_after_the_model_was_built_does_not_stop_a_resume():
    for seed, words in enumerate([["until=1"], []]):
        torch.manual_seed(seed)
        model = Probed()
        torch.manual_seed(7)
        run = steadytrain.fit(*SHORT, *words, model=model, train=Points(90, 0))
    assert run.status == "completed"


@pytest.mark.many_runs
@pytest.mark.parametrize(
    "wrap", [lambda one: Subset(one, range(60)), lambda one: Subset(ConcatDataset([one, one]), range(60))]
)
def test_a_cache_inside_a_wrapped_dataset_does_not_hide_its_other_attributes(wrap):
    def fit(level):
        data = stateful.Noisy(90, 0)
        data.level = level
        return steadytrain.fit(*SHORT, model=stateful.Centred(), train=wrap(data))

    fit(0.1)
    fit(0.1)
    with pytest.raises(UsageError, match=r"\.level \(0.1 -> 2.0\)"):
        fit(2.0)
