"""A plugin of pytest's for `make test-gpu`: the option --device, and the table at the end."""

import os
import platform
from collections import defaultdict

import pytest
import torch

import steadytrain
from steadytrain.errors import UsageError
from steadytrain.hardware.devices import choose_device
from steadytrain.launch.bookkeeping import present_start

_RESULTS = {"passed": "ok", "failed": "**FAILED**", "skipped": "not run"}


def pytest_addoption(parser):
    parser.addoption("--device", help="runs the tests that are marked gpu, on this device")


def pytest_configure(config):
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the usual check would keep forked processes from CUDA
    if config.option.markexpr == "gpu" and torch.cuda.is_available():
        config.option.device = config.option.device or "cuda"
    if not config.option.device:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the other tests expect a CPU's numbers
        return
    # It is read once, and runs share this process.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    try:
        choose_device(config.option.device, "DEVICE")
    except UsageError as error:
        raise pytest.UsageError(error) from None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not item.config.option.device:
        pytest.skip("make test-gpu runs these")


@pytest.fixture
def device(request):
    return request.config.option.device


@pytest.fixture
def row(record_property):
    """Names the test's row, and what its result is of."""
    return lambda title, detail="": record_property("row", (title, detail))


def pytest_terminal_summary(terminalreporter, config):
    if not config.option.device:
        return
    reports = [one for kind in (*_RESULTS, "error") for one in terminalreporter.stats.get(kind, ())]
    rows = defaultdict(list)
    for report in sorted(reports, key=lambda one: (one.location[1], one.nodeid)):
        title, detail = dict(report.user_properties).get("row", (report.head_line, ""))
        why = f" ({report.longrepr[2].removeprefix('Skipped: ')})" if report.skipped else ""
        rows[title].append(f"{detail}{': ' if detail else ''}{_RESULTS[report.outcome]}{why}")
    here = present_start(None, 1, choose_device(config.option.device))
    facts = {
        "device": here.gpu or here.device,
        "system": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "torch": torch.__version__,
        steadytrain.__name__: f"{steadytrain.__version__} at {(here.git_commit or 'no commit')[:10]}",
    }
    lines = [*facts.items(), *((title, "; ".join(cells)) for title, cells in rows.items())]
    terminalreporter.line("\n| Check | Result |\n| --- | --- |")
    for title, result in lines:
        terminalreporter.line(f"| {title} | {result} |")
    terminalreporter.line("")
