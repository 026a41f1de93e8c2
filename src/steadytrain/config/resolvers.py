"""The resolvers that a config can call. `import steadytrain` registers them, so this must not import torch."""

import os
from collections.abc import Callable
from typing import Any

from omegaconf import OmegaConf

PRETRAINED = "steadytrain.huggingface.pretrained_model"  # the `_target_` of model=hf
_SHIPPED = ("AWDLSTM", "CNN", "LSTM", "MLP", "Seq2Seq", "Tabular", "Transformer")
# `${if_lora:A,B}` is A if the condition holds of the config, and otherwise B.
_CONDITIONS: dict[str, Callable[[Any], bool]] = {
    "if_pretrained": lambda cfg: cfg.model.get("_target_") == PRETRAINED,
    "if_lora": lambda cfg: cfg.model.get("lora") is not None,
    "if_max_steps": lambda cfg: cfg.trainer.get("max_steps") is not None,
    "if_regression": lambda cfg: str(cfg.task.get("_target_")).endswith("Regression"),
}


def register_resolvers(invocation: Any = None) -> None:
    """Registers the resolvers with OmegaConf. A command passes its `Invocation`, which names its default folder."""

    def sweep_dir(run_dir: Any) -> str:
        default = invocation.new_folder if invocation else "outputs"
        return os.path.abspath(os.path.expanduser(run_dir or default))

    resolvers = {name: _choice_by(holds) for name, holds in _CONDITIONS.items()}
    resolvers |= {"if_model": _if_model, "best_mode": _best_mode, "sweep_dir": sweep_dir}
    resolvers["invocation"] = lambda: invocation
    for name, resolver in resolvers.items():
        if invocation or not OmegaConf.has_resolver(name):  # an import replaces nothing
            OmegaConf.register_new_resolver(name, resolver, replace=True)


def _choice_by(holds: Callable[[Any], bool]) -> Callable[..., Any]:
    return lambda then, otherwise, *, _root_: then if holds(_root_) else otherwise


def _if_model(names: Any, then: Any, otherwise: Any, *, _root_: Any) -> Any:
    """Resolves `${if_model:[LSTM,mine.Net],20,0.1}` to 20 for the listed models, and to 0.1 for others.

    The bare name of a shipped model, such as LSTM, does not match a user's class of the same name.
    """
    target = str(_root_.model.get("_target_"))
    package, _, name = target.rpartition(".")
    is_namesake = name in _SHIPPED and not f"{package}.".startswith("steadytrain.models.")
    return then if target in names or (name in names and not is_namesake) else otherwise


def _best_mode(*, _root_: Any) -> str:
    """Resolves `${best_mode:}` to "min" or "max", whichever is better for `checkpoint.metric`, for a sweeper."""
    from steadytrain.config.defaults import sweep_criterion

    return sweep_criterion(_root_).mode
