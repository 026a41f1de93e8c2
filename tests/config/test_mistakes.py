from pathlib import Path

import pytest

from helpers import LANGUAGE, POINTS, ROOT, command, record, refused, train
from pretrained import tiny


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("sed=3", "Did you mean 'seed'"),
        ("+sed=3", "Did you mean 'seed'"),
        ("trainer.max_epoch=3", "Did you mean 'trainer.max_epochs'"),
        ("+trainer.max_epoch=3", "Did you mean 'trainer.max_epochs'"),
        ("+trainer.seed=3", "Unknown key trainer.seed"),
        ("model=lstm model.hiden_size=3", "Did you mean 'model.hidden_size'"),
        ("optimiser=sgd", "Did you mean 'optimizer'"),
        ("optimizer=ntsgd", "Did you mean 'ntasgd'"),
        ("optimizer.lr=1e-3x", "optimizer.lr must be a number"),
        ("optimizer.lr=-1", "optimizer.lr must be above 0"),
        ("optimizer.betas=[0.9,2]", "optimizer: Invalid beta"),
        ("model.word_dropout=1.5", "model.word_dropout must be at least 0 and below 1"),
        ("trainer.accumulate=1.5", "trainer.accumulate must be a whole number"),
        ("trainer.precision=fp8", "one of fp32, bf16, fp16"),
        ("seed=null", "seed must be a whole number"),
        ("model=mlp", "does not fit the task"),
        ("data=spirals model=lstm", "does not fit the task"),
        ("data=spirals task=regression", "does not fit task=regression"),
        ("+model.vocab_size=5", "model.vocab_size is 5"),
        ("model=custom model._target_=nowhere.Net", "cannot import 'nowhere.Net'"),
        ("data=text", "data.path is missing"),
        ("data=text data.path=absent.txt", "absent.txt does not exist"),
        ("data.paragraphs=100 data.batch_size=100000", "Too little data"),
        ("trainer.device=cuda:99", "trainer.device=cuda:99"),
        ("checkpoint.metric=val_loss", "Did you mean 'val/loss'"),
        ("optimizer=ntasgd trainer.validate=false", "needs validation"),
        ("scheduler=cosine trainer.max_epochs=null", "length of the run"),
        ("policy=[spike] +policy=ema", "would drop"),
        ("policy.ema.decay=0.9", "+policy=ema"),
        ("+policy=time_limit", "policy.time_limit.minutes"),
        ("parallel=fsdp", "needs torchrun"),
        ("-m resume=run", "-m cannot"),
        ("seed=0,1", "--multirun"),
        ("optimizer.lr=(", "Cannot read the override"),
    ],
)
def test_a_mistake_is_refused_in_a_few_lines(overrides, message):
    error = refused("train", *overrides.split())
    assert message in error
    assert len(error[error.index("Error:") :].splitlines()) <= 6
    assert not list(Path().glob("outputs/*"))


def test_the_traceback_on_request(monkeypatch):
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    assert "Traceback" in train("+sed=3", expect=2).err


def test_an_error_in_the_users_code_keeps_its_traceback_and_the_folder_stays_usable():
    base = (*(one for one in POINTS if not one.startswith("model.")), "model=custom", "run_dir=run")
    error = train(*base, "model._target_=toys.Broken", expect=1).err
    assert 'toys.py", line' in error
    assert record("run")["status"] == "failed"
    train(*base, "model._target_=toys.Net")


def test_a_key_of_ones_own_is_allowed_where_it_is_used():
    train(*LANGUAGE, "+width=12", "model.hidden_size=${width}", "trainer.max_steps=1", "run_dir=run")
    train("resume=run", "trainer.max_steps=2")
    assert "hidden_size: 12" in Path("run/config.yaml").read_text()


def test_policies_are_added_and_dropped():
    shown = command("train", "+policy=ema", "+policy=loss_stop", "policy.progress=null", "--cfg", "job").out
    assert all(
        part in shown for part in ("policies.EMA", "policies.LossStop", "policies.Spike", "progress: null")
    )
    train("experiment=smoke", "policy=[]", "trainer.max_steps=1", "run_dir=bare")
    assert record("bare")["status"] == "completed"


@pytest.mark.corpora
@pytest.mark.parametrize("experiment", sorted(path.stem for path in (ROOT / "conf" / "experiment").iterdir()))
def test_each_experiment_starts(experiment, corpora):
    text = (ROOT / "conf" / "experiment" / f"{experiment}.yaml").read_text()
    folders = {"/data: ptb": "ptb", "/data: shakespeare": "tinyshakespeare", "/data: multi30k": "multi30k"}
    paths = [f"data.path={corpora / folder}" for mark, folder in folders.items() if mark in text]
    if experiment == "cola":
        paths = [f"data.path={corpora / 'cola'}", tiny("distilbert")[-1]]
    train(
        f"experiment={experiment}",
        *paths,
        "+policy=time_limit",
        "policy.time_limit.minutes=1e-6",
        "run_dir=run",
        expect=75,
    )
    assert record("run")["step"] == 1
