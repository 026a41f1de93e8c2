"""Fills in the settings that follow from others: which way is better for a metric, and how torch's schedulers run."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from steadytrain.config import live
from steadytrain.config.checking import locate
from steadytrain.config.components import Config, built_nodes, entries
from steadytrain.contracts.metrics import Ranks, known_mode, mode_for
from steadytrain.contracts.settings import Mode
from steadytrain.errors import UsageError
from steadytrain.runs import migrate
from steadytrain.runs.best import Criterion

log = logging.getLogger(__name__)


def built_by(key: str, node: Mapping[str, Any]) -> Any:
    """Returns the live object that a node carries, or else imports and returns its `_target_`."""
    return live.content_of(node) or locate(f"{key}._target_", node["_target_"])


def _modes_of_metrics(config: Config) -> dict[str, Mode]:
    metrics = entries(config, "metrics").items()
    return {
        name: node["mode"]
        for name, node in metrics
        if isinstance(node, Mapping) and node.get("mode") is not None
    }


def _declared_modes(config: Config) -> dict[str, Mode]:
    """Returns "min" or "max" for each metric that the task or the config's `metrics` gives a mode."""
    of_metrics = _modes_of_metrics(config)
    modes = {**getattr(built_by("task", config["task"]), "metric_modes", {}), **of_metrics}
    for name, mode in modes.items():
        if mode not in ("min", "max"):
            source = f"metrics.{name}.mode" if name in of_metrics else f"The task's metric_modes['{name}']"
            raise UsageError(f"{source} must be min or max, not {mode!r}.")
    return modes


def fill_in(config: Config, saved: Config | None, overridden: Collection[str]) -> None:
    """Sets in `config` each `mode` that was left open, and the defaults of torch's schedulers.

    A run that has begun keeps the modes in its `saved` config, unless the metric or its direction has changed.
    `saved` gets the modes that it lacks too, so that they do not count as changes. The command set `overridden`.
    """
    declared = _declared_modes(config)
    earlier = {key: node for key, (_, node) in built_nodes(saved or {}).items() if isinstance(node, dict)}
    for key, (_, node) in built_nodes(config).items():
        built, before = built_by(key, node), earlier.get(key, {})
        if isinstance(built, Ranks):  # a live object
            live.described(node)["mode"] = built.mode = built.mode or known_mode(built.metric, declared)
        elif isinstance(built, type) and issubclass(built, Ranks):
            usual = known_mode(metric := node.get("metric", built.metric), declared)
            if before.get("_target_") == node["_target_"]:
                before["mode"] = before.get("mode") or built.mode or migrate.UNSAVED_MODE
                is_redirected = known_mode(metric, declared | _modes_of_metrics(saved or {})) != usual
                if before.get("metric", built.metric) == metric and not is_redirected:
                    node["mode"] = node.get("mode") or before["mode"]
                elif node.get("mode") == before["mode"] and f"{key}.mode" not in overridden:
                    node["mode"] = None
            node["mode"] = node.get("mode") or built.mode or usual  # the start-up check refuses None
            _warn_if_unusual(key, node["mode"], metric, usual)
        elif key.endswith("scheduler") and "build" in node:
            if node.get("interval") is None and before.get("interval") and not config.get("resume"):
                node["interval"] = before["interval"]
            _leave_members_unbuilt(node["build"])
            _direct_torchs_plateau(key, node, before, declared)


def _direct_torchs_plateau(key: str, node: Config, before: Config, declared: Mapping[str, Mode]) -> None:
    """Sets the mode of a `ReduceLROnPlateau` to "max" where its metric needs that, since torch assumes "min"."""
    build, metric = node["build"], node.get("metric", "val/loss")
    if not (isinstance(build, dict) and str(build.get("_target_")).endswith(".ReduceLROnPlateau")):
        return
    usual = known_mode(metric, declared)
    if "mode" not in build and (before.get("build", {}).get("mode") if before else usual) == "max":
        build["mode"] = "max"
    _warn_if_unusual(f"{key}.build", build.get("mode", "min"), metric, usual)


def _warn_if_unusual(key: str, mode: Mode | None, metric: str, usual: Mode | None) -> None:
    if usual not in (None, mode):
        log.warning("%s.mode is %s, though the usual one for %s is %s.", key, mode, metric, usual)


def _leave_members_unbuilt(build: Any) -> None:
    """Marks the members of a `SequentialLR` as partials, since they can be built only once there is an optimizer."""
    for member in (build.get("schedulers") or ()) if isinstance(build, dict) else ():
        if isinstance(member, dict):
            member.setdefault("_partial_", True)
            _leave_members_unbuilt(member)


def sweep_criterion(cfg: DictConfig) -> Criterion:
    """Returns the metric and mode that rank a sweep's jobs. The config is unchecked, and a job reports its faults."""
    parts: Any = {
        key: OmegaConf.to_container(cfg[key]) if cfg.get(key) else {} for key in ("task", "metrics")
    }
    try:
        declared = _declared_modes(parts)
    except (UsageError, KeyError):
        declared = {}
    metric = str(cfg.checkpoint.metric)
    return Criterion(metric, mode_for(metric, cfg.checkpoint.get("mode") or known_mode(metric, declared)))
