"""Hugging Face's Trainer, on the same jobs."""

import tempfile
import time
from pathlib import Path

import transformers

MODEL = "distilbert/distilbert-base-uncased"


class Clock(transformers.TrainerCallback):
    """From the first step to the end of the last, which leaves out the final save."""

    def on_train_begin(self, *_, **__):
        self.started = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.seconds = time.perf_counter() - self.started


def cola(folder, steps, at_its_best):
    """Seconds for so many steps. Both pad each batch to its longest row; the best also groups rows by length."""
    tokenizer, clock = transformers.AutoTokenizer.from_pretrained(MODEL), Clock()
    rows = (line.split("\t") for line in Path(folder, "in_domain_train.tsv").read_text().splitlines())
    samples = [{**tokenizer(sentence), "label": int(label)} for _, label, _, sentence in rows]
    best = {"bf16": True, "train_sampling_strategy": "group_by_length"} if at_its_best else {}
    with tempfile.TemporaryDirectory() as scratch:
        settings = transformers.TrainingArguments(
            scratch, per_device_train_batch_size=32, max_steps=steps, use_cpu=True, report_to="none", **best
        )
        model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
        transformers.Trainer(
            model, settings, train_dataset=samples, processing_class=tokenizer, callbacks=[clock]
        ).train()
    return clock.seconds
