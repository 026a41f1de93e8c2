"""Edits to src/train.py: each is either followed by a resume and the tools, or refused before training."""

import json
from pathlib import Path

import pytest
import torch

import steadytrain
from helpers import (
    DATES,
    LANGUAGE,
    POINTS,
    TRAIN,
    assert_same_run,
    command,
    record,
    refused,
    train,
    values,
    write_table,
)
from steadytrain.launch import script
from steadytrain.models import MLP

BUILDS_THE_MODEL = '    return make("model", config["model"], **context.facts, **context.pretrained)\n'
PREPARES = "    data, task, model = context.prepare("
DISTRIBUTES, MAKES_THE_UPDATE = "    context.distribute(", '    update = make("update"'
NEGATES = "register_forward_hook(lambda module, inputs, scores: -scores)"


@pytest.fixture
def edit(monkeypatch, _in_scratch_folder):
    """Replaces text in a copy of src/train.py, which all commands of this process then use."""
    copy = Path("train_copy.py").absolute()
    copy.write_text(TRAIN.read_text())
    monkeypatch.setattr(script, "kept_script", lambda: copy)

    def replace(old, new):
        assert copy.read_text().count(old) == 1
        copy.write_text(copy.read_text().replace(old, new))

    return replace


def before(place, line):
    return place, f"    {line}\n{place}"


def in_build_model(line):
    return BUILDS_THE_MODEL, f"{BUILDS_THE_MODEL.replace('return', 'model =')}    {line}\n    return model\n"


def defining(code):
    return "def make(", f"{code}\n\ndef make("


def use_own_task(edit, code, arguments=""):
    edit(*defining(code))
    edit('make("task", config["task"], **context.facts)', f"Own({arguments})")


def assert_followed(*overrides):
    """A resume and a branch end as the straight run does, and `evaluate` gives its best score."""
    train(*overrides, "run_dir=straight")
    train(*overrides, "until=3", "run_dir=resumed")
    train("resume=resumed")
    assert_same_run("straight", "resumed")
    train("branch=straight@6", "run_dir=branch")
    assert values("branch", "val/loss") == values("straight", "val/loss")
    evaluated = command("evaluate", "straight")
    assert json.loads(evaluated.out)["val/loss"] == record("straight")["best"]["value"]
    assert "the run logged" not in evaluated.err


@pytest.mark.parametrize(
    ("change", "overrides", "message"),
    [
        (in_build_model('config["model"]["hidden_size"] *= 2'), POINTS, "`build_model` in src/train.py changes model.hidden_size"),
        (before(PREPARES, 'config["optimizer"]["lr"] *= 2'), POINTS, "`build` in src/train.py changes optimizer.lr"),
        (before("    return run_job(", "cfg.data.batch_size *= 2"), POINTS, "`main` in src/train.py changes data.batch_size"),
        (before(DISTRIBUTES, "model = nn.Sequential(model)"), POINTS, "Make that change in `build_model`"),
        (before(DISTRIBUTES, "model.temperature = 2"), POINTS, "changes model.temperature"),
        (before(DISTRIBUTES, "model.temperature = 2"), (*POINTS, "+policy=ema"), "changes model.temperature"),
        (before(DISTRIBUTES, "task.target_key = 'label'"), POINTS, "Make that change in `build_task`"),
        (before(DISTRIBUTES, f"model.{NEGATES}"), POINTS, "Make that change in `build_model`"),
        (before(MAKES_THE_UPDATE, f"model.head.{NEGATES}"), LANGUAGE, "changes model.head"),
        (before(MAKES_THE_UPDATE, "task.loss = nn.NLLLoss()"), POINTS, "changes task.loss"),
        (before(DISTRIBUTES, "data.valid.points *= 2"), POINTS, "changes data.valid.points"),
        (before(MAKES_THE_UPDATE, "data.batch_size = 8"), POINTS, "Make that change in `build_data`"),
        (before(MAKES_THE_UPDATE, "import torch; scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)"), POINTS, "scheduler=torch"),
        (in_build_model('nn.utils.parametrizations.weight_norm(model.lstms[0], "weight_hh_l0")'), LANGUAGE, "model.weight_dropout=0"),
        (before(MAKES_THE_UPDATE, "model.extra = nn.Tanh()"), POINTS, "changes model.extra"),
        (("build_task, build_model)", "build_task, lambda *given: build_model(*given))"), POINTS, "The tools call `build_model`"),
        (in_build_model("model = nn.Sequential(model)"), LANGUAGE, "carries no state between windows"),
        (in_build_model(f"model.{NEGATES}"), LANGUAGE, "model.head.register_forward_hook"),
        (in_build_model(f"model.{NEGATES}"), DATES, "model.head.register_forward_hook"),
    ],
)  # fmt: skip
def test_an_edit_that_would_be_lost_is_refused_before_training(edit, change, overrides, message):
    edit(*change)
    assert message in refused("train", *overrides, "run_dir=run")
    assert not Path("run").exists()


def test_a_class_in_the_script_itself_cannot_be_a_target(monkeypatch):
    monkeypatch.setattr("__main__.Net", MLP, raising=False)
    assert "model._target_=mine.Net" in refused("train", *POINTS, "model._target_=__main__.Net")


def test_a_transformer_may_be_wrapped_in_anything(edit):
    small = [word for word in LANGUAGE if word != "experiment=smoke"]
    small += ["model=transformer", "model.width=8", "model.heads=2", "trainer.max_steps=3"]
    train(*small, "run_dir=bare")
    edit(*in_build_model("model = nn.Sequential(model)"))
    train(*small, "run_dir=wrapped")
    assert values("wrapped", "val/loss") == pytest.approx(values("bare", "val/loss"), rel=1e-5)


def test_an_edit_to_the_weights_alone_may_stand_in_build(edit):
    edit(*before(DISTRIBUTES, "[nn.init.normal_(weight, std=0.1) for weight in model.parameters()]"))
    assert_followed(*POINTS)


ANNEALS = """
from dataclasses import dataclass

@dataclass
class Anneal:
    calls: "int" = 0

    def __call__(self, module, inputs, scores):
        self.calls += module.training
        return scores * (1 + self.calls / 10)

    def damp(self, gradient):
        self.calls += 1
        return gradient / self.calls

    def shrink(self, optimizer, *_):
        self.calls += 1
        for group in optimizer.param_groups:
            for weight in group["params"]:
                weight.data.mul_(1 - self.calls / 100)
"""


@pytest.mark.many_runs
@pytest.mark.parametrize(
    "changes",
    [
        [in_build_model("model.register_forward_hook(Anneal())")],
        [in_build_model("model.head.weight.register_hook(Anneal().damp)")],
        [before(MAKES_THE_UPDATE, "optimizer.register_step_post_hook(Anneal().shrink)")],
        [
            before(MAKES_THE_UPDATE, "anneal = Anneal()"),
            before(MAKES_THE_UPDATE, "optimizer.register_step_post_hook(lambda *given: anneal.shrink(*given))"),
            ("        update=update,\n", '        update=update,\n        tracked={"anneal": anneal},\n'),
        ],
    ],
    ids=["a layer's hook", "a weight's hook", "an optimizer's hook", "a tracked object"],
)  # fmt: skip
def test_the_state_of_an_object_that_the_script_adds_is_saved(edit, changes):
    train(*POINTS, "run_dir=unedited")
    for change in [defining(ANNEALS), *changes]:
        edit(*change)
    assert_followed(*POINTS)
    assert values("straight", "val/loss") != values("unedited", "val/loss")


def test_build_model_may_read_the_data_in_the_tools_too(edit):
    edit(*defining("from steadytrain.contracts import Shard"))
    edit(*in_build_model('model.first = next(context.data.stream("train", 0, Shard())).data[0].mean()'))
    train(*write_table("rows.csv"), "model=mlp", "trainer.max_epochs=1", "run_dir=run")
    assert json.loads(command("evaluate", "run").out)["val/loss"] == record("run")["best"]["value"]


def test_evaluate_points_out_state_that_a_closure_has_hidden(edit):
    edit(*in_build_model("steps = []\n    model.register_forward_hook(HOOK)"))
    edit(
        "HOOK",
        "lambda module, inputs, scores: steps.extend([1] * module.training) or scores * len(steps) / 10",
    )
    train(*POINTS, "run_dir=run")
    assert f"the run logged {record('run')['best']['value']:.6g}" in command("evaluate", "run").err


def test_the_tabular_model_runs_a_hook_on_its_head(edit):
    table = (*write_table("rows.csv"), "model=tabular", "trainer.max_epochs=2")
    train(*table, "run_dir=plain")
    edit(*in_build_model("model.head.register_forward_hook(lambda module, inputs, scores: scores * 1)"))
    train(*table, "run_dir=hooked")
    edit("scores * 1", "scores * 9")
    train(*table, "run_dir=scaled")
    plain, hooked, scaled = (values(run, "val/loss") for run in ("plain", "hooked", "scaled"))
    assert hooked == pytest.approx(plain, rel=1e-4) and scaled != pytest.approx(plain, rel=1e-4)


OWN_STEP = """
import torch.nn.functional as F
from steadytrain.tasks import Classification, Regression

class Own({base}):
    def step(self, model, batch):
        inputs, targets = batch
        def then(change):
            def changed(rows):
                return change(model(rows))
            changed.training = model.training
            return changed
        return {result}
"""


@pytest.mark.parametrize(
    ("base", "result", "refusal"),
    [
        ("Classification", "super().step(then(lambda scores: scores * 1), (inputs * 1, targets))", None),
        ("Classification", "F.nll_loss(model(inputs).log_softmax(1), targets)", None),
        ("Classification", "F.cross_entropy(model(inputs) / 2, targets) + F.cross_entropy(model(inputs), targets)", None),
        ("Classification", "super().step(model, (inputs * 3, targets))", "the inputs"),
        ("Classification", "super().step(model, (inputs.mul_(3), targets))", "the inputs"),
        ("Classification", "super().step(then(lambda scores: scores / 0.2), batch)", "or rescales"),
        ("Classification", "F.cross_entropy(model(inputs) / 0.2, targets)", "or rescales"),
        ("Regression", "super().step(model, (inputs, targets.double()))", None),
        ("Regression", "F.l1_loss(self.in_own_units(model(inputs)).flatten(), targets.flatten())", None),
        ("Regression", "F.l1_loss(model(inputs).flatten(), (targets.flatten() - self.target_scaling[0]) / self.target_scaling[1])", None),
        ("Regression", "super().step(then(lambda scores: scores.exp()), batch)", "or rescales"),
        ("Regression", "super().step(model, (inputs, targets * 2))", "or rescales"),
        ("Regression", "F.l1_loss(model(inputs).flatten(), targets.flatten())", "or rescales"),
    ],
)  # fmt: skip
def test_predict_refuses_a_task_that_scores_other_answers(edit, base, result, refusal):
    scaling = "target_scaling=context.facts['target_scaling']" if base == "Regression" else ""
    use_own_task(edit, OWN_STEP.format(base=base, result=result), scaling)
    target = ["data.target=size", "task=regression"] if base == "Regression" else []
    train(*write_table("rows.csv"), *target, "model=mlp", "trainer.max_epochs=1", "run_dir=run")
    predicted = command("predict", "run", "rows.csv", expect=2 if refusal else 0)
    assert (f"Own.step changes {refusal}" in predicted.err) == bool(refusal)


@pytest.mark.parametrize(("target", "code"), [("batch[1]", 0), ("batch[1].add(1).log()", 2)])
def test_predict_refuses_a_plain_task_on_other_targets(edit, target, code):
    step = f"return nn.functional.mse_loss(model(batch[0]).flatten(), {target}.flatten())"
    use_own_task(edit, f"class Own(Task):\n    def step(self, model, batch):\n        {step}\n")
    train(*write_table("rows.csv"), "data.target=size", "task=regression", "model=mlp", "run_dir=run")
    command("predict", "run", "rows.csv", expect=code)


def test_a_builder_may_open_another_run_but_not_the_one_that_it_builds(edit):
    train(*POINTS, "run_dir=teacher")
    copies = 'import steadytrain; model.load_state_dict(steadytrain.load("teacher").model.state_dict())'
    edit(*in_build_model(f"if ASKED:\n        {copies}"))
    edit("ASKED", 'config["seed"] == 5')
    train(*POINTS, "seed=5", "optimizer.lr=1e-12", "run_dir=student")
    assert values("student", "val/loss")[0] == pytest.approx(record("teacher")["best"]["value"])
    edit('config["seed"] == 5', "True")
    assert "one of them opens it again" in refused("train", *POINTS, "run_dir=endless")


CHANGES_INPUTS = "model.register_forward_pre_hook(lambda module, inputs: inputs[0] * 3)"


def test_predict_takes_a_hook_on_the_inputs_for_part_of_the_model(edit):
    edit(*in_build_model(CHANGES_INPUTS))
    use_own_task(edit, OWN_STEP.format(base="Classification", result="super().step(model, batch)"))
    train(*write_table("rows.csv"), "model=mlp", "trainer.max_epochs=1", "run_dir=run")
    assert len(command("predict", "run", "rows.csv").out.splitlines()) == 61


def test_an_export_takes_the_inputs_as_they_are_before_a_hook(edit):
    edit(*in_build_model("model.register_forward_pre_hook(lambda module, inputs: inputs[0][:, ::2])"))
    doubles = "super().step(model, (inputs.repeat_interleave(2, 1), targets))"
    use_own_task(edit, OWN_STEP.format(base="Classification", result=doubles))
    train(*POINTS, "run_dir=run")
    command("export", "run", "model.pt2")
    doubled = torch.linspace(-1, 1, 40).view(5, 8)
    expected = steadytrain.load("run").model(doubled).softmax(1)
    torch.testing.assert_close(torch.export.load("model.pt2").module()(doubled), expected)
