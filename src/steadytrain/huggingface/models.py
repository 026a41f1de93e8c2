"""Builds a pretrained model with the head that its task needs, and perhaps with LoRA."""

import dataclasses
import hashlib
import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import nn

from steadytrain.boundary.modes import batch_norms
from steadytrain.boundary.stored import checksum
from steadytrain.errors import UsageError, import_extra, suggest
from steadytrain.huggingface.source import Source, quietly, transformers

log = logging.getLogger(__name__)

_CLASSIFIERS = ("AutoModelForSequenceClassification", "AutoModelForImageClassification")
_LORA_TASKS = {
    "AutoModelForCausalLM": "CAUSAL_LM",
    "AutoModelForSeq2SeqLM": "SEQ_2_SEQ_LM",
    "AutoModelForSequenceClassification": "SEQ_CLS",
    "AutoModelForTokenClassification": "TOKEN_CLS",
}


def pretrained_model(
    name: str | None = None,
    revision: str | None = None,
    lora: Mapping[str, Any] | None = None,
    head: str | None = None,
    config: Mapping[str, Any] | None = None,
    dtype: Literal["float32", "bfloat16"] = "float32",
    gradient_checkpointing: bool = False,
    pretrained: Source | None = None,
    auto_class: str | None = None,
    output_size: int | None = None,
    class_names: Sequence[str] | None = None,
) -> nn.Module:
    """transformers' own model, or peft's. conf/model/hf.yaml has the settings; the rest come from the run and its data."""
    source = pretrained or Source(name, revision, None, classifies=False)
    head = source.facts["head"] = source.facts.get("head") or head or auto_class or _usual_head(source)
    kind = _class_of(head, source)
    settings = _configured(source, config or {}, output_size if head in _CLASSIFIERS else None, class_names)
    model = (_empty if source.is_saved else _loaded)(source, kind, settings, getattr(torch, dtype))
    source.configs = [model.config, *([model.generation_config] if model.can_generate() else [])]
    model.train()
    if gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model if lora is None else _with_lora(model, lora, source)


def _usual_head(source: Source) -> str:
    fitting = [
        one for one in _CLASSIFIERS if type(source.config) in getattr(transformers(), one)._model_mapping
    ]
    return fitting[0] if source.classifies and fitting else (source.config.architectures or ["AutoModel"])[0]


def _class_of(head: str, source: Source) -> Any:
    library, config = transformers(), source.config
    kind = getattr(library, head, None) if "Model" in head or "For" in head else None
    if not hasattr(kind, "from_pretrained"):
        raise UsageError(
            f"model.head: transformers has no '{head}'. {suggest(head, (one for one in dir(library) if one.startswith('AutoModel')))}"
        )
    # An encoder would take this head too, and learn to copy the next token, which it can see.
    is_encoder = type(config) in library.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    )
    if type(config) not in getattr(kind, "_model_mapping", [type(config)]) or (
        head == "AutoModelForCausalLM" and is_encoder
    ):
        raise UsageError(
            f"'{source.facts['name']}' is a {config.model_type} model, which does not fit {head}, as this data and task need."
        )
    return kind


def _configured(
    source: Source, changes: Mapping[str, Any], outputs: int | None, classes: Sequence[str] | None
) -> Any:
    config = source.config
    if outputs:
        config.num_labels, config.problem_type = outputs, None
        config.id2label = dict(enumerate(classes or (f"LABEL_{index}" for index in range(outputs))))
        config.label2id = {label: index for index, label in config.id2label.items()}
        if "tokenizer" in vars(source) and getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = source.tokenizer.pad_token_id  # by which a causal model finds a text's end
    for key, value in changes.items():
        if not hasattr(config, key):
            raise UsageError(f"Unknown key model.config.{key}. {suggest(key, config.to_dict())}")
        setattr(config, key, value)
    return config


def _loaded(source: Source, kind: Any, config: Any, dtype: torch.dtype) -> Any:
    model, report = source.load(
        kind, "weights", config=config, dtype=dtype, ignore_mismatched_sizes=True, output_loading_info=True
    )
    new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    modules = source.facts["new_modules"] = sorted({name.rpartition(".")[0] for name in new})
    if model.base_model is not model and (
        inner := [
            one for one in modules if one.startswith(f"{model.base_model_prefix}.") and "pooler" not in one
        ]
    ):
        raise UsageError(
            f"The weights of '{source.facts['name']}' do not fit {inner[0]}, which would start at random. Check model.config."
        )
    for parameter in model.parameters():  # as a resume will have them: not mapped from a file, and aligned
        parameter.data = parameter.data.clone()
    unused = sorted({name.partition(".")[0] for name in report["unexpected_keys"]})
    at = f" at {revision}" if (revision := source.facts["revision"]) else ""
    log.info(
        "Loaded %s%s. New: %s. Not used: %s.",
        source.facts["name"],
        at,
        ", ".join(modules) or "nothing",
        ", ".join(unused) or "nothing",
    )
    return model


def _empty(source: Source, kind: Any, config: Any, dtype: torch.dtype) -> Any:
    """For a checkpoint to fill."""
    from transformers.initialization import no_init_weights

    with quietly(), no_init_weights():
        model = (
            kind.from_config(config, dtype=dtype, trust_remote_code=False)
            if hasattr(kind, "from_config")
            else kind._from_config(config, dtype=dtype)
        )
    model.tie_weights()
    if source.has_file("generation_config.json"):
        model.generation_config = source.load(transformers().GenerationConfig, "generation config")
    return model


def _with_lora(model: Any, settings: Mapping[str, Any], source: Source) -> nn.Module:
    peft = import_extra("peft", "hf", "model.lora")
    valid = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    if unknown := settings.keys() - valid:
        raise UsageError(f"Unknown key model.lora.{min(unknown)}. {suggest(min(unknown), valid)}")
    # A head is trained whole, and must go into the adapter's export.
    heads = source.facts["new_modules"]
    if source.facts["head"] in _CLASSIFIERS:
        heads = [
            *heads,
            *(
                name
                for name, one in model.named_children()
                if one is not model.base_model and any(True for _ in one.parameters())
            ),
        ]
    heads = sorted({one for one in heads if not any(one.startswith(f"{other}.") for other in heads)})
    arguments: dict[str, Any] = {
        "task_type": _LORA_TASKS.get(source.facts["head"]),
        "lora_alpha": 2 * settings.get("r", 8),
    }
    if model.config.model_type not in peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING:
        layers = (name for name, one in model.named_modules() if _takes_lora(one))
        arguments["target_modules"] = [
            name for name in layers if not any(f"{name}.".startswith(f"{one}.") for one in heads)
        ]
    arguments |= {**settings, "modules_to_save": [*heads, *(settings.get("modules_to_save") or ())] or None}
    if source.is_saved:
        arguments["init_lora_weights"] = True  # other ways would decompose weights that are not yet there
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft has set it right
            wrapped = peft.get_peft_model(
                model, peft.LoraConfig(**arguments), revision=source.facts["revision"]
            )
    except (ValueError, TypeError) as error:
        raise UsageError(f"model.lora: {' '.join(str(error).split())[:400]}") from error
    wrapped.peft_config["default"].base_model_name_or_path = source.facts["name"]
    for norm in batch_norms(wrapped):
        if not any(one.requires_grad for one in norm.parameters()):
            norm.eval()  # an adapter's export has no statistics
    if not source.is_saved and arguments.get("init_lora_weights", True) in (True, False, "gaussian"):
        source.facts["base_checksum"] = base_checksum(wrapped)
    return wrapped


def _takes_lora(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or (isinstance(module, nn.Conv2d) and module.groups == 1)


def base_checksum(model: Any) -> str:
    """Of what an adapter's export leaves to the model that it was made from."""
    exported = ["lora_", "modules_to_save", "original_module"] + ["bias"] * (
        model.peft_config["default"].bias != "none"
    )
    left = [one for name, one in model.state_dict().items() if not any(part in name for part in exported)]
    return hashlib.sha256(repr(list(map(checksum, left))).encode()).hexdigest()
