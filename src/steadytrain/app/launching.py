"""Starts Hydra, runs each job that it composes, and turns the result into an exit code."""

import importlib
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import dropwhile
from pathlib import Path
from typing import Any, NoReturn, cast

from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from steadytrain.app import sweeping
from steadytrain.app.arguments import Arguments, key_of
from steadytrain.app.checking import interpolated_keys, resolve
from steadytrain.app.collector import present_objects_frozen
from steadytrain.app.components import timeout_in
from steadytrain.app.composing import explain, is_config_error, settle, uphold_choices
from steadytrain.app.console import (
    import_from_working_folder,
    log_to_console,
    outliving_readers,
    report_error,
    wants_full_error,
)
from steadytrain.app.invocation import Invocation
from steadytrain.app.job import Job
from steadytrain.app.resolvers import register_resolvers
from steadytrain.app.saved_code import code_in_use, switch_to
from steadytrain.app.script import COMMAND, load_script
from steadytrain.app.slurm import refuse_copies
from steadytrain.engine import Outcome
from steadytrain.errors import UsageError
from steadytrain.processes import connect, disconnect, is_first_to_say, torchrun_agent, under_torchrun
from steadytrain.runs.code import KeptCode


def run_job(cfg: DictConfig, train: Callable[[Job], Outcome]) -> float | None:
    """Returns the best value of `checkpoint.metric`, which a sweeper optimises."""
    hydra = HydraConfig.get()
    invocation = OmegaConf.select(cast(DictConfig, hydra), "invocation") or Invocation()
    invocation.trains_in_folder = hydra.job.chdir
    own_keys = {*interpolated_keys(cfg), *invocation.saved_keys}
    os.chdir(hydra.runtime.cwd)  # where the config's paths start, and which `hydra.job.chdir` has left
    import_from_working_folder()
    if hydra.mode == RunMode.MULTIRUN:
        log_to_console()
        return sweeping.run_sweep_job(cfg, train, own_keys, invocation)
    try:
        job = _single_job(cfg, hydra, invocation)
        outcome = job.execute(train, own_keys)
    except UsageError as error:
        sys.exit(report_error(error, invocation.full_error, is_first_to_say))
    if outcome.exit_code:
        sys.exit(outcome.exit_code)
    return sweeping.objective(job, outcome)


def _single_job(cfg: DictConfig, hydra: HydraConf, invocation: Invocation) -> Job:
    overrides: Any = OmegaConf.to_container(hydra.overrides.task)
    if "search=halving" in overrides:
        raise UsageError("search=halving chooses among the jobs of a sweep. Add -m.")
    secrets = settle(cfg, overrides, invocation)
    config = resolve(cfg)
    processes, default = connect(timeout_in(config)), invocation.new_folder
    if os.path.abspath(hydra.run.dir) != hydra.runtime.cwd:  # a config file has set it
        default = hydra.run.dir
        with suppress(OSError):  # Hydra has made it; if it is empty, that is for the job to do
            os.rmdir(default)
    path = processes.on_main(lambda: config.get("run_dir") or default)
    return Job(config, Path(str(path)), processes, invocation, secrets)


@outliving_readers()
def launch(main: Callable[[], Any], conf: Path) -> None:
    """Runs `main`, which is Hydra's, on this process's command line."""
    log_to_console(os.environ.get("RANK", "0") == "0")
    import_from_working_folder()
    code, arguments, invocation = 0, Arguments([], []), Invocation(full_error=wants_full_error(), conf=conf)
    try:
        arguments = Arguments.parse(sys.argv[1:])
        sys.argv[1:] = arguments.words
        if (kept := arguments.code_to_use()) and not code_in_use():
            _launch_again(kept)
        _hand_to_hydra(arguments, invocation, conf)
        with _hydra_raising_errors(), present_objects_frozen():
            main()
    except SystemExit as leaving:
        code = int(leaving.code or 0)
    except KeyboardInterrupt:
        code = 130
    except Exception as error:
        shown = error
        if is_config_error(error):
            shown = UsageError(explain(error, arguments, conf))
            shown.__cause__ = error
        code = report_error(shown, invocation.full_error)
    code = sweeping.finish_sweep(invocation, code)
    if code != 1:  # after a failure the other processes may never answer
        disconnect()
    sys.exit(code)


def _launch_again(kept: KeptCode) -> NoReturn:
    """The kept src/train.py starts over, on the same command line, and exits."""
    switch_to(kept)
    importlib.import_module(load_script.__module__).load_script("__main__")
    sys.exit()


def _hand_to_hydra(arguments: Arguments, invocation: Invocation, conf: Path) -> None:
    """Fills in the invocation, and rewrites the command line for Hydra, which reads only that."""
    program = _program()
    only_shows = any(flag.partition("=")[0] in ("--cfg", "-c") for flag in arguments.flags)
    arguments.check_files(conf)
    if arguments.is_sweep and under_torchrun():
        raise UsageError(
            "-m cannot run under torchrun. Start each job with its own torchrun, or sweep with launcher=slurm."
        )
    if not only_shows:
        script = "-m steadytrain train" if sys.argv[0] == COMMAND else shlex.quote(sys.argv[0])
        refuse_copies(arguments, f"{script} {shlex.join(sys.argv[1:])}")
    invocation.program = shlex.join(
        [*program, *(flag for flag in arguments.flags if flag not in ("-m", "--multirun"))]
    )
    invocation.overridden, invocation.flags = tuple(map(key_of, arguments.overrides)), tuple(arguments.flags)
    invocation.saved_keys = tuple(arguments.start_from_saved_config() or ())
    invocation.command = shlex.join([*program, *arguments.words])
    register_resolvers(invocation)
    sys.argv[1:] = [
        *arguments.overrides,
        *(
            uphold_choices(arguments.overrides, arguments, conf)
            if only_shows
            else ["+hydra.invocation=${invocation:}"]
        ),
        *arguments.flags,
    ]


def _program() -> list[str]:
    name = sys.argv[0]
    if (agent := torchrun_agent()) and name in (words := agent.cmdline()):
        return [
            "torchrun",
            *dropwhile(lambda word: not word.startswith("--"), words[: words.index(name)]),
            name,
        ]
    return name.split() if name == COMMAND else ["python", name]


@contextmanager
def _hydra_raising_errors() -> Iterator[None]:
    """Hydra would otherwise print them in its own way, and exit with 1. It has no other switch for that."""
    before = os.environ.get("HYDRA_FULL_ERROR", "0")
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        yield
    finally:
        os.environ["HYDRA_FULL_ERROR"] = before
