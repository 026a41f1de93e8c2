"""An `IterableDataset` gives each row once a pass and resumes exactly, whatever shares it and whatever it claims."""

import io
import json
import os
import random
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, IterableDataset, get_worker_info

import streamed
from helpers import (
    COMMON,
    SIGNALLER,
    Process,
    assert_same_run,
    comparable,
    in_processes,
    train,
    two_processes,
    values,
)
from steadytrain.contracts import Shard
from steadytrain.data import Datasets
from steadytrain.errors import UsageError
from steadytrain.state.packing import pack, unpack

KINDS = ("Shards", "Sound", "Buffered", "Forgetful", "WithSoundIterator", "from_the_hub")


def stream_of(dataset, split="train", **settings):
    data = Datasets(train=dataset, **{"batch_size": 8, "shuffle_buffer": 24} | settings)
    data.prepare()
    return data.stream(split, 0, Shard())


def rows_of(batches):
    return [row for batch in batches for row in batch.data["row"].tolist()]


def bits(batches):
    return [comparable((batch.data, batch.samples, batch.last)) for batch in batches]


def through_a_file(state):
    torch.save(pack(state, "The state"), file := io.BytesIO())
    return unpack(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def resumed(make, state, **settings):
    stream = stream_of(make(), **settings)
    stream.load_state_dict(through_a_file(state))
    return stream


@pytest.mark.processes
@pytest.mark.parametrize("seed", range(12))
def test_each_row_comes_once_a_pass_and_a_resume_gives_the_same_bits(seed):
    draw = random.Random(seed)
    lengths = [draw.choice([0, 1, 30, 170, 290]) for _ in range(draw.randint(1, 4))] + [40]
    cut, kind = draw.choice([(), ("worker",)]), getattr(streamed, KINDS[seed % len(KINDS)])
    settings = {
        "num_workers": draw.choice([0, 0, 1, 2, 3]),
        "shuffle": draw.random() < 0.7,
        "batch_size": draw.choice([7, 16]),
    }
    stream, states, passes = stream_of(kind(lengths, cut), **settings), [], [[], []]
    for batches in passes:
        while not (batches and batches[-1].last):
            states.append(stream.position())
            batches.append(next(stream))
        assert sorted(rows_of(batches)) == list(range(sum(lengths)))
        assert len({index for batch in batches for index in batch.samples}) == sum(lengths)
    assert rows_of(passes[0]) != rows_of(passes[1]) or not settings["shuffle"]
    everything = bits(passes[0] + passes[1])
    for at in len(passes[0]), len(passes[0]) - 1, draw.randrange(len(states)):
        again = resumed(lambda: kind(lengths, cut), states[at], **settings)
        assert bits(islice(iter(again.__next__, None), len(states) - at)) == everything[at:]
        again.close()


@pytest.mark.parametrize(
    "make",
    [
        lambda: streamed.Forgetful([400, 400]),
        lambda: streamed.WithoutRepeats([900]),
        lambda: streamed.Buffered([5000], after=4200),
    ],
)
def test_a_state_that_fails_only_later_is_not_trusted_either(make):
    stream = stream_of(make(), batch_size=100)
    states, batches = [], []
    while not (batches and batches[-1].last):
        states.append(stream.position())
        batches.append(next(stream))
    at = len(states) - 4
    assert bits(resumed(make, states[at], batch_size=100).one_pass()) == bits(batches[at:])


@pytest.mark.processes
@pytest.mark.parametrize("kind", [streamed.Sound, streamed.WithSoundIterator])
@pytest.mark.parametrize("workers", [0, 2])
def test_with_a_sound_state_a_late_resume_reads_no_more_than_an_early_one(kind, workers, monkeypatch):
    def make():
        return kind([4000, 4000], ("worker",))

    settings = {"batch_size": 100, "num_workers": workers}
    stream = stream_of(make(), **settings)
    states = [(next(stream), stream.position())[1] for _ in range(70)]
    stream.close()
    for at in 9, 69:
        again = resumed(make, states[at], **settings)
        monkeypatch.setenv("TRACE_READS", f"reads{at}")
        next(again)
        again.close()
        monkeypatch.delenv("TRACE_READS")
        assert len(Path(f"reads{at}").read_text().split()) < (1500 if workers else 500)


class Passes(IterableDataset):
    """It counts its own passes, and knows nothing of workers."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        return (streamed.sample(row, 0.1) for row in random.Random(self.passes).sample(range(30), 30))


class EachWorkerItsOrder(IterableDataset):
    def __iter__(self):
        return map(streamed.sample, random.Random(get_worker_info().id).sample(range(300), 300))


@pytest.mark.processes
def test_workers_change_nothing_for_a_stream_that_does_not_share_its_rows_out():
    alone, helped = (stream_of(Passes(), shuffle=False, num_workers=workers) for workers in (0, 2))
    for number in 1, 2, 3:
        batches = list(alone.one_pass())
        assert bits(batches) == bits(helped.one_pass())
        assert rows_of(batches) == random.Random(number).sample(range(30), 30)
    assert sorted(rows_of(stream_of(EachWorkerItsOrder(), num_workers=2).one_pass())) == list(range(300))


@pytest.mark.processes
def test_workers_draw_other_noise_and_may_change_in_number_in_mid_pass():
    def make():
        return streamed.Sound([40, 40, 40], ("worker",))

    stream = stream_of(make(), num_workers=3)
    batches = [next(stream) for _ in range(4)]
    rest = list(resumed(make, stream.position(), num_workers=0).one_pass())
    assert bits(rest) == bits(stream.one_pass())
    batches += rest
    assert sorted(rows_of(batches)) == list(range(120))
    noise = torch.cat([batch.data["x"][:, 0] - batch.data["row"] / 100 for batch in batches])
    assert len(noise.round(decimals=6).unique()) > 110


@pytest.mark.processes
def test_a_chain_is_shared_among_workers_only_if_all_of_it_cuts_itself():
    chain = streamed.Shards([200, 200], ("worker",)) + Passes()
    assert len(rows_of(stream_of(chain, num_workers=2).one_pass())) == 430


def test_the_members_of_a_chain_are_told_the_epoch():
    stream = stream_of(ChainDataset([streamed.Shards([1] * 20)]), shuffle=False)
    assert rows_of(stream.one_pass()) != rows_of(stream.one_pass())
    assert Datasets(train=streamed.Shards([1]) + streamed.Shards([1])).checksums() == {}


@pytest.mark.processes
@pytest.mark.parametrize("workers", [0, 1])
def test_what_a_policy_sets_in_mid_pass_is_met_again_at_the_same_row(workers):
    def run(resume_at):
        stream, batches = stream_of(dataset := streamed.Shards([100]), num_workers=workers), []
        for step in range(20):
            dataset.noise += step in (2, 5)
            if step == resume_at:
                state = stream.state_dict()
                stream.close()
                stream = stream_of(dataset := streamed.Shards([100]), num_workers=workers)
                stream.load_state_dict(through_a_file(state))
            batches.append(next(stream))
        assert dataset.noise == 2.1 and batches[-1].data["x"].std() > 1
        stream.close()
        return bits(batches)

    assert run(None) == run(5) == run(8)


@pytest.mark.processes
@pytest.mark.parametrize("workers", [0, 2])
def test_take_and_skip_after_a_shuffle_stay_apart_in_every_epoch(workers):
    whole = streamed.from_the_hub([50] * 4, buffer=50)
    held_out = rows_of(stream_of(whole.skip(40), "valid", valid=whole.take(40)).one_pass())
    stream = stream_of(whole.skip(40), valid=whole.take(40), num_workers=workers)
    passes = [rows_of(stream.one_pass()) for _ in range(2)]
    assert passes[0] != passes[1] and all(sorted(rows + held_out) == list(range(200)) for rows in passes)


@pytest.mark.processes
@pytest.mark.parametrize(
    ("kind", "workers"), [(streamed.Shards, 0), (streamed.Sound, 0), (streamed.Shards, 1)]
)
def test_a_resume_on_other_rows_is_refused_unless_the_stream_is_live(kind, workers):
    stream = stream_of(kind([60]), num_workers=workers)
    next(stream)
    state = stream.state_dict()
    stream.close()
    with pytest.raises(UsageError, match=r"(?s)other rows than it did.*is_live = True"):
        next(resumed(lambda: kind([20]), state, num_workers=workers))
    live = type("Live", (kind,), {"is_live": True})
    assert len(rows_of(resumed(lambda: live([20]), state, num_workers=workers).one_pass())) == 12


class Unseeded(IterableDataset):
    def __iter__(self):
        return map(streamed.sample, np.random.default_rng().permutation(50).tolist())


def test_a_stream_that_cannot_be_read_again_is_refused_unless_it_says_so():
    with pytest.raises(UsageError, match="is_live = True"):
        stream_of(Unseeded())
    with pytest.raises(UsageError, match="seed=0"):
        stream_of(streamed.from_the_hub([9], buffer=0).shuffle())
    assert len(rows_of(stream_of(type("Live", (Unseeded,), {"is_live": True})()).one_pass())) == 50


@pytest.mark.parametrize(
    ("kind", "own"), [("Shards", None), ("Sound", {"given": 24}), ("Buffered", {"given": 30})]
)
def test_a_position_in_format_2_goes_on(kind, own):
    def make():
        return getattr(streamed, kind)([100])

    expected = bits(stream_of(make(), shuffle_buffer=0).one_pass())[3:]
    assert (
        bits(resumed(make, {"pass": 0, "index": 3, "dataset": own}, shuffle_buffer=0).one_pass()) == expected
    )


# Whole runs, in real processes


def run_of(kind, lengths, cut, workers):
    def node(lengths):
        return f"{{_target_:streamed.{kind},lengths:{lengths},cut:[{','.join(cut)}]}}"

    return (
        *(
            "data=dataset",
            f"+data.train={node(lengths)}",
            f"+data.valid={node([3, 0, 19])}",
            "data.batch_size=12",
        ),
        *(
            "data.shuffle_buffer=16",
            f"data.num_workers={workers}",
            "model=custom",
            "model._target_=streamed.normed",
        ),
        *(
            "task=custom",
            "task._target_=streamed.Counting",
            "trainer.max_epochs=2",
            "checkpoint.every_steps=2",
        ),
        *("data.allow_overlap=true", "policy.spike=null", "policy.profiler=null", SIGNALLER, *COMMON),
    )


def assert_each_row_once(run, rows):
    assert values(run, "train/visits/rows") == [rows] * 2 and values(run, "val/visits/rows") == [22] * 2
    assert {*values(run, "train/visits/most"), *values(run, "val/visits/most")} == {1}


@pytest.mark.processes
@pytest.mark.parametrize("seed", range(int(os.environ.get("STREAM_SEEDS", 12))))
def test_shards_workers_processes_and_kills(seed):
    draw = random.Random(seed)
    lengths = [draw.choice([0, 1, 13, 60]) for _ in range(draw.randint(0, 4))] + [50]
    cut = [(), ("worker",), ("process",), ("process", "worker")][(seed + seed // 12) % 4]
    processes, workers = draw.choice([1, 2, 2, 3]), draw.choice([0, 1, 2])
    run = run_of(KINDS[(seed + seed // 6) % len(KINDS)], lengths, cut, workers)
    in_processes(processes, *run, "run_dir=straight")
    assert_each_row_once("straight", sum(lengths))
    steps = len(values("straight", "train/loss_step"))
    for step in sorted(draw.sample(range(3, steps, 2), 2)):
        in_processes(processes, *run, "run_dir=killed", expect=1, SIGNAL="SIGKILL", SIGNAL_AT=step)
    in_processes(processes, *run, "run_dir=killed")
    assert_same_run("straight", "killed")


@pytest.mark.processes
def test_processes_read_only_their_own_shards_and_another_number_takes_them_over():
    run = run_of("Shards", [500, 700], ("worker",), 0)
    two_processes(*run, "trainer.max_epochs=1", "checkpoint.every_steps=null", TRACE_READS="reads")
    reads = Counter(Path("reads").read_text().split())
    assert reads["499"] == reads["1199"] == 1  # start-up tries only the first rows
    two_processes(*run_of("Sound", [40, 70], ("worker",), 0), "until=4", "run_dir=run")
    train("resume=run")
    assert_each_row_once("run", 110)


@pytest.mark.processes
def test_a_stream_that_cuts_itself_keeps_its_number_of_processes_until_the_epoch_ends():
    run = run_of("Shards", [30, 30], ("process",), 0)
    two_processes(*run, "until=3", "run_dir=run")
    assert "saved in mid-pass by 2" in train("resume=run", expect=2).err
    two_processes(*run, "until=5", "run_dir=run")
    train("resume=run")
    assert_each_row_once("run", 60)


@pytest.mark.processes
def test_a_stream_that_gives_each_process_everything_in_its_own_order_is_refused():
    run = run_of("ShuffledByRank", [60], (), 0)
    assert "some of the same rows" in two_processes(*run, expect=1).err


@pytest.mark.processes
def test_a_stream_of_files_from_load_dataset_goes_on_in_a_new_process():
    for shard in range(2):
        rows = (streamed.sample(row) | {"x": [row / 9, 1.0]} for row in range(30 * shard, 30 * shard + 30))
        Path(f"{shard}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = [word for word in run_of("Shards", [], (), 2) if not word.startswith("+data.train")]
    run.append(
        "+data.train={_target_:datasets.load_dataset,path:json,data_files:[0.jsonl,1.jsonl],split:train,streaming:true}"
    )
    offline = {"HF_HUB_OFFLINE": 1, "HF_HOME": Path("hub").absolute()}
    for words in ("run_dir=straight",), ("run_dir=paused", "until=8"), ("run_dir=paused",):
        Process("train", *run, *words, **offline).wait(0)
    assert_each_row_once("paused", 60)
    assert_same_run("straight", "paused")


@pytest.mark.processes
def test_a_chain_of_which_only_a_part_is_cut_by_rank_is_refused():
    assert (
        "some of the same rows"
        in two_processes(*run_of("half_cut", [150, 150], ("process",), 0), expect=1).err
    )
