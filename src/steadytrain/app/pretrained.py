"""Finds a run's pretrained model before its data is built, since the data takes that model's tokenizer."""

from pathlib import Path
from typing import Any

from steadytrain.app.components import PRETRAINED, Config
from steadytrain.app.implied import built_by


def offered_source(config: Config, saved: Path | None) -> dict[str, Any]:
    """The `pretrained` argument of the data and the model, or nothing. `saved` is the data folder of a run with weights."""
    model = config["model"]
    if model.get("_target_") != PRETRAINED:
        return {}
    from steadytrain.huggingface.source import Source

    classifies = (
        "_target_" in config["task"]
        and getattr(built_by("task", config["task"]), "domain", None) == "samples"
    )
    return {"pretrained": Source(model.get("name"), model.get("revision"), saved, classifies)}
