"""Composing conf/ with Hydra, and its errors in plain words."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from steadytrain.app.arguments import Arguments, key_of
from steadytrain.app.invocation import Invocation
from steadytrain.app.secrets import Secrets
from steadytrain.errors import UsageError, suggest
from steadytrain.values import leaves

log = logging.getLogger(__name__)

_NOT_A_NAME = "Config group override must be a string"  # a plain ValueError of Hydra's
_CLASS_GROUPS = ("data", "task", "model", "optimizer", "scheduler", "update")


def settle(cfg: DictConfig, overrides: Sequence[str], invocation: Invocation) -> Secrets:
    """Does what must come before a config is resolved: finds its secrets, and upholds the groups that were chosen."""
    secrets = Secrets(cfg)
    if invocation.conf and (
        rate := uphold_choices(overrides, Arguments(list(invocation.flags), []), invocation.conf)
    ):
        cfg.merge_with_dotlist(rate)
        log.info(
            "The experiment's rate is for another optimizer, so this one takes its own. Set optimizer.lr to change it."
        )
    return secrets


def uphold_choices(overrides: Sequence[str], arguments: Arguments, conf: Path) -> list[str]:
    """In Hydra an experiment's values win over a group that the command chose, which would mislabel the run.

    This refuses a class that is overruled, and returns the override that gives an optimizer its own rate.
    """
    chosen = {key_of(one): one for one in overrides}
    groups = [group for group in _CLASS_GROUPS if group in chosen]
    if "experiment" not in chosen or not groups:
        return []

    def nodes_with(*keys: str) -> dict[str, Any]:
        cfg = _compose(
            arguments.flag("--config-name") or "train", [chosen[key] for key in keys], arguments, conf
        )
        config: Any = OmegaConf.to_container(cfg)
        return {group: config.get(group) or {} for group in groups}

    both, own = nodes_with("experiment", *groups), nodes_with(*groups)
    classes = {group: _class_of(group, both[group], own[group], chosen) for group in groups}
    if "optimizer" not in groups or "optimizer.lr" in chosen:
        return []
    rate = own["optimizer"].get("lr")
    if both["optimizer"].get("lr") == rate:
        return []
    if nodes_with("experiment")["optimizer"]["_target_"] == classes["optimizer"]:
        return []
    return [f"optimizer.lr={'null' if rate is None else repr(rate)}"]


def _class_of(group: str, with_experiment: Any, alone: Any, chosen: dict[str, str]) -> str | None:
    """Returns the class that a chosen group ends up with, and refuses one that the experiment has put in its place."""
    if override := chosen.get(f"{group}._target_"):
        return override.partition("=")[2]
    named: str | None = with_experiment.get("_target_")
    if (meant := alone.get("_target_")) and named != meant:
        raise UsageError(
            f"{chosen['experiment']} names the class {named}, which would take the place of {chosen[group]}. "
            f"Say which you mean: {group}._target_={meant} or {group}._target_={named}."
        )
    return named


def compose_config(arguments: Arguments, conf: Path) -> DictConfig:
    try:
        return _compose(arguments.flag("--config-name") or "train", arguments.overrides, arguments, conf)
    except Exception as error:
        if is_config_error(error):
            raise UsageError(explain(error, arguments, conf)) from None
        raise


def _compose(name: str, overrides: list[str], arguments: Arguments, conf: Path) -> DictConfig:
    """It leaves alone a Hydra that the caller has started."""
    if extra := arguments.flag("--config-dir") or arguments.flag("-cd"):
        if not Path(extra).is_dir():
            raise UsageError(f"The config folder {extra} does not exist.")
        overrides = [*overrides, f"hydra.searchpath=['file://{Path(extra).absolute()}']"]
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(conf.resolve()), version_base="1.3"):
            return compose(name, overrides)
    finally:
        GlobalHydra.instance().hydra = callers


def is_config_error(error: Exception) -> bool:
    return isinstance(error, HydraException | OmegaConfBaseException) or str(error).startswith(_NOT_A_NAME)


def explain(error: Exception, arguments: Arguments, conf: Path) -> str:
    message = str(error).split("\n\nConfig search path")[0].split("\nSee https://")[0].strip()
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"There is no {group} named '{name}'. {suggest(name, error.options)}"
    if match := re.match(r"Multiple values for (\w+)\.", message):
        return f"{message}\nOn the command line, write {match[1]}=NAME, without the +."
    if message.startswith(_NOT_A_NAME):
        groups = [
            key_of(one) for one in arguments.overrides if re.fullmatch(r"\w+=(true|false|[\d.]+)", one, re.I)
        ]
        group = next((one for one in groups if (conf / one).is_dir()), "")
        return (
            f"{group} takes a name: {', '.join(sorted(path.stem for path in (conf / group).glob('*.yaml')))}."
        )
    if match := re.search(r"Could not override '([^']+)'", message):
        key = match[1]
        if (
            key.startswith("policy.")
            and (conf / "policy" / f"{key.split('.')[1]}.yaml").exists()
            and f"policy.{key.split('.')[1]}._target_" not in _keys(arguments, conf)
        ):
            return f"{key}: that policy is not on. Add it with +policy={key.split('.')[1]}."
        groups = [folder.name for folder in conf.iterdir() if folder.is_dir()]
        return f"Unknown key {key}. {suggest(key, [*_keys(arguments, conf), *groups])} To add a new key, write +{key}=..."
    if type(error).__name__ == "OverrideParseException":
        return f"Cannot read the override {getattr(error, 'override', '')}: {message}\nQuote a value with special characters: \"key='a=b,c'\"."
    cause = str(error.__cause__ or "").partition("\n")[0]
    return f"{message}\n{cause}" if cause and cause not in message else message


def _keys(arguments: Arguments, conf: Path) -> list[str]:
    """The keys that the command's choice of groups has."""
    choices = [
        re.sub(r"^([^\[,]*),.*", r"\1", one)
        for one in arguments.overrides
        if (conf / key_of(one).partition("@")[0]).is_dir()
    ]
    try:
        cfg = _compose("train", choices, arguments, conf)
    except HydraException:
        cfg = _compose("train", [], arguments, conf)
    return [key for key, _ in leaves(OmegaConf.to_container(cfg))]
