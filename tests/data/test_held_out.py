"""No row that is scored has been trained on: nor a copy of it, nor one of its group, nor one from after it."""

import csv
import json
import re
import shlex
import shutil
from collections import Counter
from datetime import date, timedelta
from pathlib import Path

import datasets
import numpy as np
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

import ordinary
import steadytrain
from helpers import COMMON, ROOT, assert_same_run, command, drop_checksums, refused, train, values
from steadytrain.contracts import Shard
from steadytrain.data import Datasets
from steadytrain.data.images import ImageFolder
from steadytrain.data.table import Table
from steadytrain.errors import UsageError
from steadytrain.hardware.processes import Processes
from steadytrain.hardware.randomness import seed_everything
from steadytrain.launch.saved_run import SavedRun
from steadytrain.launch.splits import settle_splits

TABLE = ("data=table", "data.path=rows.csv", "data.target=y", "trainer.max_epochs=1", *COMMON)


def write(header, rows, path="rows.csv", **dialect):
    with open(path, "w", newline="") as file:
        csv.writer(file, **dialect).writerows([header.split(), *rows])
    return rows


def plain(count, seed=0):
    random = np.random.default_rng(seed)
    return [
        (*random.normal(size=2).round(4).tolist(), "ab"[int(random.random() < 0.3)]) for _ in range(count)
    ]


def patients(name="P{:03}".format, count=40):
    """Eight rows for each, alike, with a label that is a coin flip."""
    random = np.random.default_rng(0)
    people = [(name(at), random.normal(size=6), "ab"[random.integers(2)]) for at in range(count)]
    return [(who, *(x + 0.05 * random.normal(size=6)).round(4), y) for who, x, y in people for _ in range(8)]


def days(count=120):
    random = np.random.default_rng(0)
    walk = random.normal(size=count).cumsum().round(3)
    return [(date(2024, 1, 1) + timedelta(at), random.random(), y) for at, y in enumerate(walk)]


def sides(data):
    """The indices of the training rows and of the held-out ones, as the streams give them."""
    data.prepare()
    passes = (data.stream(split, 0, Shard()).one_pass() for split in ("train", "valid"))
    return [sorted(index for batch in batches for index in batch.samples) for batches in passes]


def cut(header, rows, **settings):
    write(header, rows)
    return [[rows[at] for at in side] for side in sides(Table(path="rows.csv", target="y", **settings))]


def held_out_by(run):
    return {
        (float(row["x"]), float(row["z"]))
        for row in pyarrow.parquet.read_table(f"{run}/data/valid.parquet").to_pylist()
    }


# By content


@pytest.mark.parametrize("settings", [{}, {"folds": 5, "fold": 3}])
def test_a_row_keeps_its_side_when_the_file_grows_or_is_reordered(settings):
    rows = plain(6000)
    _, held_out = cut("x z y", rows[:5000], **settings)
    assert len(held_out) == pytest.approx(1000, rel=0.1)
    _, grown = cut("x z y", rows[::-1], **settings)
    assert set(grown) & set(rows[:5000]) == set(held_out)
    assert len(set(cut("x z y", rows[:5000], split_seed=1, **settings)[1]) & set(held_out)) < 300


def test_small_tables_get_their_share_of_each_class_and_few_rows_ever_move():
    moved = []
    for seed in range(30):
        rows = plain(130, seed) + [(at, at, "rare") for at in range(5)]
        _, held_out = cut("x z y", rows[10:], split_seed=seed)
        shares = {label: count / 5 for label, count in Counter(row[2] for row in rows[10:]).items()}
        for label, count in Counter(row[2] for row in held_out).items():
            assert abs(count - shares.pop(label)) < 1 + 0.2 * sum(row[2] == label for row in rows) / 5
        assert not shares
        moved.append(len(set(held_out) ^ (set(cut("x z y", rows, split_seed=seed)[1]) - set(rows[:10]))))
    assert np.mean(moved) < 1


def test_copies_stay_together_whatever_their_number_or_their_note():
    rows = [(at, f"note {at % 7}", *row) for at, row in enumerate(plain(100) * 3)]
    trained, held_out = cut("id note x z y", rows, ignore="note")
    assert len(held_out) > 40 and not {row[2:] for row in trained} & {row[2:] for row in held_out}
    tensors = TensorDataset(torch.randn(50, 40).repeat(3, 1), torch.arange(150) % 2)
    for dataset in tensors, Subset(tensors, range(150)):
        trained, held_out = sides(Datasets(train=dataset, valid_fraction=0.2))
        assert len(held_out) > 20 and not {at % 50 for at in trained} & {at % 50 for at in held_out}


def test_samples_that_share_only_a_name_are_no_copies():
    samples = [{"town": f"town {at % 50}", "a": at / 3, "b": at / 7, "label": at % 2} for at in range(100)]
    trained, held_out = sides(Datasets(train=samples, valid_fraction=0.2))
    assert {at % 50 for at in trained} & {at % 50 for at in held_out}


def test_rows_that_repeat_by_chance_are_held_out_one_by_one():
    random = np.random.default_rng(0)
    rows = [tuple("ab"[bit] for bit in random.integers(2, size=4)) for _ in range(1000)]
    trained, held_out = cut("p q r y", rows)
    assert set(trained) == set(held_out) and len(held_out) == pytest.approx(200, rel=0.2)


def test_the_cut_depends_on_neither_the_files_spelling_nor_the_choice_of_features():
    rows = plain(200, seed=1)
    _, held_out = cut("x z y", rows)
    assert cut("x z y", rows, features="x")[1] == held_out
    assert [row[:3] for row in cut("x z y empty", [(*row, "") for row in rows])[1]] == held_out
    write(
        "y Z x",
        [(y.upper(), f"{z:.6f}".replace(".", ","), str(x).replace(".", ",")) for x, z, y in rows],
        delimiter=";",
    )
    assert [rows[at] for at in sides(Table(path="rows.csv", target="y"))[1]] == held_out


# Groups and time


@pytest.mark.parametrize(
    ("column", "name"),
    [
        ("patient_id", "P{:03}".format),
        ("SubjectID", int),
        ("who", "S{:02}".format),
        ("who", lambda at: "ab"[at % 2] * (3 + at)),
        ("k", int),
    ],
)
def test_a_column_of_people_is_refused_with_choices_that_work(column, name):
    write(f"{column} a b c d e f y", patients(name))
    choices = re.findall(r"^  (\S+)", refused("train", *TABLE), re.M)
    assert choices == [f"data.group={column}", "data.group=false"]


def test_serial_numbers_are_asked_about_whatever_the_target():
    with pytest.raises(UsageError, match=r"data\.group=code"):
        cut("code x z y", [(f"K{at % 50:03}", *row) for at, row in enumerate(plain(300))])


@pytest.mark.many_runs
def test_with_its_groups_a_coin_flip_scores_as_chance():
    write("patient_id a b c d e f y", patients(count=150))
    assert "data.group=patient_id" in refused("check", *TABLE)
    for choice in "patient_id", "false":
        train(*TABLE, f"data.group={choice}", "trainer.max_epochs=6", f"run_dir={choice}")
    assert values("patient_id", "val/accuracy")[-1] < 0.7 and values("false", "val/accuracy")[-1] > 0.8
    assert "patient_id" not in Path("patient_id/data/table.json").read_text()


def test_ordinary_columns_that_repeat_are_not_asked_about():
    random = np.random.default_rng(0)
    rows = [
        (age := random.integers(18, 80), f"land {random.integers(26)}", random.integers(3),
         date(2020, 1, 1) + timedelta(int(random.integers(900))), random.integers(24), "ab"[int(age > 40)])
        for _ in range(600)
    ]  # fmt: skip
    assert cut("customer_age country class_id joined hour y", rows)[1]
    assert cut("customer_age country class_id joined hour y", sorted(rows, key=lambda row: row[4]))[1]


@pytest.mark.corpora
@pytest.mark.parametrize(
    ("file", "target"), [("housing/train.csv.gz", "ocean_proximity"), ("penguins/penguins.csv", "species")]
)
def test_nor_are_those_of_real_tables(corpora, file, target):
    assert sides(Table(path=str(corpora / file), target=target))[1]


@pytest.mark.parametrize("sizes", [(300, 90, 60, 25, 15, 10), (120, 100, 90, 80, 60, 30, 12, 8)])
def test_a_fraction_of_unequal_groups_is_counted_in_rows(sizes):
    dataset = TensorDataset(torch.randn(500, 2))
    dataset.site = np.repeat(np.arange(len(sizes)), sizes)
    for seed in range(10):
        held_out = sides(Datasets(train=dataset, valid_fraction=0.2, group="site", split_seed=seed))[1]
        assert 80 <= len(held_out) <= 140


def test_folds_keep_groups_whole_and_hold_each_out_once():
    folds = [cut("who a b c d e f y", patients(), group="who", folds=4, fold=fold) for fold in range(4)]
    assert sorted(row for _, held_out in folds for row in held_out) == sorted(patients())
    for trained, held_out in folds:
        assert not {row[0] for row in trained} & {row[0] for row in held_out}
        assert {row[-1] for row in held_out} == {"a", "b"} and 56 <= len(held_out) <= 104


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1), "shuffled"])
def test_a_series_is_refused_until_the_user_says_and_then_cut_in_time(order):
    rows = sorted(days(), key=lambda row: row[1]) if order == "shuffled" else days()[order]
    with pytest.raises(UsageError, match=r"(?s)data.time=day .*data.time=false"):
        cut("day x y", rows, target_kind="number")
    assert sorted(cut("day x y", rows, target_kind="number", time="day")[1]) == days()[96:]
    assert min(cut("day x y", rows, target_kind="number", time=False)[1]) < days()[30]
    for fold in range(3):
        found = cut("day x y", rows, target_kind="number", time="day", folds=3, fold=fold)
        assert list(map(sorted, found)) == [days()[: 30 * fold + 30], days()[30 * fold + 30 : 30 * fold + 60]]


@pytest.mark.parametrize(
    ("header", "time"),
    [
        ("Month", lambda at: [f"{2000 + at // 12}-{at % 12 + 1:02}"]),
        ("Month", lambda at: [date(2000 + at // 12, at % 12 + 1, 1).strftime("%b %Y")]),
        ("q", lambda at: [f"{1960 + at // 4}Q{at % 4 + 1}"]),
        ("Year Month", lambda at: [2000 + at // 12, at % 12 + 1]),
        ("Time(s)", lambda at: [at / 2]),
    ],
)
def test_other_spellings_of_time(header, time):
    rows = [(*time(at), x, y) for at, (_, x, y) in enumerate(days())]
    with pytest.raises(UsageError, match=r"data\.time="):
        cut(f"{header} x y", rows, target_kind="number")
    assert cut(f"{header} x y", rows, target_kind="number", time=header.split()[0])[1] == rows[96:]


def test_a_panel_is_asked_about_its_years():
    rows = [(f"land {'abcdefghij'[at // 15]}", 2000 + at % 15, *row) for at, row in enumerate(plain(150))]
    with pytest.raises(UsageError, match=r"data\.time=year"):
        cut("country year x z y", rows)


def test_a_table_of_nothing_but_dates_is_a_forecast():
    rows = [(day, y) for day, _, y in days()]
    assert cut("day y", rows, target_kind="number")[1] == rows[96:]


def test_groups_and_time_hold_together():
    rows = [(f"P{at // 4}", at // 4 + 3 * (at % 4), *row) for at, row in enumerate(plain(200))]
    trained, held_out = cut("who day x z y", rows, group="who", time="day")
    assert max(row[1] for row in trained) < min(row[1] for row in held_out) and len(held_out) == 40
    assert not {row[0] for row in trained} & {row[0] for row in held_out}


def test_advice_for_an_odd_name_works_in_a_shell_and_a_row_without_a_time_is_named():
    rows = [(day, *rest) for day, *rest in days()]
    write("día(1) x y", rows)
    choice = shlex.split(re.findall(r"^  (\S+)", refused("train", *TABLE, "task=regression"), re.M)[0])
    train(*TABLE, "task=regression", *choice)
    write("día(1) x y", [*rows, ("", 1, 1)])
    assert "line 122" in refused("train", *TABLE, "task=regression", *choice)


def test_a_dataset_names_its_groups_and_times_in_an_attribute_a_field_or_a_column():
    fields = [
        {"x": [at / 9, 1.0], "label": at % 2, "who": f"P{at % 20}", "when": f"2024-{at // 10 + 1}-01"}
        for at in range(100)
    ]
    tensors = TensorDataset(torch.randn(100, 2), torch.arange(100) % 2)
    tensors.who, tensors.when = torch.arange(100) % 20, np.arange(100) // 10
    for dataset in (
        fields,
        tensors,
        Subset(tensors, range(100)),
        ConcatDataset([fields[:9], fields[9:]]),
        datasets.Dataset.from_list(fields),
    ):
        trained, held_out = sides(Datasets(train=dataset, valid_fraction=0.2, group="who"))
        assert len(held_out) == 20 and not {at % 20 for at in trained} & {at % 20 for at in held_out}
        assert sides(Datasets(train=dataset, valid_fraction=0.2, time="when"))[1] == list(range(80, 100))


def draw(names):
    for name in names:
        Path("pictures", name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(list(name.encode())).integers(256, size=(8, 8), dtype=np.uint8)
        Image.fromarray(pixels).save(Path("pictures", name))


def test_images_are_grouped_and_timed_by_their_names():
    draw(f"{'ab'[who % 2]}/p{who}_day{day}.png" for who in range(10) for day in range(8, 13))

    def held_out(**settings):
        rows = sides(data := ImageFolder(path="pictures", **settings))[1]
        return [re.findall(r"\d+", data._paths["train"][row].name) for row in rows]

    assert list(Counter(who for who, _ in held_out(group="^[^_]+")).values()) == [5, 5]
    assert [day for _, day in held_out(time=r"day(\d+)")] == ["12"] * 10
    with pytest.raises(UsageError, match=r"matches nothing in a/p0_day8.png"):
        held_out(group="patient")


# Across runs


@pytest.mark.many_runs
def test_init_from_holds_out_no_row_that_any_earlier_run_has_trained_on():
    rows, trained = plain(200), set()
    for at, size in enumerate((40, 60, 130, 200)):
        write("x z y", sorted(rows[:size]))
        train(*TABLE, f"run_dir=run{at}", *([f"init_from=run{at - 1}"] if at else ["data.split_seed=7"]))
        held_out = held_out_by(f"run{at}")
        assert held_out >= held_out_by(f"run{max(0, at - 1)}") and not held_out & trained
        assert len(held_out) == pytest.approx(size / 5, rel=0.35)
        trained |= {row[:2] for row in rows[:size]} - held_out


def test_init_from_knows_rows_that_were_corrected_or_gained_a_column():
    rows = write("x z y", plain(100))
    train(*TABLE, "run_dir=first")
    write("x z y", [(x, round(z + 1, 4), y) for x, z, y in rows])
    train(*TABLE, "init_from=first", "run_dir=corrected")
    write("x z y extra", [(*row, at % 3) for at, row in enumerate(rows[::-1])])
    train(*TABLE, "init_from=first", "data.ignore=extra", "run_dir=wider")
    first, *others = ({x for x, _ in held_out_by(run)} for run in ("first", "corrected", "wider"))
    assert others == [first, first]


def test_init_from_takes_no_row_for_new_while_a_trained_one_is_missing():
    rows = write("x z y", plain(300))
    train(*TABLE, "run_dir=first")
    write("x z y", sorted((x, z if at % 5 else 0, y) for at, (x, z, y) in enumerate(rows + plain(40, 1))))
    train(*TABLE, "init_from=first", "run_dir=edited")
    assert held_out_by("edited") <= held_out_by("first")
    write("x z y", sorted((round(x, 2), round(z, 2), y) for x, z, y in rows))
    assert "has trained on" in refused("train", *TABLE, "init_from=first")


@pytest.mark.many_runs
def test_init_from_refuses_another_cut_of_the_same_rows_and_takes_other_rows():
    write("x z y", plain(100))
    train(*TABLE, "data.folds=4", "run_dir=first")
    train(*TABLE, "data.valid_fraction=0", "checkpoint.metric=train/loss", "run_dir=all")
    assert "with data.folds=4 data.fold=0;" in refused(
        "train", *TABLE, "init_from=first", "data.folds=4", "data.fold=1"
    )
    train(*TABLE, "run_dir=usual")
    advice = re.search(
        "cut as it did, with (.*?);",
        refused("train", *TABLE, "init_from=usual", "data.folds=4", "data.fold=2"),
    )
    train(*TABLE, "init_from=usual", *advice[1].split())
    assert "has trained on" in refused("train", *TABLE, "init_from=all")
    train(*TABLE, "init_from=all", "data.allow_overlap=true")
    write("x z y", plain(100, seed=1))
    train(*TABLE, "init_from=first", "data.folds=4", "data.fold=1")


@pytest.mark.many_runs
def test_init_from_knows_images_and_datasets_too():
    images = ("data=image_folder", "data.path=pictures", "model.stages=1", "trainer.max_epochs=1", *COMMON)
    draw(f"{'ab'[at % 2]}/{at}.png" for at in range(20))
    train(*images, "data.split_seed=3", "run_dir=first")
    draw(f"{'ab'[at % 2]}/{at}.png" for at in range(20, 30))
    train(*images, "init_from=first", "run_dir=second")
    before, after = (set(json.loads(Path(run, "data/valid.json").read_text())) for run in ("first", "second"))
    assert {name for name in after if int(name[2:-4]) < 20} == before

    x, y, settings = (
        torch.randn(80, 2),
        torch.arange(80) % 2,
        ("data.valid_fraction=0.25", "trainer.max_epochs=1", *COMMON),
    )
    steadytrain.fit(*settings, "data.split_seed=3", "run_dir=small", train=(x[:60], y[:60]))
    steadytrain.fit(*settings, "init_from=small", "run_dir=grown", train=(x.flip(0), y.flip(0)))
    steadytrain.fit(*settings, "init_from=small", "run_dir=scaled", train=(2 * x, y))
    small, grown, scaled = (np.load(f"{run}/data/cut.npz")["sides"] for run in ("small", "grown", "scaled"))
    assert small.tolist() == grown[::-1][:60].tolist() == scaled[:60].tolist()
    steadytrain.fit(*settings[1:], "checkpoint.metric=train/loss", "run_dir=uncut", train=(x[:60], y[:60]))
    with pytest.raises(UsageError, match="has trained on"):
        steadytrain.fit(*settings, "init_from=uncut", train=(x, y))


def test_init_from_takes_another_dataset_of_the_same_class():
    run = ("data=dataset", "model.output_size=3", "trainer.max_epochs=1", *COMMON)
    points = "+data.train={{_target_:toys.Points,size:{},seed:{}}}".format
    train(*run, points(90, 0), "checkpoint.metric=train/loss", "run_dir=first")
    train(*run, points(60, 1), "init_from=first", "data.valid_fraction=0.2")
    assert "has trained on" in refused("train", *run, points(90, 0), "init_from=first", "data.folds=3")


@pytest.mark.many_runs
def test_a_branch_keeps_the_cut_that_its_parent_inherited():
    write("x z y", plain(100))
    train(*TABLE, "data.split_seed=5", "run_dir=first")
    train(*TABLE, "init_from=first", "trainer.max_epochs=2", "run_dir=parent")
    shutil.rmtree("first/data")
    train("branch=parent@3", "run_dir=branch")
    assert_same_run("parent", "branch")
    assert (
        json.loads(command("evaluate", "branch", "--checkpoint", "last").out)["val/loss"]
        == values("parent", "val/loss")[-1]
    )


@pytest.mark.parametrize("added", [0, 20])
def test_init_from_a_run_in_format_2_holds_out_only_what_that_did(added):
    shutil.copytree(ROOT / "tests/fixtures/format_2", "old")
    drop_checksums("old/run")
    header, *lines = Path("old/table.csv").read_text().splitlines()
    more = [f"{float(line.split(',')[0]) + 0.001},{line.partition(',')[2]}" for line in lines[:added]]
    Path("rows.csv").write_text("\n".join([header, *more, *lines]) + "\n") if added else shutil.copy(
        "old/table.csv", "rows.csv"
    )
    model = [
        f"model.{key}={value}"
        for key, value in steadytrain.load("old/run", trust=True).config.model.items()
        if key in ("hidden_size", "layers")
    ]
    train(*TABLE, "data.target=kind", "model=mlp", *model, "init_from=old/run", "trust=true", "run_dir=new")
    old, new = (
        pyarrow.parquet.read_table(f"{run}/data/valid.parquet").drop(["row in source"])
        for run in ("old/run", "new")
    )
    assert old.to_pylist() == new.to_pylist()


# Datasets that cut their own table


def splits_of(by, noise=0):
    nodes = (
        f"+data.{split}={{_target_:ordinary.Cut,part:{at},by:{by},noise:{noise}}}"
        for at, split in enumerate(("train", "valid", "test"))
    )
    return "data=dataset", *nodes, "model.output_size=3", "trainer.max_epochs=1", *COMMON


@pytest.mark.parametrize(
    ("by", "noise"),
    [("random_split", 0), ("numpy", 0), ("oversampled", 0), ("randperm", 0.1), ("oversampled", 0.1)],
)
def test_splits_that_cut_one_table_get_the_same_cut(by, noise):
    run = steadytrain.fit(*splits_of(by, noise))
    data = SavedRun(run.path).data
    assert sorted(
        row for split in (data.train, data.valid, data.test) for row in set(map(int, split.rows))
    ) == list(range(60))
    assert run.metrics["val/loss"] == run.evaluate()["val/loss"]


def test_copies_that_each_split_has_scaled_by_itself_are_seen():
    def splits(seeded):
        nodes = (
            f"+data.{split}={{_target_:ordinary.Scaled,part:{at},own_seed:{seeded}}}"
            for at, split in enumerate(("train", "valid"))
        )
        return "data=dataset", *nodes, "debug=quick", *COMMON

    data = SavedRun(steadytrain.fit(*splits(False)).path).data
    assert sorted([*data.train.rows, *data.valid.rows]) == list(range(400))
    assert "are also in data.train" in refused("train", *splits(True))


def test_samples_that_are_objects_get_the_same_cut():
    node = {split: {"_target_": "ordinary.Graphs", "part": at} for at, split in enumerate(("train", "valid"))}
    seed_everything(0)
    data = Datasets(train=ordinary.Graphs(0), valid=ordinary.Graphs(1))
    settle_splits(data, {"data": node, "seed": 0, "task": {}}, Processes(), None, False, refuses=True)
    assert sorted(data.train.part.indices + data.valid.part.indices) == list(range(60))


@pytest.mark.parametrize("by", ["oversampled first", "a seed each"])
def test_a_cut_that_no_seed_mends_is_refused(by):
    assert "of the samples of data.valid are also in data.train" in refused("train", *splits_of(by))
    train(*splits_of(by), "data.allow_overlap=true")


def test_given_splits_run_unless_they_are_two_cuts_of_one_table():
    x, y, settings = torch.randn(200, 3), torch.arange(200) % 2, ("debug=quick", *COMMON)
    for start in 145, 0:
        steadytrain.fit(*settings, train=(x[:150], y[:150]), valid=(x[start:][:55], y[start:][:55]))
    with pytest.raises(UsageError, match="About 50%"):
        steadytrain.fit(*settings, train=(x[:150], y[:150]), valid=(x[100:], y[100:]))


@pytest.mark.parametrize(("size", "kind"), [(64, "MadeUp"), (32, "MadeUp"), (64, "Bits")])
def test_splits_that_make_up_their_data_still_draw_one_after_another(size, kind):
    splits = (
        f"+data.train={{_target_:ordinary.{kind},size:64}}",
        f"+data.valid={{_target_:ordinary.{kind},size:{size}}}",
    )
    train("data=dataset", *splits, "trainer.max_epochs=1", "policy.memory=null", "run_dir=run")
    torch.manual_seed(0)
    _, expected = getattr(ordinary, kind)(64), getattr(ordinary, kind)(size)
    assert SavedRun("run").data.valid.tensors[0].equal(expected.tensors[0])


# Augmentation


class Erased(Dataset):
    """Each row's class is written in it. Training wipes some rows, with a generator of the dataset's own."""

    def __init__(self, share):
        self.targets, self.share, self.random = torch.arange(300) % 3, share, np.random.default_rng(0)

    def __len__(self):
        return 300

    def __getitem__(self, index):
        return torch.eye(3)[self.targets[index]] * (self.random.random() >= self.share), self.targets[index]


@pytest.mark.many_runs
def test_held_out_rows_are_read_without_augmentation():
    def accuracy(*overrides, **datasets):
        model = torch.nn.Linear(3, 3, bias=False)
        model.weight.data = torch.eye(3)
        run = steadytrain.fit(
            "data.valid_fraction=0.2", "trainer.max_epochs=1", *COMMON, *overrides, model=model, **datasets
        )
        assert (
            steadytrain.load(run.path, model=model, **datasets).evaluate()["val/loss"]
            == run.metrics["val/loss"]
        )
        with pytest.raises(UsageError, match="train="):
            steadytrain.load(run.path, model=model).evaluate()
        return run.metrics["val/accuracy"]

    with pytest.raises(UsageError, match=r"data\.held_out"):
        accuracy(train=Erased(0.1))
    assert accuracy(train=Erased(0.5), held_out=Erased(0)) == accuracy(train=Erased(0)) == 1
    assert accuracy("data.held_out=train", train=Erased(0.5)) < 0.9
