"""Starts Hydra, runs each job that it composes, and turns the result into an exit code.

src/train.py calls `launch`, which prepares the command line and calls Hydra. Hydra calls `run_job` for each job.
"""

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
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from steadytrain.config.arguments import Arguments
from steadytrain.config.invocation import Invocation
from steadytrain.config.loading import (
    explain,
    is_config_error,
    load_config,
    read_command,
    timeout_in,
    uphold_choices,
)
from steadytrain.errors import UsageError, WriteError, import_optional
from steadytrain.hardware.garbage import present_objects_frozen
from steadytrain.hardware.processes import (
    connect,
    disconnect,
    is_first_to_say,
    torchrun_agent,
    under_torchrun,
)
from steadytrain.launch.console import (
    import_from_working_folder,
    log_to_console,
    outliving_readers,
    report_error,
    wants_full_error,
)
from steadytrain.launch.context import Builder
from steadytrain.launch.edits import refuse_changed_config
from steadytrain.launch.job import Job
from steadytrain.launch.script import COMMAND, load_script
from steadytrain.launch.slurm import refuse_copies
from steadytrain.runs.code import KeptCode, code_in_use, switch_to


def run_job(cfg: DictConfig, build: Builder) -> float | None:
    """Runs the job that Hydra has composed, and returns the best value of `checkpoint.metric` for a sweeper."""
    hydra = HydraConfig.get()
    invocation = cast(DictConfig, hydra).invocation
    invocation.trains_in_folder = hydra.job.chdir
    os.chdir(hydra.runtime.cwd)  # `hydra.job.chdir` may have left it, and the config's paths start here.
    import_from_working_folder()
    refuse_changed_config(invocation.composed, OmegaConf.to_container(cfg), "main")
    if hydra.mode == RunMode.MULTIRUN:
        log_to_console()
        return import_optional("sweeps.launching", "-m").run_sweep_job(cfg, build, invocation)
    try:
        job = _single_job(cfg, hydra, invocation)
        outcome = job.execute(build)
    except UsageError as error:
        sys.exit(report_error(error, invocation.full_error, is_first_to_say))
    if outcome.exit_code:
        sys.exit(outcome.exit_code)
    return job.objective(outcome)


def _single_job(cfg: DictConfig, hydra: HydraConf, invocation: Invocation) -> Job:
    overrides: Any = OmegaConf.to_container(hydra.overrides.task)
    if "search=halving" in overrides:
        raise UsageError("search=halving chooses among the jobs of a sweep. Add -m.")
    processes, default = connect(timeout_in(cfg)), invocation.new_folder
    if os.path.abspath(hydra.run.dir) != hydra.runtime.cwd:  # A config file has set it.
        default = hydra.run.dir
        with suppress(OSError):  # Hydra has made the folder, but the job must be the one to make it.
            os.rmdir(default)
    config, secrets = load_config(cfg, invocation, overrides=overrides)
    # The processes may each have named another default folder, so all take the main one's.
    path = processes.on_main(lambda: config.get("run_dir") or default)
    return Job(config, secrets, Path(str(path)), processes, invocation)


@outliving_readers()
def launch(main: Callable[[], Any], conf: Path) -> None:
    """Runs `main`, the function that `hydra.main` decorates, on this process's command line, and then exits.

    The exit code is 2 for a `UsageError` and 1 for any other error. Otherwise the job's outcome decides it.
    """
    log_to_console(os.environ.get("RANK", "0") == "0")
    import_from_working_folder()
    code, arguments, invocation = (
        0,
        Arguments([], []),
        Invocation(conf, tuple(_program()), full_error=wants_full_error()),
    )
    try:
        arguments = Arguments.parse(sys.argv[1:])
        sys.argv[1:] = arguments.words
        if (kept := arguments.code_to_use()) and not code_in_use():
            _launch_again(kept)
        _hand_to_hydra(arguments, invocation)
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
    if invocation.sweep:
        code = import_optional("sweeps.launching", "-m").finish_sweep(invocation, code)
    if code != 1:  # After a failure the other processes may never answer.
        disconnect()
    sys.exit(code)


class Starts(Callback):
    """What Hydra calls before a sweep, and before each job."""

    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Notes the job's config as it is before `main` sees it."""
        composed: Any = OmegaConf.to_container(config)
        config.hydra.invocation.composed = {key: node for key, node in composed.items() if key != "hydra"}

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Claims the sweep's folder before Hydra writes to it. Hydra would turn an error into a warning, so this exits."""
        try:
            import_optional("sweeps.launching", "-m").start_sweep(config)
        except (UsageError, WriteError) as error:
            sys.exit(report_error(error, config.hydra.invocation.full_error))


def _launch_again(kept: KeptCode) -> NoReturn:
    """Starts over on the same command line with the src/train.py that the run has kept, and exits."""
    switch_to(kept)
    load_script("__main__")
    sys.exit()


def _hand_to_hydra(arguments: Arguments, invocation: Invocation) -> None:
    """Fills in the invocation, and rewrites the command line, which is all that Hydra reads."""
    only_shows = any(flag.partition("=")[0] in ("--cfg", "-c") for flag in arguments.flags)
    if arguments.is_sweep and under_torchrun():
        raise UsageError(
            "-m cannot run under torchrun. Start each job with its own torchrun, or sweep with launcher=slurm."
        )
    if not only_shows:
        script = "-m steadytrain train" if sys.argv[0] == COMMAND else shlex.quote(sys.argv[0])
        refuse_copies(arguments, f"{script} {shlex.join(sys.argv[1:])}")
    read_command(arguments, invocation)
    # The callback is named here and not in conf/, since an earlier release's kept code composes today's conf/.
    ours = ["+hydra.invocation=${invocation:}", f"+hydra.callbacks.sweep._target_={__name__}.Starts"]
    added = uphold_choices(arguments.overrides, arguments, invocation.conf) if only_shows else ours
    sys.argv[1:] = [*arguments.overrides, *added, *arguments.flags]


def _program() -> list[str]:
    """Returns the words that started this process, up to its arguments, with torchrun's if that was used."""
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
    """Makes Hydra raise errors, rather than print them and exit with 1. This variable is its only switch for that."""
    before = os.environ.get("HYDRA_FULL_ERROR", "0")
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        yield
    finally:
        os.environ["HYDRA_FULL_ERROR"] = before
