"""No damaged file of a run is believed, and no sound one is called damaged."""

import os
import random
import shutil
from functools import partial
from pathlib import Path

import pytest

from helpers import (
    LANGUAGE,
    POINTS,
    ROOT,
    Process,
    command,
    comparable,
    lines,
    record,
    refused,
    state,
    train,
    wait_until,
    write_table,
)
from on_device import ROLLING_BACK
from steadytrain.errors import DamagedError
from steadytrain.files import limits
from steadytrain.loggers.json_lines import metrics_file
from steadytrain.loggers.metrics import read_metrics
from swept import jobs

TOOLS = {
    "table": [
        ("evaluate", "run"),
        ("predict", "run", "rows.csv"),
        ("export", "run", "answer.pt"),
        ("report", "run", "--output", "answer.html"),
        ("diff", "run", "sound"),
        ("runs", "run", "--json"),
        ("verify", "run"),
        ("train", "replay=run/incidents/step_000000005"),
        ("train", "branch=run@7", "run_dir=answer"),
        ("train", "resume=run", "trainer.max_epochs=4"),
    ],
    "text": [
        ("evaluate", "run"),
        ("generate", "run", "--length", 5),
        ("report", "run", "--output", "answer.html"),
        ("train", "resume=run", "trainer.max_epochs=3"),
    ],
}


def make_run(kind):
    if kind == "text":
        train(
            *LANGUAGE,
            "trainer.steps_per_epoch=2",
            "trainer.max_epochs=2",
            "trainer.log_samples=1",
            "run_dir=run",
        )
    else:
        frozen = ("model.hidden_size=160", "+policy=freeze", "policy.freeze.match=hidden.*")
        train(*write_table("rows.csv"), *frozen, *ROLLING_BACK, "data.batch_size=16", "run_dir=run")
        train("resume=run", "trainer.max_epochs=3")
        command("watch", "run")
    shutil.copytree("run", "sound")


def put_back():
    """All but the lock, by which the folder is known as the user's own."""
    for path in (*Path("run").iterdir(), *Path().glob("answer*")):
        if path.name not in (".lock", "code"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    shutil.copytree("sound", "run", dirs_exist_ok=True, ignore=shutil.ignore_patterns(".lock", "code"))


def answer(words):
    """What a command gives its user, and all that it says."""
    code, out, err = command(*words, expect=None)
    written = [path.read_bytes() for path in Path().glob("answer.*")]
    for path in Path().glob("answer.*"):
        path.unlink()
    if words[0] == "train" and not code and "replay" not in words[1]:
        trained = "answer" if "branch" in words[1] else "run"
        written = comparable([lines(trained), state(trained)["shared"]["model"], record(trained)["best"]])
    return (code, out, written), out + err


def flip(path, draw):
    """A digit stays a digit, as the damage that parses is the kind that would be believed."""
    content = bytearray(path.read_bytes())
    digits = [at for at, byte in enumerate(content[:100_000]) if chr(byte) in "0123456789"]
    content[draw.choice(digits or range(len(content)))] ^= 1
    path.write_bytes(content)


@pytest.mark.many_runs
@pytest.mark.parametrize(("kind", "share"), [("text", 0), *(("table", share) for share in range(4))])
def test_after_a_flipped_byte_every_tool_answers_as_before_or_names_the_file(kind, share):
    make_run(kind)
    sound = [answer(words)[0] for words in TOOLS[kind]]
    assert [code for code, *_ in sound] == [0] * len(sound)
    put_back()
    draw = random.Random(int(os.environ.get("DAMAGE_SEED", share)))
    files = sorted(path for path in Path("run").rglob("*") if path.is_file() and path.stat().st_size)
    code = [path for path in files if path.parts[:3] == ("run", "code", "0")]
    files = [path for path in files if path not in code] + draw.sample(code, 1)
    if kind == "text":  # the other kind has all else
        files = [path for path in files if "data" in path.parts or path.name == "media.jsonl"]
    for path in files[share :: 4 if kind == "table" else 1]:
        content = path.read_bytes()
        flip(path, draw)
        for words, before in zip(TOOLS[kind], sound, strict=True):
            after, said = answer(words)
            assert "Traceback" not in said, (path, words)
            assert after == before or path.name in said, (path, words, said)
        put_back()
        path.write_bytes(content)


@pytest.mark.many_runs
def test_one_digit_of_the_fitted_columns_is_refused_by_all_who_read_them():
    table = write_table("rows.csv")
    train(*table, "run_dir=run")
    fitted = Path("run/data/table.json")
    fitted.write_text(fitted.read_text().replace('"mean": 6', '"mean": 9'))
    for words in (
        ("predict", "run", "rows.csv"),
        ("train", "resume=run", "trainer.max_epochs=3"),
        ("train", *table, "init_from=run"),
    ):
        assert "table.json is damaged" in refused(*words)
    shutil.rmtree("run/data")
    assert "cut.npz is damaged: it is missing" in refused("train", "resume=run", "trainer.max_epochs=3")


def test_every_byte_of_a_log_counts():
    log = metrics_file(Path("metrics.jsonl"))
    log.rewind(bool)
    written = [{"axis": "step", "step": step, "epoch": 0, "loss": 0.5} for step in (1, 2)]
    for line in written:
        log.append(line)
    log.close()
    sound, believed = log.path.read_bytes(), []
    for at in range(len(sound)):
        log.path.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        try:
            believed.append(list(read_metrics(log.path)))
        except Exception as error:
            assert "metrics.jsonl, line" in str(error)
    assert believed == [written]  # the last line break


def test_lines_count_only_in_their_order_though_a_rewind_repeats_some():
    log = metrics_file(Path("metrics.jsonl"))
    one, two, other, three, four = (
        {"axis": "step", "step": step, "epoch": 0, "loss": loss}
        for step, loss in ((1, 0.5), (2, 0.5), (2, 0.4), (3, 0.5), (4, 0.5))
    )
    for stretch in (one, two, three), (other, three, four):
        log.rewind(lambda line: line["step"] == 1)
        for line in stretch:
            log.append(line)
    log.close()
    assert list(log) == [one, other, three, four]
    sound = log.path.read_text().splitlines(keepends=True)
    for order in (0, 1, 1, 2, 3), (1, 0, 2, 3):
        log.path.write_text("".join(sound[at] for at in order))
        with pytest.raises(DamagedError, match=r"metrics\.jsonl, line"):
            list(log)


@pytest.mark.many_runs
def test_a_sound_file_of_another_run_is_not_believed():
    train("-m", *POINTS, "seed=0,1", "run_dir=sweep")
    first, second = jobs("sweep")
    last, score = Path("checkpoints/step_000000012"), command("evaluate", first).out
    for name in last, Path("run.json"):
        (first / name).rename("own")
        (shutil.copytree if name == last else shutil.copy)(second / name, first / name)
        for words in ("evaluate", first), ("export", first, "weights.pt"), ("train", f"resume={first}"):
            assert f"{first / 'run.json'} are from different runs" in refused(*words)
        assert "from different runs" in refused("train", *POINTS, "seed=0", f"run_dir={first}")
        assert "from different runs" in command("report", "sweep").out
        (first / name).rename(f"foreign_{name.name}")
        Path("own").rename(first / name)
    assert command("evaluate", first).out == score
    shutil.rmtree("sweep/.jobs")
    assert ".jobs/ is gone" in refused("report", "sweep")


@pytest.mark.many_runs
def test_nor_is_one_of_another_copy_or_another_step():
    train(*POINTS, "until=3", "run_dir=run")
    shutil.copytree("run", "early")
    shutil.copytree("run", "other")
    train("resume=run")
    train("resume=other", "trust=true", "optimizer.lr=0.5")
    last = "checkpoints/step_000000012"
    for source, name, told in (
        (f"other/{last}", last, "different copies of one"),
        ("early/run.json", "run.json", "different copies of one"),
        ("run/checkpoints/step_000000006", last, "holds the files of step 6"),
    ):
        shutil.copytree("run", "mixed")
        copy = shutil.copy if name == "run.json" else partial(shutil.copytree, dirs_exist_ok=True)
        copy(source, Path("mixed", name))
        assert told in refused("evaluate", "mixed", "--trust", "--checkpoint", "12")
        shutil.rmtree("mixed")


def test_without_its_copy_the_config_counts_only_if_it_is_unchanged():
    train(*POINTS, "seed=0", "run_dir=run")
    Path("run/.config.yaml").unlink()
    command("evaluate", "run")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("seed: 0", "seed: 5", 1))
    for words in ("verify", "run"), ("train", "resume=run", "trainer.max_epochs=3"):
        assert ".config.yaml is damaged: it is missing" in refused(*words)


def test_a_resume_says_what_has_become_of_the_metrics():
    train(*POINTS, "run_dir=run")
    path = Path("run/metrics.jsonl")
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-2]))
    assert "metrics.jsonl is shorter" in command("report", "run").err
    path.write_text(edited := path.read_text().replace('"step": 2,', '"step": 3,'))
    assert "line 2 is damaged" in train("resume=run", "trainer.max_epochs=3").err
    assert [one.read_text() for one in Path("run").glob("damaged_*")] == [edited]
    assert [line["step"] for line in lines("run")][:3] == [1, 3, 4]
    path.unlink()
    assert "metrics.jsonl is gone" in train("resume=run", "trainer.max_epochs=4").err


def test_an_older_run_opens_unchanged_and_gets_checksums_when_it_trains_on():
    shutil.copytree(ROOT / "tests/fixtures/format_2", "old")
    command("predict", "old/run", "old/table.csv")
    assert not Path("old/run/.checksums").exists()
    train("resume=old/run", "data.path=old/table.csv", "trainer.max_steps=8")
    for name, tool in ("data/table.json", "evaluate"), ("metrics.jsonl", "report"), ("run.json", "report"):
        flip(Path("old/run", name), random.Random(0))
        assert name in refused(tool, "old/run")


@pytest.mark.processes
def test_verify_beside_a_run_that_prunes_and_rolls_back_all_the_time():
    spiky = ("policy.spike.action=rollback", "policy.spike.factor=1", "policy.spike.max_rollbacks=9999")
    spiky += ("policy.spike.every=2", "policy.spike.lookback=1")
    often = ("checkpoint.every_steps=1", "checkpoint.keep_last=1", "trainer.max_epochs=100000")
    process = Process("train", *POINTS, *spiky, *often, "run_dir=run")
    try:
        wait_until(lambda: any(Path("run").glob("incidents/step_*")))
        for steps in (), ("--steps", 1), ("--steps", 1), ():
            assert "Verified" in command("verify", "run", *steps).out
        assert record("run")["status"] == "running"
    finally:
        process.kill()


def test_a_copy_of_a_live_run_is_sound_though_its_checksums_were_copied_first():
    train(*POINTS, "until=5", "run_dir=run")
    shutil.copytree("run/.checksums", "earlier")
    train(*POINTS, "run_dir=run")
    logged = lines("run")
    for name in "metrics.jsonl", "media.jsonl":
        shutil.copy(Path("earlier", name), "run/.checksums")
    assert not Path("earlier/run.json").exists()
    assert "damaged" not in train("resume=run", "trainer.max_epochs=3").err
    assert lines("run")[: len(logged)] == logged
    path = Path("run/metrics.jsonl")
    path.write_text(path.read_text().replace('"step": 9,', '"step": 8,'))
    assert "is damaged" in refused("report", "run")


def test_a_file_that_is_replaced_while_it_is_read_comes_whole(monkeypatch):
    path, opened = Path("run.json"), Path.open
    path.write_text("the longer one")

    def open_and_replace(self, *arguments):
        file = opened(self, *arguments)
        with open("next", "w") as following:
            following.write("short")
        os.replace("next", path)
        return file

    monkeypatch.setattr(Path, "open", open_and_replace)
    assert limits.read_limited(path, 100) == "the longer one"


@pytest.mark.processes
def test_after_new_code_the_tools_read_the_data_as_the_run_now_does():
    """As when a tokenizer's start token was added: the kept held-out rows must not be those of the old code."""
    source = "from steadytrain.data.table import Table\n\n\nclass Mine(Table):\n    def save(self, folder):\n"
    source += "        folder.mkdir()\n        super().save(folder)\n        (folder / 'reading.txt').write_text('old')\n"
    Path("mine.py").write_text(source)
    Process("train", *write_table("rows.csv"), "data._target_=mine.Mine", "run_dir=run").wait(0)
    Path("run/data/notes.txt").write_text("the user's")
    Path("mine.py").write_text(source.replace("'old'", "'newer'"))
    Process("train", "resume=run", "trainer.max_epochs=3").wait(0)
    assert Path("run/data/reading.txt").read_text() == "newer"
    Path("run/data/notes.txt").unlink()
    Process("evaluate", "run").wait(0)


@pytest.mark.many_runs
def test_what_is_gone_is_named_and_nothing_stands_in_for_it():
    train("-m", *POINTS, "seed=0,1", "run_dir=sweep")
    first, second = jobs("sweep")
    shutil.rmtree(first / "checkpoints/step_000000012")
    assert "step_000000012 is gone" in refused("evaluate", first)
    assert "step_000000012 is gone" in command("verify", first).err
    command("evaluate", first, "--checkpoint", 6)
    (second / "run.json").unlink()
    assert "run.json is missing" in refused("report", second)
    assert "run.json is missing" in command("report", "sweep").out
    train(f"resume={second}")
    second.rename("elsewhere")
    assert "its folder is gone" in command("report", "sweep").out
    Path("sweep/.jobs", f"{first.name}.json").unlink()
    assert f"{first.name}.json is gone" in command("report", "sweep").err
