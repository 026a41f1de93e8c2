"""Frozen tensors are stored once and never copied, and a run cannot tell."""

import json
import os
import shutil
import weakref
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import steadytrain
from backbones import Adapted, Codebook, Queued
from helpers import (
    OWN,
    ROOT,
    SIGNALLER,
    Process,
    assert_same_run,
    assert_weights,
    checkpoint,
    command,
    plain_batches,
    record,
    refused,
    seeded,
    state,
    stop_and_resume,
    train,
    two_processes,
    values,
    wait_until,
)
from steadytrain.contracts import Policy
from steadytrain.engine import evaluation, frozen
from steadytrain.state.stored import checksum
from steadytrain.tasks import Classification

SGD = (*OWN, "optimizer=sgd", "optimizer.lr=0.01", "trainer.clip_norm=null", SIGNALLER)
ADAPTED = (*SGD, "model._target_=backbones.Adapted")
THAWING = (
    *SGD,
    "model._target_=backbones.Thawing",
    "+policy=freeze",
    "policy.freeze.match=body.*",
    "policy.freeze.until_epoch=1",
)
ROLLBACK = (
    "policy.spike.action=rollback",
    "policy.spike.every=4",
    "+policy.asker={_target_:toys.Asker,request:alarm,step:8}",
)


def size(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def plainly(kind, dropped=None):
    model = seeded(kind)
    for step, (_, x, y) in enumerate(plain_batches(2), 1):
        model.zero_grad()
        buffers = [buffer.clone() for buffer in model.buffers()]
        F.cross_entropy(model(x), y).backward()
        for tensor, other in zip(model.buffers(), buffers, strict=True) if step == dropped else ():
            tensor.copy_(other)
        for weight in model.head.parameters() if step != dropped else ():
            weight.data -= 0.01 * weight.grad
    return model


@pytest.mark.many_runs
def test_they_are_stored_once_and_resume_exactly(monkeypatch):
    train(*ADAPTED, "run_dir=run")
    assert_weights("run", plainly(Adapted))
    assert size(checkpoint("run")) < 40_000
    assert size("run/frozen") == 4 * 512 * (4 + 1 + 512 + 1 + 64 + 64)
    stop_and_resume(monkeypatch, 4, *ADAPTED, like="run")
    shutil.move("run", "moved")
    assert json.loads(command("evaluate", "moved").out)["val/loss"] == min(values("moved", "val/loss"))
    command("export", "moved", "weights.safetensors", "--checkpoint", "last")
    safetensors.torch.load_model(model := Adapted(), "weights.safetensors")
    assert_weights("moved", model, rtol=0, atol=0)

    file = max(Path("moved/frozen").iterdir(), key=lambda path: path.stat().st_size)
    content = bytearray(file.read_bytes())
    content[500_001] ^= 1
    file.write_bytes(content)
    for words in (("evaluate", "moved"), ("train", "resume=moved", "trainer.max_epochs=3")):
        assert f"frozen weights in {file.absolute()}" in refused(*words)
    # The other run shares the file, so the mending takes a new run, and reaches both.
    assert "frozen weights in" in refused("evaluate", "stopped")
    train(*ADAPTED, "until=1", "run_dir=new")
    shutil.copy(Path("new/frozen", file.name), file)
    command("evaluate", "stopped")
    train("resume=moved", "trainer.max_epochs=3")


def test_a_file_damaged_in_mid_run_is_written_again():
    class Damager(Policy):
        def epoch_started(self, event):
            with max(Path("run/frozen").iterdir(), key=os.path.getsize).open("r+b") as file:
                file.write(b"damage")

    overrides = (one for one in SGD if one != "model=custom")
    run = steadytrain.fit(*overrides, "run_dir=run", model=seeded(Adapted), policies=[Damager()])
    assert run.status == "completed"
    assert torch.equal(state("run")["shared"]["model"]["body.2.weight"], seeded(Adapted).body[2].weight)


class Copies(TorchFunctionMode):
    """Notes each copy that is made of these tensors."""

    def __init__(self, tensors):
        super().__init__()
        self.addresses, self.made = {one.data_ptr() for one in tensors}, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.__name__ in ("clone", "to", "copy_") and result.data_ptr() not in self.addresses:
            self.made += any(torch.is_tensor(one) and one.data_ptr() in self.addresses for one in args)
        return result


@pytest.mark.many_runs
def test_they_are_never_copied(monkeypatch):
    def copies(folder):
        model = seeded(Adapted)
        with Copies([model.body[2].weight, model.table, model.cache]) as watch:
            steadytrain.fit(
                *(one for one in SGD if one != "model=custom"), *ROLLBACK, f"run_dir={folder}", model=model
            )
        return watch.made

    assert copies("apart") == 0
    monkeypatch.setattr(frozen, "_TOTAL_BYTES", 2**40)
    assert copies("inline") > 24
    assert_same_run("apart", "inline")


@pytest.mark.many_runs
@pytest.mark.parametrize(
    "overrides",
    [(*THAWING, *ROLLBACK), (*ADAPTED, "+policy.teacher._target_=backbones.Teacher", *ROLLBACK)],
    ids=["thawed", "moved by a policy"],
)
def test_one_that_changes_is_saved_and_rolled_back_like_any_other(overrides, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(frozen, "_TOTAL_BYTES", 2**40)
        train(*overrides, "run_dir=inline")
    stop_and_resume(monkeypatch, 7, *overrides, like="inline")
    assert not torch.equal(
        state("stopped")["shared"]["model"]["body.2.weight"], seeded(Adapted).body[2].weight
    )
    assert "bit-identical" in train("replay=stopped/incidents/step_000000008").out


@pytest.mark.parametrize(("kind", "dropped"), [(Codebook, None), (Queued, 3), (Queued, 5)])
def test_one_that_a_forward_pass_moves_gives_a_plain_loops_weights(kind, dropped):
    skip = [f"+policy.asker={{_target_:toys.Asker,request:skip,step:{dropped}}}"] if dropped else []
    train(*SGD, f"model._target_=backbones.{kind.__name__}", *skip, "run_dir=run")
    assert_weights("run", plainly(kind, dropped))


def test_files_that_no_state_needs_are_removed():
    train(*THAWING, "trainer.max_epochs=3", "checkpoint.keep_best=0", "run_dir=run")
    assert size("run/frozen") == 2 * 4 * 512 * 64
    Path("mine").mkdir()
    refused("train", *ADAPTED, "checkpoint.metric=val/none", "run_dir=mine")
    assert not Path("mine/frozen").exists()


def test_the_checksum_tells_any_rearrangement():
    values = torch.randn(600_001, generator=torch.Generator().manual_seed(0))
    swapped = torch.cat([values[2**18 : 2**19], values[: 2**18], values[2**19 :]])
    others = [
        values,
        -values,
        values.flip(0),
        swapped,
        values[:-1],
        values.half(),
        values.half()[1:],
        torch.zeros(3),
        torch.zeros(4),
    ]
    assert len(set(map(checksum, others))) == len(others)
    assert checksum(values.half()[1:]) == checksum(values.half()[1:].clone())


def test_outputs_that_nobody_asked_for_are_not_kept(monkeypatch):
    logits, flattened = [], []

    class Watched(Classification):
        def step(self, model, batch):
            assert not any(one() is not None for one in logits if model.training)
            output = super().step(model, batch)
            logits.append(weakref.ref(output.arrays.setdefault("large", torch.ones(9))))
            return output

    flatten = evaluation.flatten
    monkeypatch.setattr(evaluation, "flatten", lambda tree: flattened.extend(tree) or flatten(tree))
    metric = "+metrics.recall={function:toys.recall,batch:{truth:target},output:{guess:prediction},kwargs:{label:0}}"
    steadytrain.fit(*ADAPTED, metric, "trainer.accumulate=3", "run_dir=run", task=Watched())
    assert set(flattened) == {"_labels", "_surprises", "prediction", "truth"}


def test_a_run_in_format_2_resumes_and_evaluates():
    shutil.copytree(ROOT / "tests" / "fixtures" / "format_2", "old")
    assert json.loads(command("evaluate", "old/run").out)["val/loss"] == pytest.approx(
        record("old/run")["best"]["value"], rel=1e-4
    )
    assert command("predict", "old/run", "old/table.csv").out.count("\n") == 61
    train("resume=old/run", "data.path=old/table.csv", "trainer.max_steps=8")
    assert record("old/run")["metrics"]["val/loss"] == pytest.approx(
        json.loads(Path("old/continued.json").read_text())["val/loss"], rel=1e-3
    )


@pytest.mark.processes
def test_a_deleted_folder_is_made_anew_with_its_frozen_weights():
    train(*ADAPTED, *ROLLBACK[:2], "run_dir=straight")
    process = Process("train", *ADAPTED, *ROLLBACK[:2], "run_dir=run", HOLD_AT=4)
    wait_until(lambda: any(Path().glob("holding-*")))
    shutil.rmtree("run")
    Path("go").touch()
    process.wait(1)
    train("resume=run")
    assert_same_run("straight", "run")


@pytest.mark.processes
@pytest.mark.parametrize("parallel", ["auto", "fsdp"])
def test_two_processes_store_them_once_too(parallel):
    overrides = (
        *ADAPTED,
        f"parallel={parallel}",
        *ROLLBACK,
        "+data.test={_target_:toys.Points,size:9,seed:2}",
    )
    two_processes(*overrides, "run_dir=straight")
    two_processes(*overrides, "run_dir=stopped", SIGNAL_AT=3, expect=1)
    two_processes(*overrides, "run_dir=stopped")
    assert_same_run("straight", "stopped")
    own_buffers = (checkpoint("stopped") / "ranks.pt").stat().st_size if parallel == "fsdp" else 0
    assert size(checkpoint("stopped")) - own_buffers < 150_000
    assert torch.equal(state("stopped")["shared"]["model"]["body.3.weight"], seeded(Adapted).body[2].weight)
