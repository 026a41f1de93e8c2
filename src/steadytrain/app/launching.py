"""Starts Hydra, runs each job that it composes, and turns the result into an exit code."""

import hashlib
import logging
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import dropwhile
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from steadytrain.app import sweeping
from steadytrain.app.arguments import Arguments, key_of
from steadytrain.app.checking import interpolated_keys, resolve
from steadytrain.app.console import import_from_working_folder, log_to_console, report_error
from steadytrain.app.job import Job
from steadytrain.app.saved_config import leaves
from steadytrain.engine import Outcome
from steadytrain.errors import UsageError, suggest
from steadytrain.processes import connect, disconnect, torchrun_agent, under_torchrun

log = logging.getLogger(__name__)

# A saved config is resolved, so nothing in it refers to the user's own keys any more.
_saved_keys: list[str] = []


def run_job(cfg: DictConfig, train: Callable[[Job], Outcome]) -> float | None:
    """Returns the best value of `checkpoint.metric`, which a sweeper optimises."""
    with _hydra_full_error(os.environ.get("STEADYTRAIN_FULL_ERROR")):
        import_from_working_folder()
        own_keys = {*interpolated_keys(cfg), *_saved_keys}
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            log_to_console()
            return sweeping.run_sweep_job(cfg, train, own_keys)
        try:
            processes, config = connect(), resolve(cfg)
            path = processes.on_main(lambda: config.get("run_dir") or _new_folder())
            job = Job(config, Path(str(path)), processes)
            outcome = job.execute(train, own_keys)
        except UsageError as error:
            sys.exit(report_error(error))
        if outcome.exit_code:
            sys.exit(outcome.exit_code)
        return sweeping.objective(job, outcome)


def launch(main: Callable[[], Any], conf: Path) -> None:
    """Runs `main`, which is Hydra's, on this process's command line."""
    log_to_console(os.environ.get("RANK", "0") == "0")
    import_from_working_folder()
    code, arguments = 0, Arguments([], [])
    try:
        arguments = _prepare()
        # Hydra would otherwise print errors in its own way, and exit with 1.
        with _hydra_full_error("1"):
            main()
    except SystemExit as leaving:
        code = int(leaving.code or 0)
    except KeyboardInterrupt:
        code = 130
    except (HydraException, OmegaConfBaseException) as error:
        explained = UsageError(_explain(error, arguments, conf))
        explained.__cause__ = error
        code = report_error(explained)
    except Exception as error:
        code = report_error(error)
    code = sweeping.finish_sweep(code)
    if code != 1:  # after a failure the other processes may never answer
        disconnect()
    sys.exit(code)


def _prepare() -> Arguments:
    program = os.environ.pop("STEADYTRAIN_ENTRY", None) or f"python {shlex.quote(sys.argv[0])}"
    if (agent := torchrun_agent()) and sys.argv[0] in (words := agent.cmdline()):
        flags = dropwhile(lambda word: not word.startswith("--"), words[: words.index(sys.argv[0])])
        program = shlex.join(["torchrun", *flags, sys.argv[0]])
    arguments = Arguments.parse(sys.argv[1:])
    if arguments.is_sweep and under_torchrun():
        raise UsageError(
            "-m cannot run under torchrun. Start each job with its own torchrun, or sweep with launcher=slurm."
        )
    # In the environment, because a launcher's jobs run in other processes.
    os.environ.update(
        STEADYTRAIN_PROGRAM=shlex.join(
            [*shlex.split(program), *(flag for flag in arguments.flags if flag not in ("-m", "--multirun"))]
        ),
        STEADYTRAIN_COMMAND=f"{program} {shlex.join(sys.argv[1:])}".strip(),
        STEADYTRAIN_FULL_ERROR=os.environ.get("HYDRA_FULL_ERROR", "0"),
        STEADYTRAIN_INVOCATION=_new_folder(),
    )
    _saved_keys[:] = arguments.start_from_saved_config() or ()
    sys.argv[1:] = [*arguments.overrides, *arguments.flags]
    OmegaConf.register_new_resolver("if_model", _if_model, replace=True)
    OmegaConf.register_new_resolver("sweep_dir", _sweep_dir, replace=True)
    return arguments


def _if_model(names: Any, then: Any, otherwise: Any, *, _root_: Any) -> Any:
    """`${if_model:[LSTM],20,0.1}` is 20 if the model's class is LSTM."""
    return then if str(_root_.model.get("_target_")).rpartition(".")[2] in names else otherwise


def _sweep_dir(run_dir: Any) -> str:
    return os.path.abspath(os.path.expanduser(run_dir or os.environ["STEADYTRAIN_INVOCATION"]))


def _new_folder() -> str:
    """Under torchrun the name follows from the agent, so that restarted workers find their run."""
    agent = torchrun_agent()
    began, unique = (
        (agent.create_time(), f"{os.uname().nodename}{agent.pid}".encode())
        if agent
        else (time.time(), os.urandom(8))
    )
    return f"outputs/{time.strftime('%Y-%m-%d_%H-%M-%S', time.localtime(began))}_{hashlib.sha256(unique).hexdigest()[:6]}"


@contextmanager
def _hydra_full_error(value: str | None) -> Iterator[None]:
    before = os.environ.get("HYDRA_FULL_ERROR", "0")
    os.environ["HYDRA_FULL_ERROR"] = value or "0"
    try:
        yield
    finally:
        os.environ["HYDRA_FULL_ERROR"] = before


def _explain(error: Exception, arguments: Arguments, conf: Path) -> str:
    message = str(error).split("\n\nConfig search path")[0].split("\nSee https://")[0].strip()
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"There is no {group} named '{name}'. {suggest(name, error.options)}"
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
    flags = dict(zip(arguments.flags, arguments.flags[1:], strict=False))
    if extra := flags.get("--config-dir") or flags.get("-cd"):
        choices.append(f"hydra.searchpath=['file://{Path(extra).absolute()}']")
    with initialize_config_dir(str(conf.resolve()), version_base="1.3"):
        try:
            cfg = compose("train", choices)
        except HydraException:
            cfg = compose("train")
    return [key for key, _ in leaves(OmegaConf.to_container(cfg))]
