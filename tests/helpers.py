"""Ways to run the product, and to read and compare what it wrote."""

import hashlib
import io
import json
import multiprocessing
import os
import re
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from contextlib import redirect_stderr, redirect_stdout
from functools import partial, wraps
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from hydra._internal.hydra import Hydra
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from steadytrain.cli.main import main
from steadytrain.engine.requests import stop_signals
from steadytrain.runs.storage import read_state
from toys import Points

# Hydra composes each config a second time only to look for `hydra.mode`, which no test sets.
# That is a third of a small run. Tests that start src/train.py itself still pay it.
Hydra.get_mode = lambda *arguments, **keywords: None

# No variable hides an Apple GPU, so it goes with the one that hides CUDA's.
_has_mps = torch.backends.mps.is_available
torch.backends.mps.is_available = wraps(_has_mps)(
    lambda: os.environ.get("CUDA_VISIBLE_DEVICES") != "" and _has_mps()
)

ROOT = Path(__file__).parents[1]
TRAIN = ROOT / "src" / "train.py"

# Drawing the memory plot, or writing samples, takes longer than these runs do.
COMMON = ("policy.memory=null", "trainer.log_samples=0", "trainer.log_every=1", "trainer.device=cpu")
LANGUAGE = ("experiment=smoke", "data.paragraphs=100", *COMMON)
# 6 steps an epoch, the last of them ragged.
POINTS = (
    "data=dataset",
    "model.output_size=3",
    "model.hidden_size=16",
    "optimizer=sgd",
    "+data.train={_target_:toys.Points,size:90,seed:0}",
    "+data.valid={_target_:toys.Points,size:41,seed:1}",
    "data.batch_size=16",
    "trainer.max_epochs=2",
    *COMMON,
)
# The same, in order, for a model of the test's own.
OWN = (
    *(one for one in POINTS if not one.startswith(("model.", "optimizer="))),
    "model=custom",
    "data.shuffle=false",
)
DATES = (
    "data=dates",
    "data.train_size=75",
    "data.held_out_size=15",
    "data.batch_size=16",
    "model.width=16",
    "model.feed_forward=16",
    "model.encoder_layers=1",
    "model.decoder_layers=1",
    "model.heads=2",
    "trainer.max_epochs=2",
    *COMMON,
)
# A policy that sends real signals when the environment says so, and so is the same config in every run.
SIGNALLER = "+policy.signaller._target_=toys.Signaller"
SIGNALLED = 128 + signal.SIGUSR1  # its exit code, which differs between systems
ON_LOOPBACK = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), socket.if_indextoname(1))


class Result(NamedTuple):
    code: int
    out: str
    err: str


def command(*words, expect=0):
    """`steadytrain WORDS`, in this process."""
    out, err, code = io.StringIO(), io.StringIO(), 0
    argv, environment = sys.argv, dict(os.environ)
    handlers = {number: signal.getsignal(number) for number in {*stop_signals(), signal.SIGHUP}}
    sys.argv = ["steadytrain", *map(str, words)]
    try:
        with redirect_stdout(out), redirect_stderr(err):
            main()
    except SystemExit as leaving:
        code = leaving.code
    finally:
        sys.argv = argv
        os.environ.clear()
        os.environ.update(environment)
        for number, handler in handlers.items():
            signal.signal(number, handler)
    assert expect is None or code == expect, err.getvalue()
    return Result(code, out.getvalue(), err.getvalue())


def train(*overrides, expect=0):
    return command("train", *overrides, expect=expect)


def refused(*words):
    """The message of a command that must exit with 2 and without a traceback."""
    error = command(*words, expect=2).err
    assert "Traceback" not in error
    return error


def _child(words, environment, folder, log, prepare):
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may be running under nohup
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    if prepare:
        prepare()
    sys.argv = ["steadytrain", *words]
    runpy.run_module("steadytrain", run_name="__main__")


_PRELOADED = ["helpers", "toys", "steadytrain.launch.main", "steadytrain.data", "torch._dynamo"]


class Process:
    """`steadytrain WORDS` in a process of its own, forked from one that has already imported torch."""

    def __init__(self, *words, prepare=None, **environment):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self._log = Path.cwd() / f"process-{time.time_ns()}.log"
        environment = {**os.environ, **{key: str(value) for key, value in environment.items()}}
        arguments = ([*map(str, words)], environment, Path.cwd(), self._log, prepare)
        self._process = context.Process(target=_child, args=arguments)
        self._process.start()
        self.pid = self._process.pid

    @property
    def output(self):
        return self._log.read_text() if self._log.exists() else ""

    def wait(self, expect=None):
        self._process.join(180)
        if self._process.is_alive():
            self.kill()
            raise AssertionError(f"The process hung:\n{self.output}")
        assert expect is None or self._process.exitcode == expect, self.output
        return self._process.exitcode

    def kill(self):
        self._process.kill()
        self._process.join()


def in_processes(count, *overrides, expect=0, prepare=None, **environment):
    """What `torchrun` gives, in a third of the time: the workers are forked, and this process holds their store."""
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
    group |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, **ON_LOOPBACK, **environment}
    workers = [
        Process("train", *overrides, prepare=prepare, RANK=rank, LOCAL_RANK=rank, **group)
        for rank in range(count)
    ]
    try:
        code = max(worker.wait() != 0 for worker in workers)
    finally:
        for worker in workers:
            worker.kill()
    output = "".join(worker.output for worker in workers)
    assert code == expect, output
    return Result(code, output, output)


two_processes = partial(in_processes, 2)


def torchrun(*overrides, processes=2, expect=0, script=TRAIN, **environment):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(processes)]
    launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    environment = {
        **os.environ,
        **ON_LOOPBACK,
        **{key: str(value) for key, value in environment.items()},
    }
    done = subprocess.run(
        [*launcher, script, *overrides], capture_output=True, text=True, env=environment, timeout=300
    )
    assert done.returncode == expect, done.stderr
    return Result(done.returncode, done.stdout, done.stderr)


def wait_until(condition, pause=0.005):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(pause)


def record(run):
    found = json.loads(Path(run, "run.json").read_text())
    return {key: value for key, value in found.items() if key != "checksum"}


def lines(run, axis=None):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    found = [
        json.loads(line, parse_constant=refuse)
        for line in Path(run, "metrics.jsonl").read_text().splitlines()
    ]
    return [line for line in found if axis in (None, line["axis"])]


def values(run, tag):
    return [line[tag] for line in lines(run) if tag in line]


def checkpoint_steps(run):
    return sorted(int(path.name[5:]) for path in Path(run, "checkpoints").glob("step_*"))


def checkpoint(run, step=None):
    return Path(run, "checkpoints", f"step_{checkpoint_steps(run)[-1] if step is None else step:09d}")


def state(run, step=None):
    return read_state(checkpoint(run, step))


def tensorboard(folder):
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return {
        tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def tensorboard_media(run):
    """By tag, (step, a PNG's bytes, a text, or a histogram's count and bounds)."""
    everything = dict.fromkeys(("images", "histograms", "tensors"), 0)
    events = EventAccumulator(str(Path(run, "tensorboard")), size_guidance=everything).Reload()
    readers = {
        "images": (events.Images, lambda one: one.encoded_image_string),
        "tensors": (events.Tensors, lambda one: one.tensor_proto.string_val[0].decode()),
        "histograms": (
            events.Histograms,
            lambda one: (sum(one.histogram_value.bucket), one.histogram_value.min, one.histogram_value.max),
        ),
    }
    return {
        tag: [(one.step, content(one)) for one in read(tag)]
        for kind, (read, content) in readers.items()
        for tag in events.Tags()[kind]
        if not tag.startswith("_hparams_")
    }


def comparable(value):
    """Without timings, and with tensors and floats as their bits."""
    if isinstance(value, torch.Tensor):
        return (value.dtype, value.shape, value.contiguous().view(-1).view(torch.uint8).numpy().tobytes())
    if isinstance(value, dict):
        varying = ("time/", "speed/", "memory/", "timing", "anchor", "stop_revision", "revision")
        return {key: comparable(item) for key, item in value.items() if not str(key).startswith(varying)}
    if isinstance(value, np.ndarray):
        return value.dtype, value.tolist()
    if isinstance(value, list | tuple | deque):
        return [comparable(item) for item in value]
    return value.hex() if isinstance(value, float) else value


def assert_same_run(one, other):
    assert comparable(lines(one)) == comparable(lines(other))
    for field in ("status", "reason", "step", "epoch", "best", "metrics"):
        assert comparable(record(one)[field]) == comparable(record(other)[field])
    first, second = comparable(state(one)), comparable(state(other))
    assert [name for name, part in first["shared"].items() if part != second["shared"][name]] == []
    # The same attributes may be saved as another list's contents or as a new list, so their effects stand for them.
    assert [{**rank, "attributes": None} for rank in first["ranks"]] == [
        {**rank, "attributes": None} for rank in second["ranks"]
    ]
    assert comparable(tensorboard(Path(one, "tensorboard"))) == comparable(
        tensorboard(Path(other, "tensorboard"))
    )
    assert tensorboard_media(one) == tensorboard_media(other)


def stop_and_resume(monkeypatch, step, *overrides, like):
    """With SIGNALLER among the overrides. The run must end as the one in the folder `like`."""
    with monkeypatch.context() as patch:
        patch.setenv("SIGNAL_AT", str(step))
        train(*overrides, "run_dir=stopped", expect=SIGNALLED)
    train(*overrides, "run_dir=stopped")
    assert_same_run(like, "stopped")


def drop_checksums(run):
    """As in a run of an older release, in which an edit by hand is believed."""
    for folder in list(Path(run).rglob(".checksums")):
        shutil.rmtree(folder)


def drop_config_copy(run):
    """After this, config.yaml is taken as it is."""
    for name in ".config.yaml", ".checksums/.config.yaml":
        Path(run, name).unlink(missing_ok=True)


def write_table(path, rows=60):
    """Two numbers that give away a class. Returns the overrides that train on it."""
    cells = (f"{at % 3 + at % 7 / 20},{50 + 9 * (at % 3) + at % 5},{'abc'[at % 3]}\n" for at in range(rows))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("size,mass,kind\n" + "".join(cells))
    return (
        "data=table",
        f"data.path={path}",
        "data.target=kind",
        "model.hidden_size=8",
        "trainer.max_epochs=2",
        *COMMON,
    )


def fingerprint(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: (hashlib.sha256(path.read_bytes()).hexdigest(), path.stat().st_mtime_ns) for path in files}


def plain_batches(epochs=3):
    """(epoch, inputs, labels), as POINTS gives them without shuffling."""
    data = Points(90, 0)
    return [
        (epoch, *batch)
        for epoch in range(epochs)
        for batch in zip(data.points.split(16), data.labels.split(16), strict=True)
    ]


def seeded(model_class, **arguments):
    torch.manual_seed(0)
    return model_class(**arguments)


def assert_weights(run, model, **tolerances):
    torch.testing.assert_close(state(run)["shared"]["model"], model.state_dict(), **tolerances)


def file_named_in(block):
    """A guide's block names its file in a comment, which only `# @package` comes before."""
    return Path(re.match(r"(?:# @package .*\n)?# (\S+)\n", block)[1])


def doc_commands(page):
    """Each line of a page's shell blocks, and its comment, which quotes its output."""
    script = "".join(text for language, text in doc_blocks(page) if language == "sh")
    for line in script.replace("\\\n", "").splitlines():
        words, _, quoted = line.partition("#")
        yield " ".join(words.split()), quoted.strip()


def doc_blocks(page, project=ROOT):
    """(language, text) of each block of code."""
    return re.findall(r"```(\w+)\n(.*?)```", (project / "docs" / page).read_text(), re.S)
