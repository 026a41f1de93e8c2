"""Finds a run's pretrained model before its data is built, since the data takes that model's tokenizer."""

from pathlib import Path
from typing import Any

from steadytrain.app.components import Config
from steadytrain.app.implied import built_by
from steadytrain.app.resolvers import PRETRAINED


def offered_source(config: Config, saved: Path | None) -> dict[str, Any]:
    """The data's and the model's `pretrained` argument, if any. `saved` is a trained run's data folder."""
    model = config["model"]
    if model.get("_target_") != PRETRAINED:
        return {}
    from steadytrain.huggingface.source import Source

    task = built_by("task", config["task"]) if "_target_" in config["task"] else None
    classifies = getattr(task, "domain", None) == "samples"
    return {"pretrained": Source(model.get("name"), model.get("revision"), saved, classifies)}
