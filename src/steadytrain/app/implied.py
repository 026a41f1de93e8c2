"""Fills in the settings that follow from others: which way is better for a metric, and how torch's schedulers run."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from steadytrain.app import live
from steadytrain.app.checking import locate
from steadytrain.app.components import Config, built_nodes, entries
from steadytrain.errors import UsageError
from steadytrain.improvement import Ranks, known_mode, mode_for
from steadytrain.runs.best import Criterion
from steadytrain.values import Mode

log = logging.getLogger(__name__)


def _built_by(key: str, node: Mapping[str, Any]) -> Any:
    """The class, or the live object, of a node."""
    return live.content_of(node) or locate(f"{key}._target_", node["_target_"])


def _declared_modes(config: Config) -> dict[str, Mode]:
    modes = dict(getattr(_built_by("task", config["task"]), "metric_modes", {}))
    sources = dict.fromkeys(modes, "The task's metric_modes")
    for name, entry in entries(config, "metrics").items():
        if isinstance(entry, Mapping) and entry.get("mode") is not None:
            modes[name], sources[name] = entry["mode"], f"metrics.{name}.mode"
    if wrong := [name for name, mode in modes.items() if mode not in ("min", "max")]:
        raise UsageError(f"{sources[wrong[0]]} must give min or max for {wrong[0]}, not {modes[wrong[0]]!r}.")
    return modes


def fill_in(config: Config, saved: Config | None, overridden: Collection[str]) -> None:
    """A run that has begun keeps what it recorded in `saved`, unless it now ranks by another metric."""
    declared = _declared_modes(config)
    earlier = {key: node for key, (_, node) in built_nodes(saved or {}).items() if isinstance(node, dict)}
    for key, (_, node) in built_nodes(config).items():
        built, before = _built_by(key, node), earlier.get(key, {})
        if isinstance(built, Ranks):  # a live object
            live.described(node)["mode"] = built.mode = built.mode or known_mode(built.metric, declared)
        elif isinstance(built, type) and issubclass(built, Ranks):
            if before.get("_target_") == node["_target_"]:
                _follow_recorded_mode(node, before, built, f"{key}.mode" in overridden)
            usual = known_mode(metric := node.get("metric", built.metric), declared)
            node["mode"] = node.get("mode") or built.mode or usual  # the start-up check refuses None
            _warn_if_unusual(key, node["mode"], metric, usual)
        elif key.endswith("scheduler") and "build" in node:
            if node.get("interval") is None and before.get("interval") and not config.get("resume"):
                node["interval"] = before["interval"]
            _leave_members_unbuilt(node["build"])
            _direct_torchs_plateau(key, node, before, declared)


def _follow_recorded_mode(node: Config, before: Config, kind: type[Ranks], is_stated: bool) -> None:
    before["mode"] = before.get("mode") or kind.mode or "min"  # the default of older runs
    if before.get("metric", kind.metric) == node.get("metric", kind.metric):
        node["mode"] = node.get("mode") or before["mode"]
    elif node.get("mode") == before["mode"] and not is_stated:
        node["mode"] = None


def _direct_torchs_plateau(key: str, node: Config, before: Config, declared: Mapping[str, Mode]) -> None:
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
    """The members of a `SequentialLR` can be built only once there is an optimizer."""
    for member in (build.get("schedulers") or ()) if isinstance(build, dict) else ():
        if isinstance(member, dict):
            member.setdefault("_partial_", True)
            _leave_members_unbuilt(member)


def sweep_criterion(cfg: DictConfig) -> Criterion:
    """For a sweep, before any job has checked the config. A job reports what is wrong with it."""
    parts: Any = {
        key: OmegaConf.to_container(cfg[key]) if cfg.get(key) else {} for key in ("task", "metrics")
    }
    try:
        declared = _declared_modes(parts)
    except (UsageError, KeyError):
        declared = {}
    metric = str(cfg.checkpoint.metric)
    return Criterion(metric, mode_for(metric, cfg.checkpoint.get("mode") or known_mode(metric, declared)))
