"""A secret is stored nowhere, however it was given."""

import os
from pathlib import Path
from unittest import mock

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

import steadytrain
from helpers import POINTS, command, record, refused, train
from ordinary import Indiscreet
from steadytrain.config.loading import resolve
from steadytrain.config.secrets import Secrets, hide_in_overrides
from steadytrain.errors import UsageError
from steadytrain.files.redaction import redacted
from swept import jobs, start

SECRET = "hunter2-s3cr3t"


@pytest.mark.many_runs
def test_a_secret_reaches_no_file_and_a_resume_reads_it_again(monkeypatch):
    run = (
        *POINTS,
        "data.train._target_=ordinary.OnDisk",
        "+data.train.root=.",
        "+policy.tells={_target_:ordinary.Indiscreet,token:'${data.train.token}'}",
        "+data.train.token=${oc.env:MINE}",
        "run_dir=run",
    )
    monkeypatch.setenv("MINE", SECRET)
    Path("70.txt").write_text("cut")
    said = train(*run, "data.shuffle=false", expect=1).err
    assert "says the server to ${oc.env:MINE}" in said
    monkeypatch.delenv("MINE")
    assert "'MINE' not found" in refused("train", "resume=run")
    monkeypatch.setenv("MINE", SECRET + "-renewed")
    said += train("resume=run", expect=1).err  # at start-up
    Path("70.txt").write_text("whole")
    said += train("resume=run").err + command("evaluate", "run").err + command("report", "run").out
    said += train("-m", *run, "+trainer.threads_key=${oc.env:MINE}", "run_dir=sweep", expect=2).err
    assert [
        path for path in Path().rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()
    ] == []
    assert SECRET not in said + str(list(Path().rglob("*")))
    assert [one["changes"] for one in record("run")["resumes"]] == [{}]


def test_fit_raises_no_secret(monkeypatch):
    monkeypatch.setenv("A_KEY", SECRET)
    with pytest.raises(UsageError, match=r"not '\$\{oc.env:A_KEY\}'"):
        steadytrain.fit(*POINTS, "seed=${oc.env:A_KEY}")


def test_what_looks_like_a_secret_and_what_is_made_from_it(monkeypatch):
    for name, value in {
        "HF_TOKEN": "abcd-1",
        "PIN": "9731",
        "TOKENIZER": "bytes",
        "ROOT": "/data",
        "A": "efgh-2",
    }.items():
        monkeypatch.setenv(name, value)
    kept = {
        "auth": "${oc.env:HF_TOKEN}",
        "db": {"password": "${oc.decode:${oc.env:PIN}}"},
        "apiKeyId": "${oc.env:A}",
    }
    plain = {
        "tokenizer": "${oc.env:TOKENIZER}",
        "batch_tokens": "${oc.env:ROOT}",
        "key": "${oc.env:UNSET,none}",
    }
    cfg = OmegaConf.create(kept | plain | {"urls": ["https://${auth}@${tokenizer}"], "copy": "${db}"})
    assert Secrets(cfg).hidden_in(resolve(cfg)) == kept | {
        "tokenizer": "bytes",
        "batch_tokens": "/data",
        "key": "none",
        "urls": ["https://${oc.env:HF_TOKEN}@bytes"],
        "copy": kept["db"],
    }


REMOTE = (*POINTS, "data.train._target_=ordinary.Remote")
ADDRESS = f"postgresql://lab:{SECRET}@db.invalid/rows"
EXPERIMENT = f"# @package _global_\ndb_password: {SECRET}\ndata:\n  train:\n    login: as ${{db_password}}\n"
WAYS = {
    "typed": [f"+data.train.api_key={SECRET}"],
    "in a map": [f"+data.train.login={{user:lab,password:'{SECRET}'}}"],
    "in a list": [f"+data.train.auth=[lab,{SECRET}]"],
    "in a typed address": [f"+data.train.url={ADDRESS}"],
    "in a query": [f"+data.train.url='https://db.invalid/rows?page=1&token={SECRET}'"],
    "in a connection string": [f"+data.train.url='Server=db;Password={SECRET};'"],
    "in an address from the environment": ["+data.train.url=${oc.env:ROWS}"],
    "from a variable of any name": ["+data.train.url=postgresql://lab:${oc.env:WORD}@db.invalid"],
    "as a default": [f"+data.train.api_key=${{oc.env:UNSET,{SECRET}}}"],
    "in a config file": ["experiment=mine", "--config-dir", "../mine"],
}


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setattr("steadytrain.files.redaction._stand_ins", {})
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def surroundings(monkeypatch):
    """The user's config lies outside the folder that is searched."""
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/mine.yaml").write_text(EXPERIMENT)
    Path("work").mkdir()
    monkeypatch.chdir("work")
    os.environ.update(ROWS=ADDRESS, WORD=SECRET)


def holding(secret):
    paths = Path().rglob("*")
    return [
        one for one in paths if secret in one.name or (one.is_file() and secret.encode() in one.read_bytes())
    ]


@pytest.mark.parametrize("way", WAYS)
def test_the_dataset_gets_it_and_no_file_does(way, surroundings):
    said = train(*REMOTE, *WAYS[way], "until=6", "run_dir=run").err
    assert "Remote got its secret" in said
    assert "Resuming from step 6" in train(*REMOTE, *WAYS[way], "run_dir=run").err
    command("report", "run")
    assert SECRET not in said
    assert holding(SECRET) == []


@pytest.mark.processes
@pytest.mark.parametrize("launcher", ["logger=mlflow", "launcher=joblib", "launcher=submitit_local"])
@pytest.mark.parametrize("way", ["typed", "in a config file", "in an address from the environment"])
def test_nor_does_a_sweep_or_a_tracker(way, launcher, surroundings):
    *flags, override = [*WAYS[way][1:], WAYS[way][0]]
    assert start("-m", *flags, *REMOTE, "seed=0,1", launcher, override).wait() == 0
    command("report", "sweep")
    assert ["Remote got its secret" in (job / "train.log").read_text() for job in jobs("sweep")] == [
        True,
        True,
    ]
    assert holding(SECRET) == []


@pytest.mark.many_runs
def test_a_resume_takes_it_from_the_variable_that_it_names_or_typed_again():
    variable = "SECRET_DATA_TRAIN_API_KEY"
    assert variable in train(*REMOTE, *WAYS["typed"], "until=3", "run_dir=run").err
    assert f"export {variable}=" in refused("train", "resume=run")
    assert f"export {variable}=" in refused("evaluate", "run")
    assert "Remote got its secret" in train("resume=run", f"data.train.api_key={SECRET}-new", "until=6").err
    os.environ["ANOTHER"] = SECRET
    assert "Remote got its secret" in train("resume=run", "data.train.api_key=${oc.env:ANOTHER}").err
    command("verify", "run")
    assert [one["changes"] for one in record("run")["resumes"]] == [{}, {}]
    assert holding(SECRET) == []


@pytest.mark.parametrize("again", [["resume=run"], ["branch=run@3", "run_dir=branch"]])
def test_a_setting_that_was_a_secret_is_one_again_whatever_its_name(again):
    train(*REMOTE, f"+data.train.login=${{oc.env:UNSET_TOKEN,{SECRET}}}", "until=3", "run_dir=run")
    said = train(*again, f"data.train.login={SECRET}").err
    assert "Remote got its secret" in said
    assert SECRET not in said
    assert holding(SECRET) == []


def test_swept_secrets_stay_apart():
    train("-m", *REMOTE, f"+data.train.api_key={SECRET},another-key-1", "run_dir=sweep")
    assert sorted("got its secret" in (job / "train.log").read_text() for job in jobs("sweep")) == [
        False,
        True,
    ]
    assert holding(SECRET) == holding("another-key-1") == []


def test_fit_stores_none_from_an_override_or_an_object():
    policies = {"tells": Indiscreet(token="yet-another-4711")}
    run = steadytrain.fit(*REMOTE, *WAYS["typed"], "run_dir=run", policies=policies)
    assert run.evaluate()["val/loss"] == run.best["value"]
    assert holding(SECRET) == holding("yet-another-4711") == []


@pytest.mark.parametrize(
    "override",
    [
        "task.target_key=label-2020-v2",
        "+data.sort_key=pixel_values_2",
        "+data.label_key=fine-label",
        "+model.eos_token='<|endoftext|>'",
        "+data.token=word",
        "+data.key=ImageNet1k_v2",
        "+data.split_key=fold0seed42v2",
        "+data.feature_key=layer3conv2,layer4conv3",
        "+data.model_key=Llama3-8B-Instruct",
        "+data.cache_key=resnet50Layer4Pooled",
        "+data.pwd=/tmp/work",
        "+data.key=train/images",
        "+data.options=[--user,lab,--no-auth,--verbose]",
        "+data.password_file=/home/me/passwords.txt",
        "+data.key=corpus/2020/train.parquet",
        "+model.secret_size=4096",
        "+data.use_auth_token=true",
        "+data.url=http://host:8080/a@b",
        "+data.url=ssh://git@host/repo",
        "+data.api_key=${oc.env:MINE}",
        "model.revision=76870253cfca069477f06b7056af87f98490b6eb",
    ],
)
def test_ordinary_settings_stay(override):
    assert hide_in_overrides([override]) == [override]


@pytest.mark.parametrize(
    ("override", "secret"),
    [
        ("+data.password=letmein", "letmein"),
        ("+data.password=123456", "123456"),
        ("+data.session_cookie=made-up", "made-up"),
        ("+data.openaiKey=a81f03bc55d2e9", "a81f03bc55d2e9"),
        ("+data.search_key=Zx81kQ03bcTTd2e9", "Zx81kQ03bcTTd2e9"),
        ("+data.login=${oc.env:UNSET_TOKEN,made-up-4711}", "made-up-4711"),
        ("+data.header='X-API-Key: made-up-4711'", "made-up-4711"),
        ("""+data.options='{"password": "letmein"}'""", "letmein"),
        ("+data.options='--user lab --password letmein'", "letmein"),
        ("+data.options=[--user,lab,--password,letmein]", "letmein"),
        ("+data.db_pwd=Summer2024", "Summer2024"),
        ("+data.url='lab:letmein@tcp(host:3306)/db'", "letmein"),
        ("+data.url='Uid=lab;Pwd=letmein;'", "letmein"),
        ("+data.url=redis://:pw@host", "pw"),
        ("+data.url='mysql://me:p@ss/w0rd@host/db'", "p@ss/w0rd"),
        ("+data.header='Bearer a81f03bc55d2e9a81f03'", "a81f03bc55d2e9a81f03"),
        ("+data.login=exported-4711-abc", "exported-4711-abc"),
        ("+hydra.job.env_set.WANDB_API_KEY=abcdef", "abcdef"),
    ],
)
def test_secrets_of_other_shapes_go(override, secret):
    os.environ["SERVICE_TOKEN"] = "exported-4711-abc"
    (hidden,) = hide_in_overrides([override])
    assert secret not in hidden
    safe, given = (one.value() for one in OverridesParser.create().parse_overrides([hidden, override]))
    assert resolve(OmegaConf.create({"value": safe})) == resolve(OmegaConf.create({"value": given}))


def test_a_message_shows_no_password_that_the_config_never_had():
    assert redacted("cannot reach https://me:made-up@host/?api_key=made-up&page=2") == (
        "cannot reach https://me:***@host/?api_key=***&page=2"
    )


def test_a_guess_never_makes_two_jobs_one():
    hashes = "+data.train.cache_key=a81f03bc55d2e9,b92e14cd66e3f0"
    assert "${oc.env:FIRST}" in refused("train", "-m", *REMOTE, hashes)


def test_two_runs_in_one_process_keep_their_own():
    first, second = (
        OmegaConf.from_dotlist(hide_in_overrides([f"api_key={key}"])) for key in ("first", "second")
    )
    assert (first.api_key, second.api_key) == ("first", "second")
