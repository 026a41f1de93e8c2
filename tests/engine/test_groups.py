import pytest
import torch
import torch.nn.functional as F

from helpers import assert_weights, plain_batches, refused, seeded, state, train, values
from methods import PLAIN, Tuned

ONE_STEP = (*PLAIN, "trainer.max_steps=1", "trainer.clip_norm=null")
SLOW = "+param_groups.slow={match:backbone.*,lr_scale:0.25}"


def moves(run):
    start = seeded(Tuned).state_dict()
    return {name: weight - start[name] for name, weight in state(run)["shared"]["model"].items()}


@pytest.mark.parametrize("optimizer", ["sgd", "asgd", "ntasgd", "adam", "adamw", "muon"])
def test_a_scale_multiplies_the_first_update_of_every_optimizer(optimizer):
    train(*ONE_STEP, f"optimizer={optimizer}", "run_dir=even")
    log = train(*ONE_STEP, f"optimizer={optimizer}", SLOW, "run_dir=scaled").err
    expected = {name: move * (0.25 if "backbone" in name else 1) for name, move in moves("even").items()}
    torch.testing.assert_close(moves("scaled"), expected, rtol=1e-3, atol=1e-7)
    assert "main: 27 parameters in 2 tensors" in log
    assert optimizer == "muon" or "main + slow: 112 parameters in 4 tensors" in log


def test_later_entries_win_and_each_rate_is_logged():
    entries = (SLOW, "+param_groups.fast={match:[backbone.1.*,head.bias],lr:0.6}")
    train(*ONE_STEP, "run_dir=even")
    train(*ONE_STEP, *entries, "run_dir=run")
    scales = {"backbone.0.0.weight": 0.25, "backbone.0.0.bias": 0.25, "head.weight": 1}
    torch.testing.assert_close(
        moves("run"), {name: move * scales.get(name, 2) for name, move in moves("even").items()}
    )
    assert [values("run", f"train/lr{entry}")[0] for entry in ("", "/slow", "/fast")] == pytest.approx(
        [0.3, 0.075, 0.6]
    )
    assert "another config" in refused("train", *ONE_STEP, *entries[::-1], "run_dir=run")


def test_a_torch_scheduler_that_sets_all_groups_alike_keeps_the_proportion():
    cycle = "+scheduler.build={_target_:torch.optim.lr_scheduler.OneCycleLR,max_lr:0.5,total_steps:19}"
    train(*PLAIN, SLOW, "scheduler=torch", "scheduler.interval=step", cycle, "run_dir=run")
    rates = values("run", "train/lr")
    assert max(rates) > 10 * rates[0]
    assert values("run", "train/lr/slow") == pytest.approx([0.25 * rate for rate in rates])


def test_value_policies_keep_the_groups_proportions():
    train(
        *PLAIN,
        "trainer.clip_norm=null",
        "optimizer.weight_decay=0.1",
        "optimizer.momentum=0.5",
        "+param_groups.slow={match:backbone.*,lr_scale:0.25,weight_decay:0.2,momentum:0.9}",
        "+param_groups.no_decay={match:*.bias,weight_decay:0.0}",
        *(
            f"+policy.{key}={{_target_:steadytrain.policies.Exponential,target:optimizer.{key},multiplier:0.5}}"
            for key in ("lr", "weight_decay", "momentum")
        ),
        "run_dir=run",
    )

    model = seeded(Tuned)
    optimizer = torch.optim.SGD(
        [{"params": [weight], "name": name} for name, weight in model.named_parameters()]
    )
    for epoch, x, y in plain_batches():
        for group in optimizer.param_groups:
            slow, factor = "backbone" in group["name"], 0.5**epoch
            group["lr"] = 0.3 * factor * (0.25 if slow else 1)
            group["weight_decay"] = 0 if "bias" in group["name"] else factor * (0.2 if slow else 0.1)
            group["momentum"] = 0.9 if slow else 0.5 * factor
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert_weights("run", model)


@pytest.mark.many_runs
def test_a_resume_changes_an_entrys_values_but_not_its_pattern():
    train(*PLAIN, SLOW, "+param_groups.slow.weight_decay=0.1", "trainer.max_epochs=1", "run_dir=run")
    for change in ("param_groups.slow.match=head.*", "param_groups.other={match:head.*,lr_scale:2}"):
        assert "cannot change param_groups" in refused("train", "resume=run", change)
    train(
        "resume=run",
        "trainer.max_epochs=2",
        "param_groups.slow.lr_scale=0.5",
        "param_groups.slow.weight_decay=0.2",
    )
    assert values("run", "train/lr/slow") == pytest.approx([0.075] * 6 + [0.15] * 6)
    assert [group["weight_decay"] for group in state("run")["shared"]["optimizer"]["param_groups"]] == [
        0,
        0.2,
    ]


@pytest.mark.parametrize(
    ("entry", "told"),
    [
        ("{match:haed.*,lr_scale:2}", "'haed.*' matches no parameter. The nearest names: head."),
        ("{match:[head.*,tail.*],lr_scale:2}", "'tail.*' matches no parameter"),
        ("{lr_scale:2}", "param_groups.mine.match must be a pattern"),
        ("{match:head.*}", "sets nothing"),
        ("{match:head.*,weight_decai:0}", "Did you mean 'weight_decay'"),
        ("{match:head.*,weight_decay:none}", "must be a number"),
        ("{match:head.*,weight_decay:-1}", "must be a number, at least 0"),
        ("{match:head.*,lr:0.1,lr_scale:2}", "both lr and lr_scale"),
        ("{match:head.*,lr_scale:0}", "+policy=freeze"),
        ("{match:backbone.0.*,lr_scale:2}", "param_groups.mine.lr_scale would have no effect"),
        ("3", "param_groups.mine must be a map"),
    ],
)
def test_a_mistaken_entry_is_refused(entry, told):
    assert told in refused("train", *PLAIN, f"+param_groups.mine={entry}", SLOW)
