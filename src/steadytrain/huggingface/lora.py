"""Puts a LoRA adapter on a model, with peft."""

import dataclasses
import hashlib
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from steadytrain.errors import UsageError, import_extra, suggest
from steadytrain.huggingface.source import Source
from steadytrain.state.modes import batch_norms
from steadytrain.state.stored import checksum

_TASK_TYPES = {
    "AutoModelForCausalLM": "CAUSAL_LM",
    "AutoModelForSeq2SeqLM": "SEQ_2_SEQ_LM",
    "AutoModelForSequenceClassification": "SEQ_CLS",
    "AutoModelForTokenClassification": "TOKEN_CLS",
}
# Mamba's kernels take these layers' weights, and would miss an adapter.
_READ_DIRECTLY = ("mixer.out_proj", "mamba.out_proj")


def with_lora(model: Any, settings: Mapping[str, Any], source: Source, classifies: bool) -> nn.Module:
    """Returns the model with a LoRA adapter. `settings` are those of peft's `LoraConfig`.

    Modules that have no pretrained weights are trained whole, and so is the head if the model `classifies`.
    """
    peft = import_extra("peft", "hf", "model.lora")
    valid = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    if unknown := settings.keys() - valid:
        raise UsageError(f"Unknown key model.lora.{min(unknown)}. {suggest(min(unknown), valid)}")
    heads = _heads(model, source, classifies)
    arguments = {"task_type": _TASK_TYPES.get(source.facts["head"]), "lora_alpha": 2 * settings.get("r", 8)}
    if usual := peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model.config.model_type):
        # Left to itself, peft misses these for a mixture of experts.
        arguments["target_modules"] = None if settings.get("target_parameters") else usual
    else:
        tied = tied_weights(model)
        layers = (
            name for name, layer in model.named_modules() if _takes_lora(layer) and layer.weight not in tied
        )
        arguments["target_modules"] = [
            name for name in layers if not _is_inside(f"{name}.", heads) and not name.endswith(_READ_DIRECTLY)
        ]
    arguments |= {**settings, "modules_to_save": [*heads, *(settings.get("modules_to_save") or ())] or None}
    if source.is_saved:
        arguments["init_lora_weights"] = True  # other ways would decompose weights that are not yet there
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft has set it right
            config = peft.LoraConfig(**arguments)
            wrapped = peft.get_peft_model(model, config, revision=source.facts["revision"])
    except (ValueError, TypeError) as error:
        raise UsageError(f"model.lora: {' '.join(str(error).split())[:400]}") from error
    wrapped.peft_config["default"].base_model_name_or_path = source.facts["name"]
    for norm in batch_norms(wrapped):
        if not any(weight.requires_grad for weight in norm.parameters()):
            norm.eval()  # an adapter's export has no statistics
    if not source.is_saved and arguments.get("init_lora_weights", True) in (True, False, "gaussian"):
        source.facts["base_checksum"] = base_checksum(wrapped)
    return wrapped


def _heads(model: Any, source: Source, classifies: bool) -> list[str]:
    """Returns the names of the modules that are trained whole, and go into the adapter's export."""
    names = set(source.facts["new_modules"])
    for name, module in model.named_children() if classifies else ():
        if module is not model.base_model and list(module.parameters()):
            names.add(name)
    return sorted(name for name in names if not _is_inside(name, names))


def _is_inside(name: str, modules: Collection[str]) -> bool:
    return any(name.startswith(f"{module}.") for module in modules)


def _takes_lora(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or (isinstance(module, nn.Conv2d) and module.groups == 1)


def tied_weights(model: nn.Module) -> set[nn.Parameter]:
    """Returns the parameters that belong to more than one module."""
    owners = Counter(weight for module in model.modules() for weight in module.parameters(recurse=False))
    return {weight for weight, count in owners.items() if count > 1}


def base_checksum(model: Any) -> str:
    """Returns a checksum of the weights that an adapter's export leaves out, and takes from the base model."""
    exported = ["lora_", "modules_to_save", "original_module", "trainable_tokens"]
    if model.peft_config["default"].bias != "none":
        exported.append("bias")
    left = [
        tensor for name, tensor in model.state_dict().items() if not any(part in name for part in exported)
    ]
    return hashlib.sha256(repr(list(map(checksum, left))).encode()).hexdigest()
