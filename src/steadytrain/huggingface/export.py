"""Exports a run's model as a folder that `from_pretrained` can load."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from steadytrain.errors import UsageError
from steadytrain.huggingface.lora import base_checksum, tied_weights
from steadytrain.huggingface.source import Source, quietly, transformers


def write_pretrained(
    model: Any, source: Source | None, facts: dict[str, Any], folder: Path, merge: bool
) -> str:
    """Writes the model or its LoRA adapter to the folder, and returns words for what it has written.

    It may change the model in place. `source` is None for a model that the user's own code has built.
    """
    has_adapter = hasattr(model, "peft_config") and hasattr(model, "merge_and_unload")
    is_chat = "stop_tokens" in facts
    if merge and not has_adapter:
        raise UsageError("--merge is for a run with LoRA, and this model has no adapter.")
    if merge:
        _check_mergeable(model)
    if has_adapter and not merge and source and source.facts.get("base_checksum") != base_checksum(model):
        raise UsageError(
            f"This run's weights differ from those of {source.facts['name']} in more than the adapter. Add --merge."
        )
    if facts["target_scaling"]:
        _give_own_units(model, *map(torch.tensor, facts["target_scaling"]))
    if "label_names" in facts:
        model.config.problem_type = "multi_label_classification"  # so that a pipeline takes sigmoids
    if source and "longest_text" in facts:
        source.cut_texts_at(facts["longest_text"])
    with quietly():
        if has_adapter and not merge:
            model.save_pretrained(folder, save_embedding_layers=False)  # "auto" would ask the Hub
            (folder / "README.md").unlink(missing_ok=True)  # peft's blank model card
            model.config.save_pretrained(folder / "base")  # with the classes, and what model.config changed
            if is_chat:  # A pipeline would take the published base's precision, sampling and stops.
                _add_base(model, folder)
        else:
            (model.merge_and_unload() if merge else model).save_pretrained(folder)
        if source:
            source.save_preprocessing(folder)
    if has_adapter and not merge:
        return "adapter and the base" if is_chat else "adapter"
    return "model"


@torch.no_grad()
def _add_base(model: Any, folder: Path) -> None:
    """Writes the base beside its adapter, and checks that transformers loads all of that adapter.

    It has a loader of its own for adapters, which does not know every kind of peft's, such as DoRA.
    """
    base, dtype = model.get_base_model(), model.dtype
    adapter = {name: weight for name, weight in base.state_dict().items() if ".default" in name}
    with suppress(RuntimeError, ValueError, KeyError):
        model.unload().save_pretrained(folder)
        model.to("meta")  # to make room for the loaded one
        loaded = transformers().AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).state_dict()
        if all(loaded[name].equal(weight.to(loaded[name].dtype)) for name, weight in adapter.items()):
            return
    raise UsageError("transformers would not load this kind of adapter as it was trained. Add --merge.")


@torch.no_grad()
def _give_own_units(model: Any, mean: torch.Tensor, scale: torch.Tensor) -> None:
    """Builds the target's scaling into the output layer, since nothing else of it would reach `from_pretrained`."""
    layers = [
        layer
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear)
        and layer.out_features == mean.numel()
        and "original_module" not in name
    ]
    layer = layers[-1]
    if layer.bias is None:
        raise UsageError(
            "This model's output layer has no bias, so no folder for from_pretrained can give the target in its own "
            "units. Use `steadytrain predict`, or `steadytrain.load(RUN).model`."
        )
    layer.weight.mul_(scale.view(-1, 1))
    layer.bias.mul_(scale).add_(mean)
    model.config.update({"problem_type": "regression", "in_own_units": True})


def _check_mergeable(model: Any) -> None:
    tied = tied_weights(model)
    for name, module in model.get_base_model().named_modules():
        if any(getattr(module, "lora_bias", {}).values()) and module.get_base_layer().bias is None:
            raise UsageError(
                f"{name} has no bias to add its adapter's to. Export the adapter, without --merge."
            )
        if hasattr(module, "base_layer") and module.get_base_layer().weight in tied:
            raise UsageError(
                f"{name} has an adapter, and shares its weight with another layer, which --merge would change too. "
                "Export the adapter, without --merge."
            )
