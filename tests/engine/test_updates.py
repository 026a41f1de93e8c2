"""Each training method against a plain loop, through a kill, and on two processes."""

import json
import math
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import (
    LANGUAGE,
    SIGNALLER,
    Process,
    assert_same_run,
    assert_weights,
    comparable,
    doc_blocks,
    lines,
    plain_batches,
    record,
    refused,
    seeded,
    state,
    train,
    two_processes,
    values,
)
from methods import FINE_TUNING, GAN, LBFGS, METHODS, PLAIN, SAM, Adversarial, Pair, Tuned

NOISY = "+model.noisy=true"
SURGERY = (*PLAIN, "update._target_=methods.Surgery", "+update.share=0.5", "trainer.clip_norm=0.5")
# Sample 40 is in the third step of each epoch.
POISONED = (*GAN, "+data.train.poison=40", "+data.train.poison_by=30")


@pytest.mark.parametrize("every", [1, 4])
def test_a_gan_equals_a_plain_loop(every):
    train(*GAN, NOISY, f"+update.every.main={every}", "run_dir=run")

    model, task = seeded(Pair, noisy=True), Adversarial()
    generator = torch.optim.Adam(model.generator.parameters(), lr=0.003)
    critic = torch.optim.SGD(model.critic.parameters(), lr=0.1, momentum=0.5)
    expected = {
        tag: []
        for tag in ("train/critic/loss_step", "train/critic/grad_norm", "train/lr/critic", "train/loss_step")
    }
    for index, (epoch, *batch) in enumerate(plain_batches()):
        critic.param_groups[0]["lr"] = 0.1 * 0.5**epoch
        critic.zero_grad()
        loss = task.critic_loss(model, batch).loss.mean()
        loss.backward()
        expected["train/critic/grad_norm"].append(
            nn.utils.clip_grad_norm_(model.critic.parameters(), 0.2).item()
        )
        critic.step()
        expected["train/critic/loss_step"].append(loss.item())
        expected["train/lr/critic"].append(0.1 * 0.5**epoch)
        if index % every == 0:
            generator.zero_grad()
            loss = task.step(model, batch).loss.mean()
            loss.backward()
            generator.step()
            expected["train/loss_step"].append(loss.item())

    assert_weights("run", model)
    for tag, numbers in expected.items():
        assert values("run", tag) == pytest.approx(numbers, rel=1e-5), tag
    sizes = torch.tensor([16] * 5 + [10])
    first_epoch = (torch.tensor(expected["train/critic/loss_step"][:6]) * sizes).sum() / 90
    assert values("run", "train/critic/loss")[0] == pytest.approx(first_epoch.item(), rel=1e-5)
    assert len(values("run", "train/critic/loss/penalty")) == 3
    assert values("run", "train/skipped_step") == values("run", "train/skipped_steps") == []


def test_a_loss_leaves_the_other_optimizers_gradients_alone():
    train(*GAN, "update=plain", "update._target_=methods.Simultaneous", "trainer.max_epochs=1", "run_dir=run")

    model, task = seeded(Pair), Adversarial()
    generator = torch.optim.Adam(model.generator.parameters(), lr=0.003)
    critic = torch.optim.SGD(model.critic.parameters(), lr=0.1, momentum=0.5)
    for _, *batch in islice(plain_batches(), 6):
        model.zero_grad()
        task.critic_loss(model, batch).loss.mean().backward(inputs=list(model.critic.parameters()))
        task.step(model, batch).loss.mean().backward(inputs=list(model.generator.parameters()))
        nn.utils.clip_grad_norm_(model.critic.parameters(), 0.2)
        critic.step()
        generator.step()
    assert_weights("run", model)


def test_an_update_may_catch_an_error_in_one_optimizers_turn():
    for name in "Simultaneous", "Retrying":
        train(
            *GAN, "update=plain", f"update._target_=methods.{name}", "trainer.max_epochs=1", f"run_dir={name}"
        )
    assert values("Retrying", "train/loss_step") == values("Simultaneous", "train/loss_step")


def test_turns_between_the_logged_steps_are_logged_too():
    train(*GAN, "+update.every.main=3", "run_dir=all")
    train(*GAN, "+update.every.main=3", "trainer.log_every=3", "run_dir=some")
    assert values("some", "train/loss_step") == values("all", "train/loss_step") != []


def test_sam_equals_a_plain_loop():
    train(*SAM, NOISY, "run_dir=run")

    model, losses = seeded(Tuned, noisy=True), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5)
    for _, x, y in plain_batches():
        loss = F.cross_entropy(model(x), y)
        grads = torch.autograd.grad(loss, model.parameters())
        norm = torch.cat([grad.flatten() for grad in grads]).norm()
        uphill = {
            name: weight + 0.3 * grad / norm
            for (name, weight), grad in zip(model.named_parameters(), grads, strict=True)
        }
        scratch = {name: buffer.clone() for name, buffer in model.named_buffers()}
        optimizer.zero_grad()
        F.cross_entropy(torch.func.functional_call(model, uphill | scratch, x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.8)
        optimizer.step()
        losses.append(loss.item())

    assert_weights("run", model)
    assert values("run", "train/loss_step") == pytest.approx(losses, rel=1e-5)


def test_lbfgs_equals_a_plain_loop():
    train(*LBFGS, "run_dir=run")

    model, losses = seeded(Tuned, double=True), []
    optimizer = torch.optim.LBFGS(
        model.parameters(), max_iter=3, history_size=4, line_search_fn="strong_wolfe"
    )
    for _, x, y in plain_batches():

        def closure(x=x, y=y):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y, label_smoothing=0.1)
            loss.backward()
            return loss

        losses.append(F.cross_entropy(model(x), y).item())
        optimizer.step(closure)

    assert_weights("run", model)
    assert values("run", "train/loss_step") == pytest.approx(losses, rel=1e-6)


def test_fine_tuning_with_two_rates_and_a_thaw_equals_a_plain_loop():
    train(*FINE_TUNING, NOISY, "run_dir=run")

    model = seeded(Tuned, noisy=True)
    groups = [
        {
            "params": [weight],
            "lr": 0.002 if "backbone" in name else 0.02,
            "weight_decay": 0.0 if "bias" in name else 0.1,
        }
        for name, weight in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups)
    for epoch, x, y in plain_batches():
        model.backbone.requires_grad_(epoch >= 1).train(epoch >= 1)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    assert_weights("run", model)
    assert values("run", "train/lr") == [0.02] * 18
    assert values("run", "train/lr/backbone") == pytest.approx([0.002] * 18)


def test_an_update_of_ones_own_equals_a_plain_loop_and_can_be_driven():
    train(
        *SURGERY,
        "+policy=switch",
        "policy.switch.target=update.share",
        "policy.switch.epoch_to_value={1:2.0}",
        "run_dir=run",
    )

    model = seeded(Tuned)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for calls, (epoch, x, y) in enumerate(plain_batches(), 1):
        optimizer.zero_grad()
        (
            F.cross_entropy(model(x), y) + (2.0 if epoch else 0.5) / calls * model(x).square().sum(1).mean()
        ).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        for weight in model.parameters():
            weight.data *= 0.99
    assert_weights("run", model)


def manuals_update():
    Path("noisy_update.py").write_text(
        next(text for language, text in doc_blocks("methods.md") if language == "python")
    )
    return "update._target_=noisy_update.NoisyGradients", "+update.deviation=0.01"


def test_the_manuals_update_adds_its_noise():
    one_step = (*PLAIN, "trainer.max_steps=1", "trainer.clip_norm=null")
    train(*one_step, "run_dir=plain")
    train(*one_step, *manuals_update(), "run_dir=noisy")
    plain, noisy = (state(run)["shared"]["model"]["backbone.0.0.weight"] for run in ("plain", "noisy"))
    torch.testing.assert_close(
        plain - noisy, 0.3 * 0.01 * torch.randn(8, 4, generator=torch.Generator().manual_seed(1))
    )


def test_an_update_logs_what_it_returns_and_its_rehearsal_does_not_count():
    train(*PLAIN, "update._target_=methods.Counting", "trainer.max_steps=3", "run_dir=run")
    assert values("run", "update/calls_step") == [1, 2, 3]


def test_a_critic_that_would_train_on_the_main_loss_is_refused():
    assert "Add update=alternating" in refused("train", *GAN, "update=plain")
    assert "Warning" not in train(*GAN, "trainer.max_steps=1").err


@pytest.mark.processes
def test_noise_must_be_the_same_in_every_process_as_the_manuals_is():
    mistaken = "+update={_target_:methods.Mistaken,mistake:own noise}"
    assert "would drift apart" in two_processes(*PLAIN, mistaken, expect=1).err
    noisy = (*PLAIN, *manuals_update())
    two_processes(*noisy, "parallel=fsdp", "run_dir=two")
    train(*noisy, "run_dir=one")
    torch.testing.assert_close(state("two")["shared"]["model"], state("one")["shared"]["model"])


def test_plain_trains_several_optimizers_on_one_loss_each_with_its_own_clipping_and_policy():
    train(
        *PLAIN,
        "trainer.clip_norm=0.3",
        "+optimizers.head={match:head.*,clip_norm:0.1,optimizer:{_target_:torch.optim.Adam,lr:0.01}}",
        "+policy=exponential",
        "policy.exponential.target=optimizers.head.optimizer.lr",
        "policy.exponential.multiplier=0.5",
        "run_dir=run",
    )

    model = seeded(Tuned)
    body, head = (
        torch.optim.SGD(model.backbone.parameters(), lr=0.3),
        torch.optim.Adam(model.head.parameters()),
    )
    for epoch, x, y in plain_batches():
        head.param_groups[0]["lr"] = 0.01 * 0.5**epoch
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.backbone.parameters(), 0.3)
        nn.utils.clip_grad_norm_(model.head.parameters(), 0.1)
        body.step()
        head.step()
    assert_weights("run", model)


@pytest.mark.processes
@pytest.mark.parametrize("method", [*METHODS, "surgery"])
def test_a_killed_run_resumes_bit_for_bit(method):
    base = (*METHODS.get(method, SURGERY), NOISY, SIGNALLER, "+policy=ema", "checkpoint.every_steps=4")
    base += ("+update.every.main=2", "trainer.log_every=5") if method == "gan" else ()
    train(*base, "run_dir=straight")
    for step in (5, 11):  # before the thaw, and after it
        Process("train", *base, "run_dir=killed", SIGNAL="SIGKILL", SIGNAL_AT=step).wait(-9)
    assert "Resuming from step" in train(*base, "run_dir=killed").err
    assert record("killed")["resumes"][-1]["step"] >= 6
    assert_same_run("straight", "killed")


@pytest.mark.processes
@pytest.mark.parametrize("mode", ["parallel=auto", "parallel=fsdp"])
@pytest.mark.parametrize("method", [*METHODS, "surgery"])
def test_two_processes_give_one_processs_result_and_resume_exactly(method, mode):
    # The last batch has one sample, so one process has none.
    base = (
        *METHODS.get(method, SURGERY),
        SIGNALLER,
        "data.train.size=81",
        "data.batch_size=8",
        "trainer.accumulate=2",
    )
    if (method, mode) == ("lbfgs", "parallel=fsdp"):
        assert "cannot go with parallel=fsdp" in two_processes(*base, mode, "run_dir=two", expect=1).err
        return
    if (method, mode) == ("gan", "parallel=fsdp"):
        assert "as a gradient penalty does" in two_processes(*base, mode, "run_dir=two", expect=1).err
        base += ("+task.penalised=false",)
    train(*base, "run_dir=one")
    two_processes(*base, mode, "run_dir=two")
    torch.testing.assert_close(
        state("two")["shared"]["model"], state("one")["shared"]["model"], rtol=1e-4, atol=1e-5
    )
    for tag in lines("one", "step")[0].keys() - {"axis", "time/step"}:
        assert values("two", tag) == pytest.approx(values("one", tag), rel=1e-3), tag
    two_processes(*base, mode, "run_dir=stopped", expect=1, SIGNAL_AT=8)
    two_processes("resume=stopped")
    assert_same_run("two", "stopped")


@pytest.mark.parametrize("method", METHODS)
def test_accumulation_equals_the_large_batch(method):
    train(*METHODS[method], "run_dir=large")
    train(*METHODS[method], "data.batch_size=4", "trainer.accumulate=4", "run_dir=small")
    torch.testing.assert_close(state("small")["shared"]["model"], state("large")["shared"]["model"])


@pytest.mark.parametrize(
    ("method", "precision"), [("gan", "bf16"), ("gan", "fp16"), ("sam", "fp16"), ("fine_tuning", "bf16")]
)
def test_16_bits_follow_32(method, precision):
    train(*METHODS[method], "run_dir=full")
    train(*METHODS[method], f"trainer.precision={precision}", "run_dir=half")
    full, half = values("full", "val/loss"), values("half", "val/loss")
    assert half == pytest.approx(full, rel=0.1)
    assert half != full


def test_an_overflow_in_one_turn_halves_the_scale_once_and_spares_the_other_turn():
    train(*POISONED, "+task.poison_by=1000", "trainer.precision=fp16", "trainer.max_steps=3", "run_dir=run")
    third = lines("run", "step")[2]
    assert (third["train/skipped_step"], third["train/lr/critic"], third["train/lr"]) == (1, 0, 0.003)
    assert state("run")["shared"]["scaler"]["scale"] == 2**15
    assert not Path("run/incidents").exists()


def test_a_second_pass_starts_from_the_same_hidden_state():
    base = (
        *LANGUAGE,
        "model=lstm",
        "model.dropout=0",
        "optimizer=sgd",
        "optimizer.lr=2",
        "trainer.max_epochs=1",
    )
    train(*base, "run_dir=once")
    train(*base, "update._target_=methods.Twice", "run_dir=twice")
    assert values("twice", "update/second_step") == values("twice", "update/first_step")
    assert values("twice", "update/second_step") == pytest.approx(values("once", "train/loss_step"), rel=1e-5)


@pytest.mark.parametrize("poisoned", ["critic", "main"])
def test_a_non_finite_turn_is_dropped_recorded_and_replayed(poisoned):
    base = (
        *POISONED,
        "+task.poison_by=inf",
        f"+task.poisoned={poisoned}",
        "policy.spike.action=skip",
        "checkpoint.every_steps=1",
    )
    train(*base, "checkpoint.keep_last=3", "trainer.max_steps=4", "run_dir=run")
    before, after = (comparable(state("run", step)["shared"]["model"]) for step in (2, 3))
    moved = {name.partition(".")[0] for name in before if before[name] != after[name]}
    assert moved == (set() if poisoned == "critic" else {"critic"})
    assert json.loads(Path("run/incidents/step_000000003/incident.json").read_text())["optimizer"] == poisoned
    diagnosis = train("replay=run/incidents/step_000000003").out
    assert "bit-identical" in diagnosis
    assert "highest loss:\n  sample 40" in diagnosis
    assert ("generator." in diagnosis.partition("largest gradients")[2]) == (poisoned == "main")


@pytest.mark.processes
@pytest.mark.parametrize("mode", ["parallel=auto", "parallel=fsdp"])
def test_two_processes_roll_a_turn_back_as_one_does(mode):
    # The critic has one output, so under FSDP the second process's shard of that layer is empty.
    base = (*POISONED, "+task.penalised=false", "+task.poison_by=inf", "+task.poisoned=main", "+policy=ema")
    base += ("policy.spike.action=rollback", "trainer.max_epochs=1")
    train(*base, "run_dir=one")
    two_processes(*base, mode, "run_dir=two")
    assert values("two", "train/skipped_steps") == [3]
    for part in ("model", "averages"):
        torch.testing.assert_close(state("two")["shared"][part], state("one")["shared"][part])
    assert "bit-identical" in two_processes("replay=two/incidents/step_000000003").out


def test_each_optimizers_loss_is_judged_by_its_own_history_and_rolled_back():
    long = (
        "data.train.size=800",
        "data.train.poison=700",
        "trainer.max_epochs=1",
        "policy.spike.action=rollback",
    )
    train(*POISONED, *long, "+task.poison_by=1000", "run_dir=run")
    assert [line["step"] for line in lines("run") if "train/skipped_step" in line] == [41, 42, 43, 44]
    assert max(values("run", "train/critic/loss_step")) < 2
    assert "bit-identical" in train("replay=run/incidents/step_000000044").out


def test_a_closure_that_turns_non_finite_midway_leaves_no_trace():
    wild = (*LBFGS, "optimizer.line_search_fn=null", "optimizer.lr=1e308", "trainer.max_steps=2")
    train(*wild, "policy.spike.action=skip", "run_dir=run")
    assert_weights("run", seeded(Tuned, double=True), rtol=0, atol=0)
    assert state("run")["shared"]["optimizer"]["state"] == {}
    assert all(map(math.isfinite, values("run", "train/loss_step")))
    train(*wild, "run_dir=diverged", expect=3)


def test_any_optimizer_keeps_its_own_rate_and_takes_no_key_of_ours():
    train(*PLAIN, "optimizer=custom", "optimizer._target_=methods.SignSGD", "run_dir=run")
    model = seeded(Tuned)
    for _, x, y in plain_batches():
        for weight, grad in zip(
            model.parameters(),
            torch.autograd.grad(F.cross_entropy(model(x), y), model.parameters()),
            strict=True,
        ):
            weight.data -= 0.125 * grad.sign()
    assert_weights("run", model)


@pytest.mark.many_runs
def test_a_resume_changes_a_further_optimizers_rate_but_not_its_parameters_or_the_update():
    train(*GAN, "trainer.max_epochs=1", "run_dir=run")
    for change in (
        "optimizers.critic.match=critic.0.*",
        "optimizers.critic=null",
        "update=plain",
        "update._target_=methods.Surgery",
    ):
        assert "cannot change" in refused("train", "resume=run", change, "~update.every")
    train("resume=run", "trainer.max_epochs=2", "optimizers.critic.optimizer.lr=0.4")
    assert values("run", "train/lr/critic") == [0.1] * 6 + [0.2] * 6


@pytest.mark.parametrize(
    ("overrides", "told"),
    [
        ((*LBFGS, "update=plain"), "LBFGS needs update=closure"),
        ((*LBFGS, "trainer.precision=fp16"), "cannot go with fp16"),
        ((*LBFGS, "+param_groups.slow={match:head.*,lr_scale:0.1}"), "all its parameters as one"),
        ((*GAN, "update=closure"), "serves one optimizer"),
        ((*GAN, "+update.every.generator=2"), "update.every.generator: there is no such optimizer"),
        ((*GAN, "optimizers.critic.match=*"), "match every parameter"),
        ((*GAN, "+optimizers.critic.lr=1"), "Unknown key optimizers.critic.lr"),
        ((*GAN, "+optimizers.critic.optimizer.momentun=1"), "optimizers.critic.optimizer.momentum"),
        (
            (*GAN, "+optimizers.other={match:critic.0.*,optimizer:{_target_:torch.optim.Adam}}"),
            "both match critic.0.",
        ),
        (
            (*GAN, "+optimizers.other={match:generator.0.*,optimizer:{_target_:torch.optim.Adam}}"),
            "other_loss(model, batch)",
        ),
        ((*GAN, "+policy=freeze", "policy.freeze.match=critic.*"), "optimizer 'critic' is frozen"),
        ((*GAN, "+policy=constant", "policy.constant.target=optimizers.critik.lr"), "Did you mean 'critic'"),
        ((*PLAIN, "update=alternating"), "needs a second optimizer"),
        ((*PLAIN, "optimizer=custom"), "optimizer has no _target_"),
        ((*PLAIN, "update._target_=toys.Counter"), "subclass of steadytrain.contracts.Update"),
        ((*PLAIN, "+update={_target_:methods.Mistaken,mistake:apply first}"), "needs step.gradients"),
        ((*PLAIN, "+update={_target_:methods.Mistaken,mistake:unknown name}"), "'critics', which is not in"),
        ((*PLAIN, "+update={_target_:methods.Mistaken,mistake:float loss}"), "must be a tensor"),
        ((*PLAIN, "+update={_target_:methods.Mistaken,mistake:nothing}"), "did not call step.gradients"),
        ((*PLAIN, "+update={_target_:methods.Mistaken,mistake:name as loss}"), "step.gradients(of='main')"),
        ((*PLAIN, "+update={_target_:methods.Mistaken,mistake:returns a tensor}"), "not a dict of scalars"),
        (
            (*PLAIN, "+update={_target_:methods.Forgetful,mistake:nothing}"),
            "both state_dict and load_state_dict",
        ),
        ((*PLAIN, "update._target_=methods.Misnamed"), "must define __call__"),
    ],
)
def test_what_cannot_work_is_refused_at_start_up(overrides, told):
    assert told in refused("train", *overrides, "run_dir=run")
    assert not Path("run").exists()
