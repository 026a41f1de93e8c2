"""Fine-tuning a chat model beside TRL, and what a sweep of such runs takes on disk."""

import json
import random
import statistics
import tempfile
from pathlib import Path

from benchmarks.measuring import ONE_THREAD, ROOT, ROUNDS, call, corpus, run

MODEL, PARAMETERS = "HuggingFaceTB/SmolLM2-135M-Instruct", 134_515_008
OURS = ("data=chat", f"model.name={MODEL}", "model.lora={r: 8}", "trainer.max_epochs=1")
TRAINED, HELD_OUT, BATCH, RATE = 128, 100, 8, 5e-4

UNCHECKPOINTED = {"activation_checkpointing": False}
TRL_SETTINGS = {
    "TRL's defaults": {},
    "no checkpointing": UNCHECKPOINTED,
    "that, length groups": UNCHECKPOINTED | {"train_sampling_strategy": "group_by_length"},
    "that, padding-free": UNCHECKPOINTED | {"padding_free": True},
    # A row of this length holds about a batch.
    "that, packing": UNCHECKPOINTED | {"packing": True, "max_length": 480, "per_device_train_batch_size": 1},
}


def write_splits(folder):
    records = json.loads((corpus("instructions") / "instruction-data.json").read_text())
    random.Random(0).shuffle(records)
    for name, some in ("train", records[:TRAINED]), ("valid", records[-HELD_OUT:]):
        Path(folder, f"{name}.json").write_text(json.dumps(some))


def peak_megabytes():
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 / 1e6


def by_trl(folder, precision, seed, settings):
    """The seconds of the steps, the peak memory, and the held-out loss per counted token."""
    import datasets
    import peft
    import torch
    import trl

    from benchmarks.trainers import Clock

    def turns(record):
        prompt = "\n\n".join(filter(None, [record["instruction"], record["input"]]))
        return {
            "prompt": [{"role": "user", "content": prompt}],
            "completion": [{"role": "assistant", "content": record["output"]}],
        }

    train, valid = (
        datasets.Dataset.from_list(list(map(turns, json.loads(Path(folder, name).read_text()))))
        for name in ("train.json", "valid.json")
    )
    with tempfile.TemporaryDirectory() as scratch:
        config = trl.SFTConfig(
            scratch,
            num_train_epochs=1,
            learning_rate=RATE,
            bf16=precision == "bf16",
            seed=seed,
            use_cpu=True,
            report_to="none",
            eval_packing=False,
            **{"per_device_train_batch_size": BATCH} | settings,
        )
        adapter, clock = peft.LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM"), Clock()
        trainer = trl.SFTTrainer(MODEL, config, None, train, valid, callbacks=[clock], peft_config=adapter)
        trainer.train()
    memory, total, count = peak_megabytes(), 0.0, 0
    # Scored as ours is: over all tokens at once, and in the precision of training.
    with torch.no_grad(), torch.autocast("cpu", enabled=precision == "bf16"):
        for row in trainer.eval_dataset:
            ids, labels = torch.tensor([row["input_ids"]]), torch.tensor(row["labels"][1:])
            logits = trainer.model.eval().base_model.model(input_ids=ids).logits[0, :-1].float()
            total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum").item()
            count += (labels >= 0).sum().item()
    return clock.seconds, memory, total / count


def by_us(folder, precision, seed):
    """The same of a whole run of ours, whose memory includes saving, validating and writing answers."""
    from benchmarks.probes import _train

    with tempfile.TemporaryDirectory() as scratch:
        _train(*OURS, f"data.path={folder}", f"trainer.precision={precision}", f"seed={seed}", folder=scratch)
        line = json.loads(Path(scratch, "run", "metrics.jsonl").read_text().splitlines()[-1])
    return line["time/train"], peak_megabytes(), line["val/loss"]


def chat():
    """SmolLM2-135M-Instruct with LoRA on one thread: an epoch of 128 instructions at batch 8, against TRL"""
    with tempfile.TemporaryDirectory() as folder:
        write_splits(folder)
        for precision in ("fp32", "bf16"):
            contestants = {name: ("by_trl", [settings]) for name, settings in TRL_SETTINGS.items()}
            results = {name: [] for name in (*contestants, "ours")}
            for seed in range(ROUNDS):
                for name, (function, more) in (contestants | {"ours": ("by_us", [])}).items():
                    arguments = (folder, precision, seed, *more)
                    results[name].append(call(f"{__name__}.{function}", *arguments, **ONE_THREAD)[1])
            table = {
                name: list(map(statistics.mean, zip(*rows, strict=True))) for name, rows in results.items()
            }
            for name, (seconds, memory, loss) in table.items():
                print(
                    f"  {precision}, {name:<22}{seconds:>7.1f} s{seconds / table['ours'][0]:>6.2f} x ours"
                    f"{memory:>8,.0f} MB   held-out loss {loss:.4f}",
                    flush=True,
                )


def lora_sweep():
    """What six LoRA jobs of that model take on disk, one after another and two at a time"""
    for launcher in (), ("launcher=joblib", "hydra.launcher.n_jobs=2"):
        with tempfile.TemporaryDirectory() as folder:
            write_splits(folder)
            jobs = (
                "optimizer.lr=1e-4,3e-4,1e-3",
                "seed=0,1",
                "trainer.max_steps=2",
                "trainer.validation_batches=1",
            )
            words = ("-m", *OURS, *jobs, *launcher, f"data.path={folder}", f"run_dir={folder}/sweep")
            run(ROOT / "src" / "train.py", *words, XDG_STATE_HOME=f"{folder}/state", **ONE_THREAD)
            paths = [path for path in Path(folder, "sweep").rglob("*") if "checkpoints" not in path.parts]
            size = sum({path.lstat().st_ino: path.lstat().st_blocks * 512 for path in paths}.values())
            print(
                f"  {size / 1e6:,.0f} MB without checkpoints: {size / (4 * PARAMETERS):.3f} x the base in float32"
            )
