"""Parses and checks the command line, and rewrites it into a form that Hydra accepts."""

import logging
import os
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore

from steadytrain.config.components import COMPONENTS, Config, entries
from steadytrain.config.secrets import hide_in_overrides
from steadytrain.config.trust import check_trusted, read_trusted
from steadytrain.errors import UsageError, import_optional
from steadytrain.files.limits import DEPTH, read_yaml_text, too_deep
from steadytrain.recorder.incidents import read_incident
from steadytrain.runs import RunFolder
from steadytrain.runs.code import KeptCode, check_usable
from steadytrain.runs.record import RunRecord

log = logging.getLogger(__name__)

_FROM_SAVED = ("resume", "branch", "replay")
_ONE_PATH = ("run_dir", *_FROM_SAVED)
_SWEEPABLE_PATHS = ("init_from", "data.path", "data.target", "model.name")
_FIXED_GROUPS = (
    "experiment",
    "launcher",
    "search",
    "debug",
    *(key for key, component in COMPONENTS.items() if component.is_fixed_group),
)

_HEAD_BYTES = 2**14
# Hydra stops looking at the first line that is neither blank nor such a directive.
_DIRECTIVE = re.compile(r"\s*(#\s*@.*)?")
_PACKAGE = re.compile(r"\s*#\s*@package\s+(\S+)\s*")


def key_of(override: str) -> str:
    """Returns the key that an override sets, without any leading `+`."""
    return override.partition("=")[0].lstrip("+")


def added_policies(override: str) -> list[str]:
    """Returns the policies that an override such as `+policy=[ema,spike]` adds, and none for any other override."""
    return re.findall(r"[^\s,\[\]]+", override.partition("=")[2]) if override.startswith("+policy=") else []


def _apart(override: str) -> list[str]:
    """Splits `+policy=[A,B]` into one override for each policy, and leaves other overrides as they are.

    Hydra takes only one addition to a group, an experiment's included, unless each has its own package.
    """
    is_swept = "," in re.sub(r"\[.*?\]", "", override)
    names = [] if is_swept else added_policies(override)
    return [f"+policy@policy.{name}={name}" for name in names] or [override]


def _with_run_dir(overrides: list[str]) -> list[str]:
    """Turns `hydra.run.dir` into `run_dir`, or Hydra would make the folder before a job had checked it."""
    kept = [override for override in overrides if key_of(override) != "hydra.run.dir"]
    chosen = [override.partition("=")[2] for override in overrides if override not in kept]
    if not chosen or os.path.normpath(chosen[-1].strip("'\"")) == ".":
        return kept  # "." is how people turn Hydra's folder off
    if "run_dir" in map(key_of, kept):
        raise UsageError("hydra.run.dir is another name for run_dir. Give only one of them.")
    return [*kept, f"run_dir={chosen[-1]}"]


def quoted(value: str) -> str:
    """Returns a value in single quotes, escaped for Hydra's override grammar."""
    return "'" + value.replace("'", "\\'") + "'"


@dataclass
class Arguments:
    """A command line, split into Hydra's flags and the overrides in a form that Hydra's grammar accepts."""

    flags: list[str]
    overrides: list[str]
    words: list[str] = field(default_factory=list)  # as they were given, but with a reference for each secret

    @classmethod
    def parse(cls, words: list[str]) -> "Arguments":
        """Parses the words after the program's name, and moves any secret among them to the environment."""
        overrides = [word for word in words if not word.startswith("-") and re.match(r"~|[+\w.@/]+=", word)]
        for override in overrides:  # Hydra's parser recurses
            if max(accumulate((char in "[{(") - (char in "]})") for char in override)) > DEPTH:
                raise too_deep(f"The override of {key_of(override)[:80]}")
        arguments = cls([word for word in words if word not in overrides], overrides)
        readable = list(map(arguments._quote, overrides))
        pairs = zip(overrides, readable, hide_in_overrides(readable), strict=True)
        safe = {word: hidden for word, before, hidden in pairs if hidden != before}
        arguments.words, overrides = (
            [safe.get(word, word) for word in given] for given in (words, overrides)
        )
        arguments.overrides = [arguments._quote(override) for override in _with_run_dir(overrides)]
        policies = [override for override in overrides if key_of(override) == "policy"]
        if len({override.startswith("+") for override in policies}) > 1:
            raise UsageError(
                f"Hydra would drop part of: {' '.join(policies)}. List them all in one policy=[...]."
            )
        if len(policies) > 1 or not arguments.is_sweep:  # a sweep's only `+policy` may be swept
            arguments.overrides = [part for override in arguments.overrides for part in _apart(override)]
        return arguments

    @property
    def is_sweep(self) -> bool:
        """Whether the command has `-m` or `--multirun`."""
        return bool({"-m", "--multirun"} & set(self.flags))

    @property
    def config_name(self) -> str:
        """The file of conf/ that Hydra starts from."""
        return self._flag("--config-name", "-cn") or "train"

    @property
    def config_dir(self) -> str | None:
        """The further folder of configs that the command names, if any."""
        return self._flag("--config-dir", "-cd")

    def _flag(self, *spellings: str) -> str | None:
        words = [part for word in self.flags for part in word.split("=", word.startswith("-"))]
        return next((value for name, value in reversed(list(pairwise(words))) if name in spellings), None)

    def _quote(self, override: str) -> str:
        """Quotes a value where needed. Hydra refuses bare accents and brackets, and paths are full of them."""
        key, _, value = override.partition("=")
        if not value or value == "null" or value[0] in "'\"" or "${" in value:
            return override
        if key_of(key) in _ONE_PATH:
            return f"{key}={quoted(value)}"
        if key_of(key) == "data.target" and value[0] + value[-1] == "[]":
            if re.search(r"['\"\[]", value[1:]):  # quoted by the user, or a sweep over lists
                return override
            return f"{key}=[{','.join(quoted(name.strip()) for name in value[1:-1].split(','))}]"
        if key_of(key) in _SWEEPABLE_PATHS or not (value.isascii() or value[0] in "[{"):
            return f"{key}={','.join(map(quoted, value.split(',') if self.is_sweep else [value]))}"
        return override

    def value(self, key: str) -> str | None:
        """Returns the text that the last override of `key` gives it, unquoted, or None if it is unset or null."""
        for override in reversed(self.overrides):
            if key_of(override) == key:
                value = override.partition("=")[2]
                return (
                    None
                    if value == "null"
                    else value[1:-1].replace("\\'", "'")
                    if value[:1] in "'\""
                    else value
                )
        return None

    def is_on(self, key: str) -> bool:
        """Returns whether the command sets `key` to true."""
        return (self.value(key) or "").lower() == "true"

    def check_files(self, conf: Path) -> None:
        """Checks the config files that the command names against the size limits, and checks their headers."""
        names, placed_by_header = [self.config_name], []
        for override in self.overrides:
            group, choices = key_of(override).partition("@")[0], override.partition("=")[2]
            chosen = [f"{group}/{choice}" for choice in re.findall(r"[\w./-]+", choices)[:100]]
            names += chosen
            if "@" not in key_of(override):
                placed_by_header += chosen
        for folder in filter(None, (str(conf), self.config_dir)):
            check_headers(Path(folder), placed_by_header)
            for name in names:
                with suppress(OSError, ValueError, yaml.YAMLError):  # Hydra reports these
                    read_yaml_text(Path(folder, f"{name.removesuffix('.yaml')}.yaml"))

    def start_from_saved_config(self) -> Config | None:
        """Has Hydra compose from the saved config for `resume`, `branch` or `replay`, and returns that config.

        This rewrites `flags` and `overrides`. For any other command it changes nothing and returns None.
        """
        resume, replay, trust = self.value("resume"), self.value("replay"), self.is_on("trust")
        if empty := [key for key in _FROM_SAVED if self.value(key) == ""]:
            raise UsageError(f"{empty[0]}= names no folder. Is a shell variable unset?")
        if len(given := [key for key in _FROM_SAVED if self.value(key)]) > 1:
            raise UsageError(f"{given[0]} and {given[1]} exclude each other.")
        if (resume or replay) and self.is_sweep:
            raise UsageError(
                "-m cannot go with resume or replay. To continue a sweep, repeat it with its run_dir."
            )
        if point := self._branch_point():
            check_trusted(point.config, point.source.config, point.source.path, trust, "trust=true")
            self.overrides = [override for override in self.overrides if key_of(override) != "branch"]
            saved = {**point.config, "branch": point.name, "run_dir": None}
            self._compose_from(_with_default_length(saved), point.source.record(), "branch")
            return saved
        if replay:
            incident = Path(replay).expanduser().resolve()
            read_incident(incident)
            for override in self.overrides:
                if key_of(override) not in ("replay", "trust", "trainer.device", "data.path", "parallel"):
                    raise UsageError(f"replay reruns an incident as it was, so it does not take {override}.")
            folder, path = RunFolder.existing(incident.parents[1], trust), incident / "config.yaml"
        elif resume:
            folder = RunFolder.existing(resume, trust, to_resume=True)
            path = folder.config
            # `settings` raises if the two files differ because the checksummed copy is damaged.
            if folder.is_config_edited() and folder.settings():
                log.warning("%s has been edited, and this resume applies the edit.", path)
            if Path(self.value("run_dir") or folder.path).resolve() != folder.path.resolve():
                raise UsageError(
                    "resume continues a run in its own folder. Name no other, or copy the folder first."
                )
        else:
            return None
        saved = read_trusted(path, folder.path, trust, "trust=true")
        self._compose_from({**_with_default_length(saved), "run_dir": str(folder.path)}, folder.record())
        return saved

    def _branch_point(self) -> Any:
        """Returns the `BranchPoint` that `branch=` names, or None."""
        if not (branch := self.value("branch")):
            return None
        history = import_optional("reproduce.history", "branch=")
        return history.find_point(branch, self.value("run_dir"), self.is_on("trust"))

    def code_to_use(self) -> KeptCode | None:
        """Returns the code that the run has kept, if the command has `saved_code=true`, and otherwise None."""
        if not self.is_on("saved_code"):
            return None
        if self.is_sweep:
            raise UsageError("saved_code cannot go with -m, whose launchers start processes of their own.")
        if point := self._branch_point():
            kept = KeptCode.read(point.source, point.code)
        elif resume := self.value("resume"):
            kept = KeptCode.latest(RunFolder.existing(resume, self.is_on("trust")))
        else:
            raise UsageError("saved_code=true needs resume=RUN or branch=RUN@STEP.")
        check_usable(kept, self.is_on("trust"), "trust=true")
        return kept

    def _hide_secrets_of(self, saved: Config) -> None:
        """Hides the secrets that `parse` could not know as such, since only the saved config shows it."""
        safe = hide_in_overrides(self.overrides, saved)
        hidden = {key_of(override): override for override in safe if override not in self.overrides}
        self.words = [hidden.get(key_of(word), word) for word in self.words]
        self.overrides = safe

    def _compose_from(self, saved: Config, record: RunRecord, kind: str = "resume") -> None:
        """Registers `saved` as Hydra's primary config, and rewrites the overrides so that they apply to it."""
        saved["policy"] = entries(saved, "policy")
        first_command = ((record.provenance and record.provenance.command) or "").replace("'", "").split()
        defaults: list[Any] = [{"policy": []}, "hydra_settings", "_self_"]
        self._hide_secrets_of(saved)
        overrides = []
        for override in self.overrides:
            key, _, value = override.lstrip("+").partition("=")
            if key == "parallel":
                saved.pop("parallel", None)
                defaults.insert(0, {"parallel": value})
            elif key in ("launcher", "search") and self.is_sweep:
                defaults.append({key: value})
            elif key == "logger":
                defaults.insert(0, {"logger": re.findall(r"[\w-]+", value)})
            elif override.startswith("+policy@"):
                # Adding one that the run has would put its settings back to their defaults.
                overrides += [] if key.rpartition(".")[2] in saved["policy"] else [override]
            elif override.startswith(("~", "hydra")):
                overrides.append(override)
            elif (key, value) == ("debug", "anomaly"):
                overrides += ["++trainer.debug=anomaly", "++trainer.compile=false"]
            elif key in _FIXED_GROUPS:
                if override not in first_command:
                    raise UsageError(
                        f"A {kind} cannot change {key} ({override}). Set single keys, add a policy with +policy=NAME, "
                        "drop one with policy.NAME=null, or start a new run from these weights with init_from=RUN."
                    )
            else:
                group, *rest = key.split(".")
                if (
                    group == "policy"
                    and len(rest) == 2
                    and value.startswith("{")
                    and rest[0] in saved["policy"]
                ):
                    # Hydra would merge the new map into the old.
                    saved["policy"] = {
                        **saved["policy"],
                        rest[0]: {**saved["policy"][rest[0]], rest[1]: None},
                    }
                overrides.append(f"++{key}={value}")  # the config check knows which keys are valid
        ConfigStore.instance().store("saved_run", {"defaults": defaults, **saved})
        self.flags, self.overrides = [*self.flags, "--config-name", "saved_run"], overrides


def _with_default_length(saved: Config) -> Config:
    """Makes a `max_epochs` that was left at its default depend on `max_steps` again.

    Otherwise a resume that lifts `max_steps` would leave the run without any limit.
    """
    trainer = saved.get("trainer") or {}
    default = None if trainer.get("max_steps") else trainer.get("default_epochs")
    if "default_epochs" not in trainer or trainer.get("max_epochs") != default:
        return saved
    return {**saved, "trainer": trainer | {"max_epochs": "${if_max_steps:null,${.default_epochs}}"}}


def check_headers(folder: Path, chosen: Collection[str]) -> None:
    """Refuses a `chosen` config file (group/name) whose `# @package` header Hydra would ignore.

    For the other files in `folder` it only warns, since a chosen file may or may not lead to them.
    """
    named = {folder / f"{name.removesuffix('.yaml')}.yaml" for name in chosen}
    for path in sorted({*named, *folder.glob("*/*.yaml")}):
        if fault := _fault_of(path, ".".join(path.parent.parts[len(folder.parts) :])):
            if path in named:
                raise UsageError(fault)
            log.warning("%s", fault)


def _fault_of(path: Path, default_package: str) -> str | None:
    """Returns a message if Hydra would ignore the file's `# @package` header, and otherwise None."""
    lines = []
    with suppress(OSError, ValueError):  # Hydra reports that
        if path.is_file():
            with path.open(encoding="utf-8", errors="replace") as file:
                lines = file.read(_HEAD_BYTES).splitlines()
    for at, line in enumerate(lines):
        if found := _PACKAGE.fullmatch(line.removeprefix("\ufeff")):
            is_default = found[1] in ("_group_", default_package)
            if is_default or all(map(_DIRECTIVE.fullmatch, lines[: at + 1])):
                return None
            obstacle = "a comment or other text" if at else "a byte order mark"
            return (
                f"{path}, line {at + 1}: Hydra ignores '{found[0].strip()}', because {obstacle} comes before it. "
                "Make it the very start of the file."
            )
    return None
