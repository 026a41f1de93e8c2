"""`table`, `plot`, `results` and `evaluate` on a sweep, against numbers that are worked out here from the runs' files."""

import csv
import json
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from statistics import mean, stdev
from xml.etree import ElementTree

import pytest
import scipy.stats
from matplotlib.figure import Figure

import steadytrain
from helpers import OWN, POINTS, ROOT, command, fingerprint, lines, record, refused, train, values
from steadytrain.report import curves
from swept import jobs

TESTED = (*POINTS, "trainer.max_epochs=4", "+data.test={_target_:toys.Points,size:50,seed:2}")
RATES = ("0.02", "0.3", "1.5")
RECALL = "+metrics.recall={function:toys.recall,batch:{truth:target},output:{guess:prediction},kwargs:{label:0},mode:max}"

pytestmark = pytest.mark.many_runs


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("paper")):
        train("-m", *TESTED, f"optimizer.lr={','.join(RATES)}", "seed=0,1,2", "run_dir=sweep")
    return folder / "sweep"


def table(*words):
    return list(csv.DictReader(command("table", *words, "--format", "csv").out.splitlines()))


def scores(run):
    best = min(lines(run, "epoch"), key=lambda line: line["val/loss"])
    return best | {tag: value for tag, value in record(run)["metrics"].items() if tag.startswith("test/")}


def of_rate(sweep, rate, tag):
    return [scores(job)[tag] for job in jobs(sweep, f"optimizer.lr={rate}")]


def test_every_number_of_the_table(sweep):
    assert any(scores(job)["step"] < 24 for job in jobs(sweep))
    tags = [
        f"{split}/{name}" for split in ("val", "test") for name in ("loss", "accuracy", "macro_f1", "mcc")
    ]
    for given in [sweep], jobs(sweep):
        rows = table(*given, "--baseline", "optimizer.lr=2e-2")
        assert [(row.pop("optimizer.lr"), row.pop("count")) for row in rows] == [
            (rate, "3") for rate in RATES
        ]
        for rate, row in zip(RATES, rows, strict=True):
            expected = {}
            for tag in tags:
                own, base = of_rate(sweep, rate, tag), of_rate(sweep, "0.02", tag)
                expected |= {tag: mean(own), f"{tag}/std": stdev(own)}
                if rate != "0.02":
                    low, high = scipy.stats.ttest_rel(own, base).confidence_interval()
                    ends = {"difference": mean(own) - mean(base), "ci_low": low, "ci_high": high, "pairs": 3}
                    expected |= {f"{tag}/{end}": value for end, value in ends.items()}
            assert {name: float(cell) for name, cell in row.items() if cell} == pytest.approx(
                expected, rel=1e-9
            )


def test_the_best_of_each_column_is_bold_in_its_own_direction(sweep):
    tags = {"val/loss": min, "test/macro_f1": max, "time/epoch": None}
    words = [word for tag in tags for word in ("--metric", tag)]
    _, _, *rows = (
        line.split(" | ")
        for line in command("table", sweep, *words, "--format", "markdown").out.splitlines()[:5]
    )
    for column, (tag, pick) in enumerate(tags.items(), 2):
        means = [mean(of_rate(sweep, rate, tag)) for rate in RATES]
        assert [row[column].startswith("**") for row in rows] == [
            bool(pick) and one == pick(means) for one in means
        ]
    assert command("table", sweep, "--format", "latex").out.count(r"\textbf") == 2


def test_results_go_into_pandas(sweep):
    import pandas

    frame = pandas.DataFrame(steadytrain.results(sweep.parent))
    assert sorted(frame["path"]) == list(map(str, jobs(sweep))) and set(frame["status"]) == {"completed"}
    for tag in "val/accuracy", "test/loss":
        expected = {float(rate): mean(of_rate(sweep, rate, tag)) for rate in RATES}
        assert frame.groupby("optimizer.lr")[tag].mean().to_dict() == pytest.approx(expected)
    assert list(frame["best_step"]) == [scores(path)["step"] for path in frame["path"]]


def test_a_later_metric_reaches_the_table_as_if_it_had_been_logged(sweep):
    shutil.copytree(sweep, "sweep")
    assert "steadytrain evaluate" in refused("table", "sweep", "--metric", "test/recall")
    logs = [Path(job, "metrics.jsonl").read_bytes() for job in jobs("sweep")]
    for split in "valid", "test":
        printed = command("evaluate", "sweep", "--split", split, RECALL).out.splitlines()
    assert [json.loads(line)["path"] for line in printed] == [str(job.absolute()) for job in jobs("sweep")]
    assert logs == [Path(job, "metrics.jsonl").read_bytes() for job in jobs("sweep")]
    train("-m", *TESTED, RECALL, "optimizer.lr=1.5", "seed=0,1,2", "run_dir=logged")
    for tag in "val/recall", "test/recall":
        assert float(table("sweep")[2][tag]) == pytest.approx(mean(of_rate("logged", "1.5", tag)))
    assert "test/recall" in command("table", "sweep").out.splitlines()[0]

    before = fingerprint("logged")
    command("evaluate", "logged", "--split", "test")
    assert "another name" in refused("evaluate", "logged", RECALL.replace("label:0", "label:1"))
    assert "only new metrics" in refused("evaluate", "logged", "optimizer.lr=1")
    assert fingerprint("logged") == before

    command("evaluate", jobs("sweep", "optimizer.lr=0.3")[0], RECALL.replace("label:0", "label:2"))
    assert [bool(row["val/recall"]) for row in table("sweep")] == [True, False, True]

    for path in jobs("sweep")[0].glob("checkpoints/*/shared.pt"):
        path.unlink()
    assert (
        len(command("evaluate", "sweep", RECALL.replace("label:0", "label:1"), expect=1).out.splitlines())
        == 8
    )
    assert [row["test/recall"] for row in table("sweep", "--metric", "test/recall")] == ["", "", ""]


def test_the_figure_draws_the_mean_and_the_range(sweep, monkeypatch):
    drawn, savefig = [], Figure.savefig
    monkeypatch.setattr(
        Figure,
        "savefig",
        lambda figure, *more, **named: drawn.append(figure) or savefig(figure, *more, **named),
    )
    monkeypatch.setattr(curves, "_BYTES_PER_PROCESS", 1)
    for name in "a.svg", "b.svg", "c.pdf":
        said = command("plot", sweep, "--tag", "val/accuracy", "--output", name, "--ylabel", "$a_1$ & <b>")
    assert said.err == "" and Path("a.svg").read_bytes() == Path("b.svg").read_bytes()
    assert b"/Type3" not in Path("c.pdf").read_bytes() and b"/Image " not in Path(
        "c.pdf"
    ).read_bytes().replace(b"/ImageB", b"")
    texts = {text.text for text in ElementTree.parse("a.svg").findall(".//{*}text")}
    assert texts >= {"step", "$a_1$ & <b>", *(f"optimizer.lr={rate}" for rate in RATES)}

    (axes,), (legend,) = drawn[0].axes, drawn[0].legends
    assert drawn[0].get_figwidth() == 3.25
    for line, band in zip(axes.lines, axes.collections, strict=True):
        (label,) = (
            text
            for text, key in zip(legend.texts, legend.legend_handles, strict=True)
            if key.get_color() == line.get_color()
        )
        by_step = list(
            zip(*(values(job, "val/accuracy") for job in jobs(sweep, label.get_text())), strict=True)
        )
        assert list(line.get_xdata()) == [6, 12, 18, 24] and line.get_ydata() == pytest.approx(
            list(map(mean, by_step))
        )
        corners = {
            (step, pick(there))
            for step, there in zip((6, 12, 18, 24), by_step, strict=True)
            for pick in (min, max)
        }
        assert set(map(tuple, band.get_paths()[0].vertices)) == corners


def test_mistakes_are_refused_with_the_way_out(sweep):
    assert "Did you mean 'val/loss'" in refused("table", sweep, "--metric", "val/los")
    assert "KEY=VALUE" in refused("table", sweep, "--baseline", "0.3")
    assert "no setting has optimizer.lr=7" in refused("table", sweep, "--baseline", "optimizer.lr=7")
    assert "--baseline optimizer=sgd --baseline optimizer.lr=0.02" in refused(
        "table", sweep, "--baseline", "optimizer=sgd"
    )
    assert "has no curve" in refused("plot", sweep, "--tag", "test/loss", "--output", "a.pdf")
    assert ".pdf, .svg or .png" in refused("plot", sweep, "--tag", "val/loss", "--output", "a.jpg")
    assert "keeps for itself" in refused(
        "plot", sweep, "--tag", "val/loss", "--output", jobs(sweep)[0] / "plots/a.png"
    )
    assert not list(Path().iterdir())


def test_only_repeats_are_averaged_and_only_like_is_compared(monkeypatch):
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    own = (*POINTS, "data.train._target_=edited_points.Mine", "data.train.seed=${seed}")
    for name, comment in ("before", ""), ("after", "\nLATER = 1"):
        Path("edited_points.py").write_text(f"import toys\nclass Mine(toys.Points): ...{comment}")
        monkeypatch.delitem(sys.modules, "edited_points", raising=False)
        train(*own, f"seed={len(name)}", f"run_dir=runs/{name}")
    train(*own, "seed=7", "trainer.log_every=3", "run_dir=runs/quieter")
    shutil.copytree("runs/after", "runs/copy")
    train(*own, "optimizer.lr=1e30", "trainer.clip_norm=null", "run_dir=runs/wild", expect=3)
    shutil.copytree(ROOT / "tests/fixtures/format_2/run", "runs/old")
    rows = {(row["version"], row["count"], row["lost"]): row["val/loss"] for row in table("runs")}
    best = {name: record(f"runs/{name}")["best"]["value"] for name in ("before", "after", "quieter", "old")}
    assert {key: cell and float(cell) for key, cell in rows.items()} == {
        ("1", "1", "0"): best["before"],
        ("2", "2", "0"): pytest.approx(mean([best["after"], best["quieter"]])),
        ("", "0", "1"): "",
        ("", "1", "0"): best["old"],
    }
    said = command("table", "runs").out
    assert said.count(" *") == 1 and "edited_points.py" in said and "count once: after; copy" in said


def test_the_scores_of_an_edited_model_stay_out_of_the_table(monkeypatch):
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    source = "from torch import nn\nclass Net(nn.Linear):\n    def forward(self, x): return super().forward(x) * {}\n"
    Path("edited_net.py").write_text(source.format(1))
    run = *OWN, "model._target_=edited_net.Net", "+model.in_features=4", "+model.out_features=3"
    train(*run, "run_dir=run")
    train(*run, "trainer.validation_batches=1", "run_dir=partly_validated")
    for factor, is_kept in (2, False), ("(3 - 2)", True):
        Path("edited_net.py").write_text(source.format(factor))
        del sys.modules["edited_net"]
        command("evaluate", "run", RECALL)
        assert ("val/recall" in table("run")[0]) == is_kept
    # Its logged loss is of one batch, and so cannot show that the edit is harmless.
    assert "no val/loss can show" in command("evaluate", "partly_validated", RECALL).err
    assert "val/recall" not in table("partly_validated")[0]
