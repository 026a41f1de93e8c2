"""Each control of the page, in Chromium with the network off."""

import shlex
from itertools import pairwise
from statistics import mean, pstdev

import pytest

from browsing import CHROMIUM, open_page
from helpers import POINTS, command, doc_blocks, record, train, values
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
        assert f"step 15{losses[14]:.6g}" in page.hover("Loss", 15, losses[14])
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
        assert note.locator("pre:visible").text_content() == "<b>step</b> *48*"
        note.locator("input").fill("0")
        assert note.locator("pre:visible").text_content() == "<b>step</b> *4*"
        assert noise.locator("img:visible").evaluate("(image) => image.naturalWidth") == 5
        page.show("Loss").hover()
        with page.browser.expect_download() as download:
            page.show("Loss").locator(".modebar-btn").first.click()
        assert download.value.path().read_bytes().startswith(b"\x89PNG")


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
        assert "step 12, mean of 2" in page.hover("val/loss", 12, mean(one[1] for one in each))
        scores = page.traces("Best val/loss against optimizer.lr")
        assert [one["name"] for one in scores] == ["at the end", "up to step 6", "up to step 3"]
        assert named(scores, "at the end") == [[0.3], [pytest.approx(mean(map(min, each)))]]
        assert lines_of(page, "Best val/loss at the sweep's pauses")[0]["x"][0] == 3
        page.choose("bands", False)
        assert len(named(page.traces("Best val/loss against optimizer.lr"), "at the end")[0]) == 2
        assert not any(one.get("fill") for one in page.traces("val/loss"))

        assert MARKUP in page.show("Best val/loss against task.target_key").text_content()
        assert MARKUP in page.browser.locator("#legend").text_content()
        assert page.browser.locator("a, img").count() == 0

        header = page.browser.locator(".runs th", has_text="optimizer.lr")
        header.click()
        assert page.column("runs", 4) == ["0.02"] * 4 + ["0.3"] * 4
        header.click()
        assert page.column("runs", 4) == ["0.3"] * 4 + ["0.02"] * 4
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
