"""What changes in users' objects is saved, wherever it lies."""

import gc
import json
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import stateful
import steadytrain
from helpers import (
    COMMON,
    OWN,
    POINTS,
    SIGNALLER,
    assert_same_run,
    assert_weights,
    checkpoint,
    command,
    plain_batches,
    refused,
    seeded,
    stop_and_resume,
    train,
    two_processes,
    values,
)
from steadytrain.contracts import Policy
from steadytrain.errors import UsageError
from steadytrain.state.encoding import decode
from toys import Points

PLAIN_SGD = ("optimizer=sgd", "optimizer.lr=0.1", SIGNALLER)
CENTRED = (*OWN, "model._target_=stateful.Centred", *PLAIN_SGD)


def keeper(habit, kind="Keeper"):
    return "task=custom", f"task._target_=stateful.{kind}", f"+task.habit={habit}"


@pytest.mark.parametrize("habit", stateful.HABITS)
def test_a_habit_equals_a_plain_loop_and_resumes(habit, monkeypatch):
    train(*CENTRED, *keeper(habit), "run_dir=run")
    model, task = seeded(stateful.Centred), stateful.Keeper(habit)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _, *batch in plain_batches(2):
        optimizer.zero_grad()
        task.step(model, batch).backward()
        optimizer.step()
    assert_weights("run", model)
    stop_and_resume(monkeypatch, 8, *CENTRED, *keeper(habit), like="run")


def test_the_test_the_tools_and_load_see_the_attributes_of_their_checkpoint():
    held_out = "+data.test={_target_:toys.Points,size:41,seed:1}"
    train(*CENTRED, *keeper("counter"), held_out, "run_dir=run")
    first, last = values("run", "val/loss")
    run = steadytrain.load("run")
    assert first == run.best["value"] == run.metrics["test/loss"] == run.evaluate()["val/loss"]
    assert json.loads(command("evaluate", "run", "--checkpoint", "last").out)["val/loss"] == last


@pytest.mark.parametrize("habit", stateful.HABITS)
def test_a_rollback_to_the_start_puts_them_back(habit):
    alarm = "+policy.asker={_target_:toys.Asker,request:alarm,step:5}"
    run = (*CENTRED, *keeper(habit), alarm, "policy.spike.action=rollback", "policy.spike.lookback=0")
    for every in (1, 100):
        train(*run, f"policy.spike.every={every}", f"run_dir=every_{every}")
    assert values("every_100", "train/skipped_step") == [1]
    assert values("every_100", "train/loss_step") == values("every_1", "train/loss_step")


@pytest.mark.processes
@pytest.mark.parametrize("parallel", ["auto", "fsdp"])
def test_two_processes_resume_them_and_the_tools_find_them(parallel):
    run = (*CENTRED, *keeper("generators"), f"parallel={parallel}", "model._target_=stateful.Blocks")
    two_processes(*run, "run_dir=run")
    two_processes(*run, "until=8", "run_dir=paused")
    two_processes(*run, "run_dir=paused")
    assert_same_run("run", "paused")
    assert steadytrain.load("run", "last").model.blocks[0].centre is not None


def growing(habit):
    return *OWN, "model._target_=stateful.Growing", f"+model.habit={habit}", *PLAIN_SGD


@pytest.mark.many_runs
@pytest.mark.parametrize("habit", stateful.GROWTHS)
def test_a_model_that_gains_or_loses_parts_equals_a_plain_loop_resumes_and_loads(habit, monkeypatch):
    train(*growing(habit), "run_dir=run")
    model = seeded(lambda: stateful.Growing(habit))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _, x, labels in plain_batches(2):
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()
    assert_weights("run", model)
    torch.testing.assert_close(steadytrain.load("run", "last").model(x), model.eval()(x))
    stop_and_resume(monkeypatch, 8, *growing(habit), like="run")


@pytest.mark.parametrize("habit", stateful.GROWTHS)
def test_a_rollback_takes_away_the_parts_that_a_model_has_gained(habit):
    alarm = "+policy.asker={_target_:toys.Asker,request:alarm,step:5}"
    run = (*growing(habit), alarm, "policy.spike.action=rollback", "policy.spike.lookback=0")
    for every in (1, 100):
        train(*run, f"policy.spike.every={every}", f"run_dir=every_{every}")
    assert values("every_100", "train/loss_step") == values("every_1", "train/loss_step")


@pytest.mark.parametrize("habit", stateful.GROWTHS)
def test_fit_returns_a_model_as_it_was_at_a_best_from_before_it_grew(habit):
    settings = ("trainer.steps_per_epoch=2", "trainer.max_epochs=5", "checkpoint.mode=max", *COMMON)
    model, valid = seeded(lambda: stateful.Growing(habit)), Points(41, 1)
    names = set(model.state_dict())
    run = steadytrain.fit(
        *settings,
        "checkpoint.metric=val/early",
        model=model,
        task=stateful.Early(),
        train=Points(90, 0),
        valid=valid,
        test=valid,
    )
    assert run.best["step"] == 2 and set(model.state_dict()) == names and not hasattr(model, "shift")
    loss = F.cross_entropy(model(valid.points), valid.labels).item()
    assert [run.history("val/loss")[0], run.metrics["test/loss"]] == pytest.approx([loss, loss])


@pytest.mark.many_runs
@pytest.mark.parametrize("habit", ["layer", "pruning", "unpruning"])
def test_a_paused_fit_goes_on_with_the_same_model_though_that_has_grown(habit):
    def losses_of(model, *words):
        settings = ("trainer.max_epochs=2", "data.batch_size=16", *COMMON, *words)
        return steadytrain.fit(*settings, model=model, train=Points(90, 0)).history("train/loss_step")

    model, twin = (seeded(lambda: stateful.Growing(habit)) for _ in range(2))
    losses_of(model, "run_dir=run", "until=7")
    assert losses_of(model, "run_dir=run") == losses_of(twin)


def test_a_dropped_step_leaves_no_trace_in_a_running_mean():
    data = Points(90, 0)
    data.points[40] = torch.nan
    settings = ("data.shuffle=false", "data.batch_size=16", "trainer.max_epochs=1", *COMMON)
    run = steadytrain.fit(*settings, "policy.spike.action=skip", model=stateful.Centred(), train=data)
    plain = stateful.Centred()
    for x in data.points.split(16):
        if x.isfinite().all():
            plain(x)
    assert run.model.centre.equal(plain.centre)


def test_an_iterator_that_advances_is_refused_with_the_line_to_write():
    error = refused("train", *CENTRED, *keeper("iterator"), "run_dir=run")
    assert "task.cycle changes in training" in error and 'Keeper: untracked = ("cycle",)' in error
    assert not Path("run").exists()
    train(*CENTRED, *keeper("iterator", "Forgiven"))


@pytest.mark.parametrize("kind", ["Lookahead", "Delegating"])
def test_an_optimizer_around_another_resumes_under_a_schedule(kind, monkeypatch):
    lookahead = ("optimizer=custom", f"optimizer._target_=stateful.{kind}", "optimizer.lr=0.1")
    run = (*OWN, "model._target_=stateful.Centred", *lookahead, "scheduler=cosine", SIGNALLER)
    train(*run, "run_dir=run")
    stop_and_resume(monkeypatch, 7, *run, like="run")


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_scheduler_that_holds_another_and_a_generator_resumes(monkeypatch):
    run = (
        *CENTRED,
        "scheduler=torch",
        "scheduler.build._target_=stateful.WarmedUp",
        "scheduler.interval=step",
    )
    train(*run, "run_dir=run")
    stop_and_resume(monkeypatch, 7, *run, like="run")


@pytest.mark.parametrize("remembers", [False, True])
def test_a_cache_is_left_out_but_not_a_dict_of_state(remembers, monkeypatch):
    noisy = ("data.train._target_=stateful.Noisy", "data.valid._target_=stateful.Noisy")
    run = (
        *OWN,
        *noisy[: 2 * (not remembers)],
        "model._target_=stateful.Memoising",
        f"+model.remembers={remembers}",
        *PLAIN_SGD,
    )
    train(*run, "run_dir=run")
    size = sum(path.stat().st_size for path in checkpoint("run").rglob("*.pt"))
    assert size < 200_000 + remembers * 2 * 90 * 2**14  # the recorder keeps a state of its own
    stop_and_resume(monkeypatch, 4, *run, like="run")


@pytest.mark.parametrize("more", ["seed=0", "data.train._target_=stateful.Blending"])
def test_what_only_looks_like_a_cache_is_saved(more, monkeypatch):
    run = (*OWN, "model._target_=stateful.Anchored", *PLAIN_SGD, more)
    train(*run, "run_dir=run")
    stop_and_resume(monkeypatch, 8, *run, like="run")


def test_an_iterable_dataset_that_shuffles_itself_resumes(monkeypatch):
    run = (*CENTRED, "data.train._target_=stateful.Shuffling", "trainer.max_epochs=3")
    train(*run, "run_dir=run")
    model, data = seeded(stateful.Centred), stateful.Shuffling(90, 0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        for x, y in torch.utils.data.DataLoader(data, 16):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    assert_weights("run", model)
    stop_and_resume(monkeypatch, 8, *run, like="run")


@pytest.mark.processes
@pytest.mark.parametrize("workers", [0, 2])
def test_a_policy_that_changes_a_dataset_resumes(workers):
    def fit(folder, *more):
        data = stateful.Noisy(90, 0)
        settings = ("data.batch_size=16", f"data.num_workers={workers}", "trainer.max_epochs=2", *COMMON)
        policies = [stateful.Curriculum(data)] if folder != "plain" else []
        return steadytrain.fit(
            *settings,
            *more,
            f"run_dir={folder}",
            model=seeded(stateful.Centred),
            train=data,
            policies=policies,
        )

    whole, plain = fit("whole").history("train/loss_step"), fit("plain").history("train/loss_step")
    assert whole[:3] == plain[:3] and whole[3] != plain[3]
    fit("paused", "until=4")
    resumed = fit("paused")
    assert resumed.history("train/loss_step") == whole
    assert resumed.history("policy/curriculum/steps_step") == list(range(1, 13))


def test_workers_are_refused_a_dataset_that_counts():
    counting = ("data.train._target_=stateful.Noisy", "+data.train.counts=true")
    assert "data.train.reads changes" in refused("train", *POINTS, *counting, "data.num_workers=1")


@pytest.mark.many_runs
def test_the_same_objects_serve_again_and_are_then_freed():
    model, task, data = seeded(stateful.Centred), stateful.Keeper("counter"), stateful.Noisy(90, 0)
    settings = ("data.batch_size=16", "trainer.max_epochs=2", *COMMON)
    fresh = {
        "model": seeded(stateful.Centred),
        "task": stateful.Keeper("counter"),
        "train": stateful.Noisy(90, 0),
    }
    whole = steadytrain.fit(*settings, **fresh, valid=Points(41, 1)).history("val/loss")
    objects = {"model": model, "task": task, "train": data, "valid": Points(41, 1)}
    steadytrain.fit(*settings, "until=4", "run_dir=run", **objects)
    run = steadytrain.fit(*settings, "run_dir=run", **objects)
    assert (run.history("val/loss"), task.count) == (whole, 12)
    assert run.evaluate()["val/loss"] == min(whole) and task.count == 12
    watched = weakref.ref(model)
    del model, objects, run
    gc.collect()
    assert watched() is None


def test_a_table_that_grows_is_refused():
    import pandas

    class Tabulating(Policy):
        def __init__(self):
            self.rows = pandas.DataFrame(columns=["loss"])

        def step_finished(self, event):
            self.rows.loc[len(self.rows)] = [event.loss]

    with pytest.raises(UsageError, match=r"policy\.tabulating\.rows changes"):
        steadytrain.fit(*COMMON, model=stateful.Centred(), train=Points(9, 0), policies=[Tabulating()])


def test_a_key_that_a_policy_reads_in_training_is_not_stored():
    class Notifier(Policy):
        def step_finished(self, event):
            self.api_key, self.headers, self.sent = "k3y0fmine9", {"password": "k3y0fmine9"}, "a message"

    run = steadytrain.fit(
        "trainer.max_steps=2", *COMMON, model=stateful.Centred(), train=Points(9, 0), policies=[Notifier()]
    )
    stored = b"".join(
        path.read_bytes() for path in run.path.rglob("*") if path.is_file() and path.suffix != ".py"
    )
    assert b"a message" in stored and b"k3y0fmine9" not in stored


def test_a_checkpoint_cannot_name_a_librarys_class():
    with pytest.raises(LookupError):
        decode(("__attribute__", "object", "subprocess.Popen", [], {}), {})


def test_a_dataset_that_changes_its_length_ends_the_run():
    class Halving(Policy):
        def epoch_finished(self, event):
            data.points, data.labels = data.points[:45], data.labels[:45]

    data = Points(90, 0)
    with pytest.raises(UsageError, match="length of the train dataset has changed from 90 to 45"):
        steadytrain.fit(
            "trainer.max_epochs=2", *COMMON, model=stateful.Centred(), train=data, policies=[Halving()]
        )


@pytest.mark.many_runs
def test_an_averaged_model_that_a_policy_makes_in_mid_run_resumes():
    class Averaging(Policy):
        def __init__(self, model):
            self.model, self.average = model, None

        def step_finished(self, event):
            self.average = self.average or torch.optim.swa_utils.AveragedModel(self.model)
            self.average.update_parameters(self.model)

    def average(*words):
        policy = Averaging(model := seeded(lambda: torch.nn.Linear(4, 3)))
        steadytrain.fit(
            "trainer.max_epochs=2", *COMMON, *words, model=model, train=Points(90, 0), policies=[policy]
        )
        return policy.average.state_dict()

    average("run_dir=run", "until=2")
    torch.testing.assert_close(average("run_dir=run"), average(), rtol=0, atol=0)
