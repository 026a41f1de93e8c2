"""Measurements that must be taken inside the process that does the work."""

import multiprocessing
import os
import resource
import runpy
import sys
import tempfile
import threading
import time
from itertools import chain
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn

from benchmarks import loops
from benchmarks.measuring import ROOT
from steadytrain.contracts import Policy


def _train(*overrides, folder=None):
    with tempfile.TemporaryDirectory() as scratch:
        sys.argv[1:] = [f"run_dir={folder or scratch}/run", *overrides]
        try:
            runpy.run_path(str(ROOT / "src" / "train.py"), run_name="__main__")
        except SystemExit as leaving:
            assert not leaving.code


def _time_calls(owner, name, seconds):
    method = getattr(owner, name)

    def timed(*arguments, **keywords):
        started = time.perf_counter()
        result = method(*arguments, **keywords)
        seconds.append(time.perf_counter() - started)
        return result

    setattr(owner, name, timed)


def recorder_share():
    """Timed call by call: two whole runs differ by more than the recorder costs."""
    from steadytrain.engine import lifecycle
    from steadytrain.policies import Spike
    from steadytrain.recorder.recorder import Recorder

    spent, whole = [], []
    _time_calls(Recorder, "snapshot_if_due", spent)
    _time_calls(Spike, "gradients_ready", spent)
    _time_calls(lifecycle, "fit", whole)
    _train("trainer.max_epochs=5")
    return sum(spent) / sum(whole)


class Yardstick(Policy):
    """Times other loops after each epoch, in another process: a shared machine changes speed within seconds."""

    def __init__(self, names=("bare",), noise=()):
        self._names, self._noise = names, noise

    def run_started(self, event):
        if hasattr(os, "sched_setaffinity"):  # both on one core: virtual ones slow down separately
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        self._pool = multiprocessing.get_context("spawn").Pool(1)
        self._pool.apply(loops.bare, (1,))

    def epoch_finished(self, event):
        return {
            f"time/{name}_step_us": self._pool.apply(getattr(loops, name), (500, self._noise))
            for name in self._names
        }

    def run_finished(self, event):
        self._pool.close()
        self._pool.join()


class Heavy(nn.Linear):
    def __init__(self):
        super().__init__(2, 3)
        self.ballast = nn.ParameterList(nn.Parameter(torch.randn(2_500_000)) for _ in range(30))


class FrozenBody(nn.Module):
    """A trained layer beside so many megabytes of frozen ones, which every step reads."""

    def __init__(self, megabytes, as_buffers=False):
        super().__init__()
        self.head = nn.Linear(2, 3)
        for at in range(megabytes // 40):
            weight = torch.randn(10_000_000)
            if as_buffers:
                self.register_buffer(f"body{at}", weight)
            else:
                self.register_parameter(f"body{at}", nn.Parameter(weight, requires_grad=False))

    def forward(self, points):
        return self.head(points) + sum(
            one[:3] for one in chain(self.buffers(), self.parameters(recurse=False))
        )


def peak_megabytes(*overrides):
    """Of a whole run in this process. Linux counts in kilobytes."""
    _train(*overrides)
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    )


def write_table(path, rows):
    """44 columns of numbers, 5 of 20 categories, and a target; one number in a hundred is missing."""
    import pyarrow as pa
    import pyarrow.csv

    random = np.random.default_rng(0)
    columns = {
        f"x{at}": pa.array(random.normal(size=rows).round(6), mask=random.random(rows) < 0.01)
        for at in range(44)
    }
    columns |= {f"c{at}": np.char.add("kind ", random.integers(20, size=rows).astype(str)) for at in range(5)}
    pyarrow.csv.write_csv(pa.table({**columns, "label": random.integers(3, size=rows)}), path)


def checkpoint_stall():
    """Seconds for 300 MB: each of our stalls, and each `torch.save` with fsync; and the most memory added, in MB."""
    from steadytrain.engine.checkpointer import Checkpointer

    stalls, plain, process, held = [], [], psutil.Process(), []
    save, build = Checkpointer.save, Heavy.__init__

    def build_measured(model):  # later is too late: the allocator keeps a copy that the start has freed
        build(model)
        held.append(process.memory_info().rss)

    def save_both_ways(checkpointer):
        started = time.perf_counter()
        save(checkpointer)
        stalls.append(time.perf_counter() - started)
        while not checkpointer.checkpoints._writing.done():  # as training between two saves would let it
            held.append(process.memory_info().rss)
            time.sleep(0.005)
        with (checkpointer.checkpoints.folder.path / "plain.pt").open("wb") as file:
            started = time.perf_counter()
            torch.save(checkpointer.state.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())
            plain.append(time.perf_counter() - started)

    Checkpointer.save, Heavy.__init__ = save_both_ways, build_measured
    _train(
        "data=spirals",
        "model=custom",
        "model._target_=benchmarks.probes.Heavy",
        "optimizer=sgd",
        "trainer.steps_per_epoch=3000",
        "trainer.max_epochs=7",
        "trainer.test=false",
        "policy.spike=null",
    )
    return stalls, plain, (max(held) - held[0]) / 1e6


def prepare_text(path):
    """Seconds, and the most heap beyond the imports in MB. Memory-mapped files are not heap."""
    from steadytrain.data import Text

    def heap():
        info = psutil.Process().memory_info()
        return info.rss - info.shared

    before, samples, done = heap(), [], threading.Event()

    def sample():
        while not done.wait(0.01):
            samples.append(heap())

    threading.Thread(target=sample, daemon=True).start()
    started = time.perf_counter()
    data = Text(path=path)
    data.prepare()
    data.facts()
    done.set()
    return time.perf_counter() - started, (max([before, *samples]) - before) / 1e6


def write_text(path, megabytes):
    """One line, from a vocabulary of 200,000 words with Zipf's law."""
    ranks = torch.multinomial(1 / torch.arange(1.0, 200_001), 2_000_000, replacement=True)
    block = " ".join(f"w{rank:x}" for rank in ranks.tolist()) + " "
    with Path(path).open("w") as file:
        for start in range(0, int(megabytes * 1e6), len(block)):
            file.write(block[: int(megabytes * 1e6) - start])
