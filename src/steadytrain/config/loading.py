"""`load_config`, the one way from a command, from Hydra or from a saved run to a config that can be built.

The rest of this file composes conf/ with Hydra, and puts Hydra's errors in plain words.
"""

import copy
import logging
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from steadytrain.config import live
from steadytrain.config.arguments import Arguments, key_of
from steadytrain.config.checking import check_config
from steadytrain.config.components import Config
from steadytrain.config.defaults import fill_in
from steadytrain.config.invocation import Invocation
from steadytrain.config.paths import make_paths_absolute
from steadytrain.config.resolvers import register_resolvers
from steadytrain.config.secrets import Secrets
from steadytrain.errors import UsageError, missing_extra, suggest
from steadytrain.files.trees import leaves
from steadytrain.runs.folder import refuse_url

log = logging.getLogger(__name__)

_NOT_A_NAME = "Config group override must be a string"  # a plain ValueError of Hydra's
_PLUGINS = {("hydra/launcher", "joblib"), ("hydra/launcher", "submitit"), ("hydra/sweeper", "optuna")}
_CLASS_GROUPS = ("data", "task", "model", "optimizer", "scheduler", "update")


def load_config(
    source: Arguments | DictConfig | Config,
    invocation: Invocation | None = None,
    *,
    overrides: Sequence[str] = (),
    nodes: Mapping[str, Config] | None = None,
    only: Collection[str] = (),
) -> tuple[Config, Secrets]:
    """Returns a plain, resolved and checked config, and the secrets that must be kept out of its saved copy.

    The source is a command that is still to be composed, what Hydra has composed from `overrides`, or a saved config.
    `nodes` carry live objects, and replace the config's nodes at the same keys. With `only`, just those top-level
    keys are resolved and nothing is checked, so a tool needs neither the secrets nor the classes of the others.

    Defaults such as `checkpoint.mode` depend on what a run's folder holds already. So unless the source is a saved
    config, the caller passes the result to `fill_in` once it has read the folder.
    """
    if isinstance(source, Arguments):
        assert invocation is not None
        read_command(source, invocation)
        source, overrides = _compose_command(source, invocation.conf), source.overrides
    cfg = source if isinstance(source, DictConfig) else OmegaConf.create(source)
    secrets = Secrets(cfg)  # First, so that no message or file can show one.
    if invocation:
        give_optimizer_its_rate(cfg, overrides, invocation)
    unresolved: Any = OmegaConf.to_container(cfg)
    config = unresolved | {key: resolve(cfg[key]) for key in only if cfg[key]} if only else resolve(cfg)
    for key, node in (nodes or {}).items():
        live.put(config, key, node)
    if only:
        return config, secrets

    if absent := live.descriptions(config):
        raise live.not_given(absent, "fit")
    refuse_url(config.get("init_from") or "")
    make_paths_absolute(config)
    # A saved config has no interpolations left to show which of the user's own keys are in use, so all are allowed.
    check_config(
        config, {*_interpolated_keys(unresolved), *invocation.saved_keys} if invocation else config.keys()
    )
    if not isinstance(source, DictConfig):
        fill_in(config, copy.deepcopy(live.described(config)), ())
    return config, secrets


def read_command(arguments: Arguments, invocation: Invocation) -> None:
    """Fills in `invocation` from the command. For a resume, branch or replay, points Hydra at the saved config."""
    arguments.check_files(invocation.conf)
    invocation.overridden, invocation.flags = tuple(map(key_of, arguments.overrides)), tuple(arguments.flags)
    invocation.saved_keys = tuple(arguments.start_from_saved_config() or ())
    invocation.command = shlex.join([*invocation.called_as, *arguments.words])
    register_resolvers(invocation)


def resolve(cfg: DictConfig) -> Config:
    """Returns the config as plain dicts and lists, with each interpolation replaced by its value."""
    try:
        config: Any = OmegaConf.to_container(cfg, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        problem = str(error).splitlines()[0]
        if unset := re.search(r"Environment variable '(\w+)' not found", problem):
            problem = (
                f"{unset[0]}. A run stores no secret, so set it, as in: export {unset[1]}=... "
                f"A resume also takes the setting again: {error.full_key}=..."
            )
        raise UsageError(f"{error.full_key}: {problem}") from error
    config.pop("tuned", None)  # Only interpolations read a model's tuned defaults.
    return config


def _interpolated_keys(unresolved: Config) -> set[str]:
    """Returns the top-level keys that interpolations refer to. A key that the user has added is valid only then."""
    return set(re.findall(r"\$\{(?:oc\.select:)?\s*\.*(\w+)", str(unresolved)))


def timeout_in(config: DictConfig | Config) -> float | None:
    """Returns `parallel.timeout_minutes` from an unchecked config, or None if it is unusable.

    The processes need it to connect, and they must connect before they can agree on any error in the config.
    """
    with suppress(OmegaConfBaseException, KeyError, TypeError):
        minutes = config["parallel"]["timeout_minutes"]
        return minutes if isinstance(minutes, int | float) and minutes < 10**6 else None
    return None


def give_optimizer_its_rate(cfg: DictConfig, overrides: Sequence[str], invocation: Invocation) -> None:
    """Replaces an experiment's learning rate in `cfg` with the optimizer's own, if the command chose another one."""
    if rate := uphold_choices(overrides, Arguments(list(invocation.flags), []), invocation.conf):
        cfg.merge_with_dotlist(rate)
        log.info(
            "The experiment's rate is for another optimizer, so this one takes its own. Set optimizer.lr to change it."
        )


def uphold_choices(overrides: Sequence[str], arguments: Arguments, conf: Path) -> list[str]:
    """Keeps an experiment from overruling the groups that the command chose, as it otherwise does in Hydra.

    That would mislabel the run, so an overruled class is refused. If the experiment's learning rate is meant for
    another optimizer, this returns the override that restores the chosen optimizer's own, and otherwise none.
    """
    chosen = {key_of(override): override for override in overrides}
    groups = [group for group in _CLASS_GROUPS if group in chosen]
    if "experiment" not in chosen or not groups:
        return []

    def nodes_with(*keys: str) -> dict[str, Any]:
        cfg = _compose(arguments.config_name, [chosen[key] for key in keys], arguments, conf)
        config: Any = OmegaConf.to_container(cfg)
        return {group: config.get(group) or {} for group in groups}

    with_experiment, alone = nodes_with("experiment", *groups), nodes_with(*groups)
    classes = {group: _class_of(group, with_experiment[group], alone[group], chosen) for group in groups}
    if "optimizer" not in groups or "optimizer.lr" in chosen:
        return []
    rate = alone["optimizer"].get("lr")
    if with_experiment["optimizer"].get("lr") == rate:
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


def _compose_command(arguments: Arguments, conf: Path) -> DictConfig:
    try:
        return _compose(arguments.config_name, arguments.overrides, arguments, conf)
    except Exception as error:
        if is_config_error(error):
            raise UsageError(explain(error, arguments, conf)) from None
        raise


def _compose(name: str, overrides: list[str], arguments: Arguments, conf: Path) -> DictConfig:
    """Composes a config with a Hydra of its own, and then restores any Hydra that the caller has started."""
    if extra := arguments.config_dir:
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
    """Returns whether Hydra or OmegaConf raised the error, so that `explain` applies to it."""
    return isinstance(error, HydraException | OmegaConfBaseException) or str(error).startswith(_NOT_A_NAME)


def explain(error: Exception, arguments: Arguments, conf: Path) -> str:
    """Returns an error of Hydra's or OmegaConf's in plain words, with a way to fix it where one is known."""
    message = str(error).split("\n\nConfig search path")[0].split("\nSee https://")[0].strip()
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        if (group, name.partition("_")[0]) in _PLUGINS:
            return str(missing_extra(f"Hydra's plugin {name}", "sweeps", "This sweep"))
        return f"There is no {group} named '{name}'. {suggest(name, error.options)}"
    if match := re.match(r"Multiple values for (\w+)\.", message):
        return f"{message}\nOn the command line, write {match[1]}=NAME, without the +."
    if message.startswith(_NOT_A_NAME):
        groups = [
            key_of(override)
            for override in arguments.overrides
            if re.fullmatch(r"\w+=(null|true|false|[\d.]+)", override, re.I)
        ]
        group = next((candidate for candidate in groups if (conf / candidate).is_dir()), "")
        names = ", ".join(sorted(path.stem for path in (conf / group).glob("*.yaml")))
        return f"{group} takes a name: {names}. To go without, leave it out, or name an empty file of conf/{group}/."
    if match := re.search(r"Could not override '([^']+)'", message):
        key = match[1]
        if (
            key.startswith("policy.")
            and (conf / "policy" / f"{key.split('.')[1]}.yaml").exists()
            and f"policy.{key.split('.')[1]}._target_" not in _keys(arguments, conf)
        ):
            return f"{key}: that policy is not on. Add it with +policy={key.split('.')[1]}."
        groups = [folder.name for folder in conf.iterdir() if folder.is_dir()]
        if key in (keys := _keys(arguments, conf)):
            return f"{key} is a map already, and this override would add keys to it. To do that, write +{key}=..."
        return f"Unknown key {key}. {suggest(key, [*keys, *groups])} To add a new key, write +{key}=..."
    if type(error).__name__ == "OverrideParseException":
        return f"Cannot read the override {getattr(error, 'override', '')}: {message}\nQuote a value with special characters: \"key='a=b,c'\"."
    cause = str(error.__cause__ or "").partition("\n")[0]
    return f"{message}\n{cause}" if cause and cause not in message else message


def _keys(arguments: Arguments, conf: Path) -> list[str]:
    """Returns the dotted keys of the config that the command's choice of groups gives, for suggestions."""
    choices = [
        re.sub(r"^([^\[,]*),.*", r"\1", override)
        for override in arguments.overrides
        if (conf / key_of(override).partition("@")[0]).is_dir()
    ]
    try:
        cfg = _compose("train", choices, arguments, conf)
    except HydraException:
        cfg = _compose("train", [], arguments, conf)
    return [key for key, _ in leaves(OmegaConf.to_container(cfg))]
