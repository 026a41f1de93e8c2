"""Each control of the page, in Chromium with the network off."""

import csv
import math
import shlex
from collections import OrderedDict
from itertools import pairwise
from pathlib import Path
from statistics import mean, pstdev
from xml.etree import ElementTree

import pytest
from torch import nn

from browsing import CHROMIUM, open_page
from helpers import OWN, POINTS, command, doc_blocks, lines, record, train, values, write_table
from swept import jobs

pytestmark = [
    pytest.mark.browser,
    pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH, or in CHROMIUM"),
]

MARKUP = "<a href=https://example.com>x</a></script><img src=x>"


def named(traces, name):
    (trace,) = (one for one in traces if one.get("name") == name)
    return [[value for value in trace[axis] if value is not None] for axis in "xy"]


def lines_of(page, title):
    return [one for one in page.traces(title) if "lines" in one["mode"] and "hovertemplate" in one]


def test_one_run():
    gallery = ("+policy.gallery._target_=watchers.Gallery", "trainer.max_epochs=8")
    train(*POINTS, *gallery, "until=9", "run_dir=parent")
    train("branch=parent@5", "until=20", "run_dir=run")
    train("resume=run")
    command("report", "run")
    losses = values("run", "train/loss_step")
    with open_page("run/report.html") as page:
        assert named(page.traces("Loss"), "train/loss_step") == [
            list(range(1, 49)),
            pytest.approx(losses, 1e-5),
        ]
        assert f"step 15logged: {losses[14]:.6g}" in page.hover("Loss", 15, losses[14])
        assert [named(page.traces("Loss"), kind)[0] for kind in ("branch", "resume")] == [[5], [20]]

        page.zoom("Loss")
        low, high = zoomed = page.axis("Loss", "x")["range"]
        assert 5 < low < high < 43
        page.choose("smoothing", "1")
        smooth = named(page.traces("Loss"), "train/loss_step")[1]
        jumps = [pstdev(b - a for a, b in pairwise(one)) for one in (smooth, losses)]
        assert jumps[0] < jumps[1] / 5 and mean(smooth) == pytest.approx(mean(losses), rel=0.05)
        assert page.axis("Loss", "x")["range"] == zoomed
        page.double_click("Loss")
        page.browser.wait_for_function("() => document.querySelector('.chart').layout.xaxis.range[1] >= 48")

        assert f"step 15logged: {losses[14]:.6g}smoothed: {smooth[14]:.6g}" in page.hover(
            "Loss", 15, smooth[14]
        )
        assert smooth[14] != pytest.approx(losses[14], 1e-3)
        low, high = page.axis("Learning rate", "y")["range"]
        assert 0 < low < values("run", "train/lr")[0] < high < 2 * low

        assert page.axis("Loss", "y")["type"] == "linear"
        page.choose("scale", "log")
        assert page.axis("Loss", "y")["type"] == "log"
        page.choose("axis", "time")
        assert named(page.traces("Loss"), "val/loss")[0][-1] == pytest.approx(
            sum(values("run", "time/epoch")), 1e-5
        )

        note, noise = (
            page.browser.locator(".frames", has_text=f"gallery/{name}") for name in ("note", "noise")
        )
        assert note.locator("pre:visible").text_content() == f"<b>step</b> *{record('run')['best']['step']}*"
        note.locator("input").fill("0")
        assert note.locator("pre:visible").text_content() == "<b>step</b> *4*"
        assert noise.locator("img:visible").evaluate("(image) => image.naturalWidth") == 5
        assert page.saved_chart("Loss", "PNG").startswith(b"\x89PNG")


def test_a_sweep():
    grid = ("optimizer.lr=0.3,0.02", f"task.target_key=plain,'{MARKUP}'", "seed=0,1")
    train("-m", "search=halving", *POINTS, *grid, "hydra.sweeper.keep=0.5", "run_dir=sweep")
    command("report", "sweep")
    winners = [job for job in jobs("sweep", "optimizer.lr=0.3") if record(job)["status"] == "completed"]
    each = [values(job, "val/loss") for job in winners]
    with open_page("sweep/report.html") as page:
        band, *_ = (one for one in page.traces("val/loss") if one.get("fill"))
        assert band["y"][:2] == pytest.approx(list(map(max, *each)), 1e-5)
        assert lines_of(page, "val/loss")[-1]["y"][:2] == pytest.approx(
            [mean(one) for one in zip(*each, strict=True)], 1e-5
        )
        assert "step 12mean of 2" in page.hover("val/loss", 12, mean(one[1] for one in each))
        scores = page.traces("Best val/loss against optimizer.lr")
        assert [one["name"] for one in scores] == ["at the end", "up to step 6", "up to step 3"]
        assert named(scores, "at the end") == [[0.3], [pytest.approx(mean(map(min, each)))]]
        assert lines_of(page, "Best val/loss at the sweep's pauses")[0]["x"][0] == 3
        page.choose("bands", False)
        assert len(named(page.traces("Best val/loss against optimizer.lr"), "at the end")[0]) == 2
        assert not any(one.get("fill") for one in page.traces("val/loss"))

        assert MARKUP in page.show("Best val/loss against task.target_key").text_content()
        assert MARKUP in page.browser.locator("#legend").text_content()
        assert page.browser.locator("a:not([download]), img").count() == 0

        header = page.browser.locator(".runs th", has_text="optimizer.lr")
        header.click()
        assert [row["optimizer.lr"] for row in page.table("runs")] == ["0.02"] * 4 + ["0.3"] * 4
        header.click()
        assert [row["optimizer.lr"] for row in page.table("runs")] == ["0.3"] * 4 + ["0.02"] * 4
        page.browser.get_by_label("all runs").uncheck()
        assert page.traces("val/loss") == [] and "Nothing to show" in page.show("val/loss").text_content()
        page.browser.locator(".runs tbody tr", has_text="completed").first.locator("input").check()
        (line,) = lines_of(page, "val/loss")
        assert line["y"][:2] == pytest.approx(each[0], 1e-5)
        page.choose("axis", "time")
        assert lines_of(page, "val/loss")[0]["x"][0] == pytest.approx(
            values(winners[0], "time/epoch")[0], 1e-5
        )


def test_a_diverged_run_which_is_the_docs_range_test():
    (block,) = (text for _, text in doc_blocks("sweeps.md") if "policy.exponential" in text)
    training, reporting = (shlex.split(line) for line in block.replace("\\\n", "").splitlines())
    train(*training[2:], "policy.memory=null", expect=3)
    command(*reporting[1:])
    run = reporting[-1]
    with open_page(f"{run}/report.html") as page:
        assert page.axis("Loss", "y")["type"] == "log"
        assert named(page.traces("Gradient norm"), "not finite")[0] == [record(run)["step"] + 1]
        assert named(page.traces("Loss"), "incident")[0]
        page.choose("axis", "learning rate")
        page.choose("smoothing", "0.5")
        rates, losses = named(page.traces("Loss"), "train/loss_step")
        *logged, dropped = values(run, "train/lr")
        assert dropped == 0 and rates == pytest.approx([*logged, logged[-1]], 1e-5)
        assert 0.03 < rates[losses.index(min(losses))] < 3
        page.choose("scale", "without outliers")
        low, high = page.axis("Loss", "y")["range"]
        assert 0 < low < min(losses) < losses[0] < high < 5
        assert f"step 150, rate {logged[149]:.3g}" in page.hover("Loss", logged[149], losses[149])
        page.zoom("Loss")
        assert low < page.axis("Loss", "y")["range"][0] and page.axis("Loss", "x")["type"] == "log"
        page.choose("scale", "linear")
        assert page.axis("Loss", "y")["range"][1] > max(losses)


def test_a_branch_has_only_its_own_scores_beside_its_parent():
    train(*POINTS, "trainer.max_epochs=4", "optimizer.lr=0.2", "run_dir=parent")
    train("branch=parent@12", "optimizer.lr=30", "run_dir=branch")
    command("report", "parent", "branch")
    parents, own = min(values("parent", "val/loss")), min(values("branch", "val/loss")[2:])
    assert record("branch")["best"]["value"] < own
    with open_page("report.html") as page:
        assert page.answer().startswith("Winner: optimizer.lr=0.2,")
        assert [float(row["val/loss"]) for row in page.table("ranking")] == pytest.approx(
            [parents, own], 1e-3
        )
        assert [float(row["best val/loss"]) for row in page.table("runs")] == pytest.approx(
            [parents, own], 1e-5
        )
        assert named(page.traces("Best val/loss against optimizer.lr"), "at the end") == [
            [0.2, 30],
            [parents, own],
        ]
        page.browser.locator("#legend button", has_text="parent:").click()
        assert "before the change" in page.hover("val/loss", 6, values("branch", "val/loss")[0])
        assert "before the change" not in page.hover("val/loss", 18, values("branch", "val/loss")[2])


def test_a_dropped_job_that_goes_on_has_a_score_with_its_own_step():
    train(
        "-m",
        "search=halving",
        *POINTS,
        "trainer.max_epochs=4",
        "optimizer.lr=0.3,0.02",
        "hydra.sweeper.first_steps=3",
        "run_dir=sweep",
    )
    (job,) = jobs("sweep", "optimizer.lr=0.02")
    train(f"resume={job}", "until=14")
    command("report", "sweep")
    with open_page("sweep/report.html") as page:
        run, setting = page.table("runs")[1], page.table("ranking")[1]
        assert (run["status"], run["reached step"], run["at step"]) == ("paused", "14", "12")
        assert float(run["best val/loss"]) == pytest.approx(values(job, "val/loss")[1], 1e-5)
        assert (setting["up to step"], float(setting["val/loss"])) == (
            "3",
            pytest.approx(record(job)["scores"]["3"], 1e-3),
        )


def test_a_divergence_names_the_rate_and_no_sample_and_its_advice_works():
    train(
        *POINTS,
        "optimizer.lr=100",
        "trainer.clip_norm=null",
        "trainer.max_epochs=9",
        "trainer.log_every=50",
        "run_dir=run",
        expect=3,
    )
    command("report", "run")
    assert values("run", "train/lr") == [0]
    with open_page("run/report.html") as page:
        assert "The learning rate was 100 " in page.answer() and "No sample" in page.answer()
        assert named(page.traces("Learning rate"), "train/lr")[1] == [100] * record("run")["step"]
        assert page.browser.locator("dt:text('Samples that stand out') + dd").text_content() == "none"
        assert "Skipped" not in page.browser.locator("body").inner_text()
        advice = page.browser.locator(".answer code").first.text_content()
    assert "Winner" in command(*shlex.split(advice)[1:], "trainer.max_epochs=1", expect=None).out


@pytest.mark.parametrize("action", ["skip", "rollback"])
def test_all_of_21_incidents_are_marked_and_the_skipped_steps_are_counted(action):
    spikes = (
        "+data.train.poison=40",
        "+data.train.poison_by=nan",
        f"policy.spike.action={action}",
        "policy.spike.after=0",
    )
    train(
        *POINTS,
        *spikes,
        "policy.spike.max_rollbacks=30",
        "policy.spike.lookback=1",
        "data.shuffle=false",
        "trainer.max_epochs=21",
        "until=70",
        "run_dir=run",
    )
    train("resume=run")
    command("report", "run")
    alarms, skipped = (
        list(range(3, 126, 6)),
        [line["step"] for line in lines("run") if "train/skipped_step" in line],
    )
    assert len(alarms) == 21 and len(skipped) == {"skip": 21, "rollback": 42}[action]
    with open_page("run/report.html") as page:
        assert "21 incidents" in page.answer() and "sample 40 stood out" in page.answer()
        assert (
            named(page.traces("Loss"), "incident")[0]
            == alarms
            == [int(row["step"]) for row in page.table("incidents")]
        )
        steps, counts = named(page.traces("Skipped steps so far"), "Skipped steps so far")
        assert (steps[0], steps[-1]) == (0, 126) and counts == [
            sum(one <= step for one in skipped) for step in steps
        ]
        assert min(named(page.traces("Learning rate"), "train/lr")[1]) > 0


def test_a_table_run_shows_its_best_matrix_and_its_worst_rows_in_a_narrow_dark_window():
    words = write_table("rows.csv", 150)
    rows = [row.split(",") for row in Path("rows.csv").read_text().splitlines()]
    for at, row in enumerate(rows[1:]):
        row[2] = f"the rather long kind {'abc'[(at + 1) % 3] if at % 7 == 0 else row[2]}"
    Path("rows.csv").write_text("".join(f"{','.join(row)}\n" for row in rows))
    ruin = (
        "optimizer=sgd",
        "scheduler=constant",
        "+policy=schedule",
        "policy.schedule.epoch2value_multiplier={2:300}",
    )
    train(
        *words, *ruin, "data.valid_fraction=0.4", "data.batch_size=64", "trainer.max_epochs=45", "run_dir=run"
    )
    command("report", "run")
    answers = list(csv.DictReader(command("predict", "run", "run/data/valid.parquet").out.splitlines()))
    wrong = sorted(
        (row for row in answers if row["prediction"] != row["kind"]),
        key=lambda row: float(row[f"probability_{row['kind']}"]),
    )
    assert record("run")["best"]["step"] < 80 and len(wrong) > 2
    with open_page("run/report.html", width=380, theme="dark") as page:
        matrix = page.table("matrix")
        for row in matrix:
            target = row.pop("target \\ predicted")
            assert row == {
                kind: str(sum((one["kind"], one["prediction"]) == (target, kind) for one in answers))
                for kind in row
            }
        heights = page.browser.locator(".matrix:visible tr").evaluate_all(
            "(rows) => rows.map((row) => row.offsetHeight)"
        )
        assert len(matrix) == 3 and max(heights) < 35

        shown = page.table("mistakes")
        assert [(row["size"], row["mass"], row["predicted"]) for row in shown] == [
            (row["size"], row["mass"], row["prediction"]) for row in wrong[:12]
        ]
        for row in shown:
            assert rows[int(row["where"].split()[-1]) - 1] == [row["size"], row["mass"], row["target"]]

        assert page.browser.evaluate("document.documentElement.scrollWidth") == 380
        assert page.show("Loss").evaluate("(chart) => chart.layout.paper_bgcolor") == "#15181e"
        page.browser.emulate_media(color_scheme="light")
        page.browser.wait_for_function(
            "() => document.querySelector('.chart').layout.paper_bgcolor === '#ffffff'"
        )


def test_twelve_settings_have_a_legend_on_the_page_and_in_a_saved_picture():
    rates = [0.01, 0.02, 0.03, 0.04, 0.05, 0.06]
    train(
        "-m", *POINTS, f"optimizer.lr={','.join(map(str, rates))}", "trainer.log_every=1,2", "run_dir=sweep"
    )
    command("report", "sweep")
    names = {f"trainer.log_every={every} optimizer.lr={rate}" for rate in rates for every in (1, 2)}
    with open_page("sweep/report.html") as page:
        titles = page.browser.locator("figcaption").all_text_contents()
        assert titles[0] == "val/loss" and [title for title in titles if "against" in title] == [
            "Best val/loss against optimizer.lr"
        ]
        assert "highest optimizer.lr" in page.answer()
        legend = page.browser.locator("#legend button")
        assert set(legend.all_text_contents()) == names
        assert (
            len({(line["line"]["color"], line["line"]["dash"]) for line in lines_of(page, "val/loss")}) == 12
        )
        picture = ElementTree.fromstring(page.saved_chart("val/accuracy", "SVG"))
        texts = [text.text for text in picture.findall(".//{*}text")]
        assert set(texts) >= {"step", *names} and texts.count("val/accuracy") == 2
        legend.nth(11).dblclick()
        assert len(lines_of(page, "val/loss")) == 1

        ranking = page.browser.locator(".ranking")
        best, *_ = csv.DictReader(page.saved(ranking.get_by_text("CSV")).decode().splitlines())
        assert float(best["val/loss"]) == min(record(job)["best"]["value"] for job in jobs("sweep"))
        assert rb"trainer.log\_every & optimizer.lr" in page.saved(ranking.get_by_text("LaTeX"))


def marked_up_layers():
    return nn.Sequential(OrderedDict({"<b>z</b>": nn.Linear(4, 8), "0": nn.Linear(8, 3)}))


def test_layers_are_drawn_by_step():
    # Of 450 steps, three make a column. Sample 601 is in step 301.
    data = ("data.train.size=900", "data.batch_size=2", "+data.train.poison=601", "+data.train.poison_by=nan")
    model = (f"model._target_={__name__}.marked_up_layers", "optimizer.lr=1e-4")
    train(
        *OWN,
        *data,
        *model,
        "trainer.max_epochs=1",
        "policy.spike.action=skip",
        "+policy=layers",
        "run_dir=run",
    )
    command("report", "run")
    title, peaks = "Output (largest magnitude)", values("run", "layers/peak/0_step")
    with open_page("run/report.html", width=390, theme="dark") as page:
        captions = page.browser.locator("figcaption").all_text_contents()
        assert not [caption for caption in captions if caption.startswith("layers/")]
        assert {"<b>z</b>", "0"} <= set(page.show(title).locator(".ytick").all_text_contents())
        finite, broken, *marks = page.traces(title)
        highest = [math.log10(max(peaks[at : at + 3])) for at in range(0, 300, 3)]
        assert finite["z"][1][:100] == pytest.approx(highest, abs=1e-3)
        assert [at for at, cell in enumerate(broken["z"][0]) if cell] == [100]
        assert named(marks, "incident")[0] == [301]
        assert page.hover(title, 302, 0) == "<b>z</b>steps 301 to 303, at most: nan"
        assert page.table("incidents")[0]["layer"] == "<b>z</b>"
        assert page.saved_chart(title, "PNG").startswith(b"\x89PNG")
