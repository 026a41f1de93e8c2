"""Builds a pretrained model with the head that its task needs, and perhaps with LoRA."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import nn

from steadytrain.errors import UsageError, suggest
from steadytrain.hardware.devices import return_freed_memory
from steadytrain.huggingface.lora import with_lora
from steadytrain.huggingface.source import Source, quietly, transformers
from steadytrain.kernels.linear import use_faster_linear

log = logging.getLogger(__name__)

_CLASSIFIERS = ("AutoModelForSequenceClassification", "AutoModelForImageClassification")
_ANSWER_TOKENS = 256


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
    label_names: Sequence[str] | None = None,
    stop_tokens: Sequence[int] | None = None,
) -> nn.Module:
    """Returns a transformers model in training mode, wrapped by peft if `lora` is given.

    conf/model/hf.yaml explains the settings. The run supplies the arguments from `pretrained` on.
    """
    source = pretrained or Source(name, revision, None, classifies=False)
    head = source.facts["head"] = source.facts.get("head") or head or auto_class or _usual_head(source)
    class_names = class_names or label_names
    kind, former_classes = _class_of(head, source), list(source.config.id2label.values())
    settings = _configured(source, config or {}, output_size if head in _CLASSIFIERS else None, class_names)
    if source.is_saved:
        model = _empty(source, kind, settings, getattr(torch, dtype))
    else:
        is_renamed = bool(class_names) and _folded(former_classes) != _folded(settings.id2label.values())
        # An export's output layer gives the target's own units, and training needs standardised ones.
        is_scaled = vars(settings).pop("in_own_units", False)
        model = _loaded(source, kind, settings, getattr(torch, dtype), with_new_head=is_renamed or is_scaled)
    if source.changed_image_size and not source.is_saved:
        _try_image_size(model, source.changed_image_size)
    if stop_tokens:
        _answer_greedily(model, stop_tokens)
    source.configs = [model.config, *([model.generation_config] if model.can_generate() else [])]
    model.train()
    if gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if lora is not None:
        model = with_lora(model, lora, source, head in _CLASSIFIERS)
    if stop_tokens:  # Only for chat, since other kinds of stored run would round differently on a resume.
        use_faster_linear(model)
    return model


def _answer_greedily(model: Any, stop_tokens: Sequence[int]) -> None:
    """Gives a chat model the settings by which the run, `generate` and an export's `pipeline` all answer alike."""
    model.generation_config = transformers().GenerationConfig(
        do_sample=False,
        max_new_tokens=_ANSWER_TOKENS,
        eos_token_id=list(stop_tokens),
        pad_token_id=stop_tokens[0],  # The tokenizer's own may have been added without an embedding.
    )


def _usual_head(source: Source) -> str:
    fitting = [
        head for head in _CLASSIFIERS if type(source.config) in getattr(transformers(), head)._model_mapping
    ]
    return fitting[0] if source.classifies and fitting else (source.config.architectures or ["AutoModel"])[0]


def _class_of(head: str, source: Source) -> Any:
    library, config = transformers(), source.config
    kind = getattr(library, head, None) if "Model" in head or "For" in head else None
    if not hasattr(kind, "from_pretrained"):
        nearest = suggest(head, (name for name in dir(library) if name.startswith("AutoModel")))
        raise UsageError(f"model.head: transformers has no '{head}'. {nearest}")
    what = f"'{source.facts['name']}' is a {config.model_type} model"
    is_encoder = type(config) in library.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", 0)
    # An encoder would take this head too, and learn to copy the next token, which it can see.
    if head == "AutoModelForCausalLM" and is_encoder:
        raise UsageError(
            f"{what}, which sees later tokens, so it does not fit {head}. To predict masked words, use "
            "model.head=AutoModelForMaskedLM with data=dataset and a task of your own."
        )
    if type(config) not in getattr(kind, "_model_mapping", [type(config)]):
        raise UsageError(f"{what}, which does not fit {head}, as this data and task need.")
    return kind


def _configured(
    source: Source, changes: Mapping[str, Any], outputs: int | None, classes: Sequence[str] | None
) -> Any:
    config = source.config
    if outputs:
        config.num_labels, config.problem_type = outputs, None
        config.id2label = dict(enumerate(classes or (f"LABEL_{index}" for index in range(outputs))))
        config.label2id = {label: index for index, label in config.id2label.items()}
    for key, value in changes.items():
        if not hasattr(config, key):
            raise UsageError(f"Unknown key model.config.{key}. {suggest(key, config.to_dict())}")
        setattr(config, key, value)
    if outputs and source.uses("tokenizer"):
        # A causal model scores the last token that is not this one, so it must be what batches are padded with.
        padding = source.tokenizer.pad_token_id
        if changes.get("pad_token_id", padding) != padding and not source.is_saved:
            raise UsageError(f"model.config.pad_token_id must be the tokenizer's, {padding}. Leave it out.")
        config.pad_token_id = config.get_text_config().pad_token_id = padding
    return config


def _loaded(source: Source, kind: Any, config: Any, dtype: torch.dtype, with_new_head: bool) -> Any:
    """Returns the model with its pretrained weights. It refuses a body that would partly start at random."""
    model, report = source.load(
        kind,
        "weights",
        config=config,
        dtype=dtype,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        use_kernels=False,  # on a GPU it would fetch the Hub's, which a resumed model would then lack
    )
    new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    fresh = {name.rpartition(".")[0] for name in new}
    for name, layer in _output_layers(model).items() if with_new_head else ():
        if name not in fresh:  # its outputs stand for other classes
            layer.reset_parameters()
            fresh.add(name)
    modules = source.facts["new_modules"] = sorted(fresh)
    inner = [
        path for path in modules if path.startswith(f"{model.base_model_prefix}.") and "pooler" not in path
    ]
    if inner and model.base_model is not model:
        raise UsageError(
            f"The weights of '{source.facts['name']}' do not fit {inner[0]}, which would start at random. "
            "Check model.config."
        )
    for parameter in model.parameters():  # as a resume will have them: not mapped from a file, and aligned
        parameter.data = parameter.data.clone()
    return_freed_memory()  # The loader's threads would keep a model's worth of it.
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
    """Returns the model with uninitialised weights, for a checkpoint to fill."""
    from transformers.initialization import no_init_weights

    with quietly(), no_init_weights():
        if hasattr(kind, "from_config"):
            model = kind.from_config(config, dtype=dtype, trust_remote_code=False)
        else:
            model = kind._from_config(config, dtype=dtype)
    model.tie_weights()
    if source.has_file("generation_config.json"):
        model.generation_config = source.load(transformers().GenerationConfig, "generation config")
    return model


def _folded(classes: Iterable[Any]) -> list[str]:
    return [str(name).casefold() for name in classes]


def _output_layers(model: Any) -> dict[str, Any]:
    """Returns the layers of a classifier that have an output for each class, by name."""
    body = set(model.base_model.modules())
    return {
        name: layer
        for name, layer in model.named_modules()
        if layer not in body
        and isinstance(layer, nn.Linear | nn.Conv2d)
        and len(layer.weight) == model.config.num_labels
    }


@torch.no_grad()
def _try_image_size(model: Any, side: int) -> None:
    try:
        model.eval()(torch.zeros(1, getattr(model.config, "num_channels", 3), side, side, dtype=model.dtype))
    except (ValueError, RuntimeError) as error:
        raise UsageError(f"data.size: this model cannot take {side} pixels: {error}") from error
