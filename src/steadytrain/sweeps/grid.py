"""Lists a grid's jobs, and finds those that have nothing to do without composing each one's config.

Hydra takes 0.3 s to compose one. Jobs that differ only in plain values share one composition here, and the values
are set in it. Only a job whose saved config is exactly the result is passed over. Any other is started, and decides
for itself.
"""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf, open_dict

from steadytrain.config.arguments import key_of, quoted
from steadytrain.config.components import Config
from steadytrain.config.defaults import fill_in
from steadytrain.config.invocation import Invocation
from steadytrain.config.loading import give_optimizer_its_rate, load_config
from steadytrain.config.saved import differences
from steadytrain.config.secrets import Secrets
from steadytrain.files.redaction import without_known_secrets
from steadytrain.hardware.processes import Processes
from steadytrain.hardware.randomness import generators_preserved
from steadytrain.launch.context import ScratchRun
from steadytrain.launch.fingerprints import refusal_of_sweep
from steadytrain.launch.script import load_script
from steadytrain.runs import RunFolder, migrate
from steadytrain.sweeps.folder import SweepFolder, has_reached

# These keys say how the sweep is run, not what a job is.
_NOT_IDENTITY = ("run_dir", "launcher", "search", "trust", "until", "saved_code")


def identity_of(cfg: DictConfig, overrides: Iterable[str]) -> list[str]:
    """Returns the overrides that say what a job is. Reading them resolves them, so call `Secrets(cfg)` first."""
    identity = [
        without_known_secrets(override) for override in overrides if key_of(override) not in _NOT_IDENTITY
    ]
    # Hydra was given a branch as a config, not as an override.
    return [f"branch={quoted(cfg.branch)}", *identity] if cfg.get("branch") else identity


@dataclass
class GridJob:
    """A job before it is launched."""

    overrides: list[str]  # for Hydra
    identity: list[str] | None = None  # None if only the job can tell, as with ${hydra:job.num}
    path: Path | None = None
    until: int | None = None
    is_unchanged: bool = False  # it has begun, and with the config that it would get now
    config: Config | None = None  # that config, if it is unchanged

    def is_done(self, until: int | None) -> bool:
        """Returns whether the job has ended or reached `until` with an unchanged config, and so need not start."""
        if not (self.is_unchanged and self.path):
            return False
        record = (folder := RunFolder(self.path)).record()
        return record.has_ended or (until is not None and has_reached(folder, record, until))


def look_at(
    grid: Sequence[list[str]], master: DictConfig, loader: ConfigLoader, invocation: Invocation
) -> list[GridJob]:
    """Returns a `GridJob` for each list of overrides in the grid. Raises Hydra's error if one cannot be composed."""
    parser, sweep = OverridesParser.create(config_loader=loader), SweepFolder(master.hydra.sweep.dir)
    shared = set(grid[0]).intersection(*grid) if grid else set()
    options_of = cache(loader.get_group_options)

    @cache
    def if_plain(word: str) -> Override | None:
        override = parser.parse_override(word)
        is_plain = not (
            word in shared
            or "${" in word
            or override.package
            or override.is_delete()
            or override.is_hydra_override()
            or isinstance(override.value(), dict | list)
            or options_of(override.key_or_group)
        )
        return override if is_plain else None

    jobs, kinds = [GridJob(overrides) for overrides in grid], defaultdict(list)
    for job in jobs:
        kinds[tuple(key_of(word) if if_plain(word) else word for word in job.overrides)].append(job)
    for alike in kinds.values():
        cfg = loader.load_sweep_config(master, alike[0].overrides)
        with open_dict(cfg):
            del cfg["hydra"]
        Secrets(cfg)
        with suppress(Exception):  # here and below: the job will meet the same error, and report it
            give_optimizer_its_rate(cfg, alike[0].overrides, invocation)
        for job in alike:
            with suppress(Exception):
                for override in filter(None, map(if_plain, job.overrides)):
                    OmegaConf.update(cfg, override.key_or_group, override.value())
                job.identity = identity_of(cfg, OmegaConf.create(job.overrides, parent=cfg))
                job.path, job.until = sweep.path_of(job.identity), cfg.get("until")
                job.config = _config_if_same(RunFolder(job.path), cfg, invocation)
                job.is_unchanged = job.config is not None
    return jobs


def _config_if_same(folder: RunFolder, cfg: DictConfig, invocation: Invocation) -> Config | None:
    """Returns the config that the job would get, if the folder has the same one and no edit to its config.yaml."""
    if not (folder.record().exists and folder.config.exists()) or folder.is_config_edited():
        return None
    config, secrets = load_config(cfg, invocation)
    saved = migrate.upgraded_config(folder.settings())
    fill_in(config, saved, ())
    return None if differences(saved, secrets.hidden_in(config)) else config


def refuse_other_data(jobs: Sequence[GridJob], sweep: SweepFolder) -> None:
    """Raises if the data of finished jobs has changed. They do not start again, so each source is read once here."""
    done = {}
    for job in jobs:
        if job.config and job.path and job.is_done(None):
            source = {
                key: value for key, value in job.config["data"].items() if not isinstance(value, int | float)
            }
            done[repr(source)] = job.config, job.path
    for config, path in done.values():
        with tempfile.TemporaryDirectory() as scratch, generators_preserved():
            run = ScratchRun(
                config,
                Path(scratch),
                Processes(),
                past=RunFolder(path),
                has_state=True,
                allows_changed_data=True,
            )
            with suppress(Exception):  # The data may lie only where the jobs run.
                run.prepare_data(load_script().build_data)
        if run.changed_data:
            raise refusal_of_sweep(sweep.path, [f"the data ({run.changed_data})"])
