"""`steadytrain evaluate`, which scores a checkpoint of a run, or of each job of a sweep, on a split."""

import gc
import logging
import math
from argparse import ArgumentParser, Namespace
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf

from steadytrain.cli.gathering import gather
from steadytrain.cli.options import add_checkpoint, add_data_path, add_device, add_run, at_least_one, ranged
from steadytrain.errors import UsageError, WriteError, import_optional
from steadytrain.files.io import to_json
from steadytrain.launch.console import report_error, wants_full_error
from steadytrain.launch.saved_run import SavedRun, checkpoint_at
from steadytrain.ranking.results import Result
from steadytrain.runs import RunFolder
from steadytrain.runs.catalog import Checkpoint
from steadytrain.runs.evaluated import Evaluated, add_evaluated, described
from steadytrain.runs.finding import run_folders
from steadytrain.runs.folder import step_folders

log = logging.getLogger(__name__)

_ROUNDING = 1e-3  # the relative difference that another machine or precision may explain


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's options."""
    add_run(parser, "a run's folder, a sweep's, or one that holds several")
    parser.add_argument("overrides", nargs="*", metavar="metrics.NAME=...", help="further metrics to compute")
    add_checkpoint(parser)
    add_device(parser)
    add_data_path(parser)
    parser.add_argument("--split", metavar="valid|test|valid_NAME", default="valid")
    parser.add_argument("--save-arrays", action="store_true", help="write arrays/SPLIT/step_N.npz")
    parser.add_argument(
        "--pointer", action="store_true", help="also score a language model with a cache pointer"
    )
    parser.add_argument(
        "--pointer-window",
        type=at_least_one,
        metavar="TOKENS",
        help="how many recent tokens vote; default: 2000",
    )
    parser.add_argument(
        "--pointer-theta",
        type=ranged(float, lambda value: 0 <= value < 1e9, "at least 0 and below 1e9"),
        metavar="X",
        help="how sharply likeness counts; default: the best on validation",
    )
    parser.add_argument(
        "--pointer-lambda",
        type=ranged(float, lambda value: 0 <= value < 1, "at least 0 and below 1"),
        metavar="X",
        help="the vote's share; default: the best on validation",
    )


def main(options: Namespace) -> int:
    """Prints a line of JSON for each run, with its checkpoint's step, epoch and metrics."""
    added, path = _added_metrics(options.overrides), str(RunFolder(options.run).path)
    if not RunFolder(path).holds_sweep() and list(run_folders(path)) in ([], [path]):
        folder = RunFolder.existing(path, options.trust)
        result = Result(folder, folder.record())
        # A new metric is for a table. Otherwise the default is the run's best checkpoint, as in the other tools.
        which = options.checkpoint or (_step_for_tables(result) if added else None)
        print(to_json(_evaluate(result, which, added, options)))
        return 0
    codes = [
        _evaluate_among_others(result, added, options) for result in gather([path], options.trust).results
    ]
    if not (tried := [code for code in codes if code is not None]):
        raise UsageError(f"No run in {path} has a checkpoint to evaluate.")
    return max(tried) if all(tried) else int(any(tried))  # 2 only if all were refused, as in a sweep


def _evaluate_among_others(result: Result, added: dict[str, Any], options: Namespace) -> int | None:
    """Returns an exit code, so that one run's error ends no other; or None for a run that has nothing to score."""
    path = result.folder.path
    if not step_folders(result.folder.checkpoints) and not result.has_finished:
        log.info("%s is passed over: it has no checkpoint (%s).", path.name, result.status)
        return None
    try:
        scores = _evaluate(result, options.checkpoint or _step_for_tables(result), added, options)
    except Exception as error:
        log.warning("%s could not be evaluated.", path.name)
        return report_error(error, wants_full_error())
    print(to_json({"path": str(path), **scores}), flush=True)
    gc.collect()  # or the next model would be built beside this one
    return 0


def _step_for_tables(result: Result) -> str | None:
    """Returns the step whose scores stand for the run. After a change of settings, that may not be its best checkpoint."""
    return None if result.scored_step is None else str(result.scored_step)


def _added_metrics(overrides: list[str]) -> dict[str, Any]:
    """Returns the entries of `metrics` that the overrides give, in Hydra's grammar and with or without a plus."""
    config: Any = OmegaConf.create({"metrics": {}})
    for word in overrides:
        try:
            override = OverridesParser.create().parse_override(word)
        except HydraException:
            override = None
        if not override or override.is_sweep_override() or not override.key_or_group.startswith("metrics."):
            raise UsageError(
                f"evaluate takes one folder, and then only new metrics, not {word}. Write one as in:\n"
                "  '+metrics.recall={function:sklearn.metrics.recall_score,batch:{y_true:target},output:{y_pred:prediction}}'"
            )
        OmegaConf.update(config, override.key_or_group, override.value())
    added: Any = OmegaConf.to_container(config.metrics)
    for name, entry in added.items():
        if isinstance(entry, dict) and entry.get("mode") not in (None, "min", "max"):
            raise UsageError(f"metrics.{name}.mode must be min or max, not {entry['mode']!r}.")
    return added


def _evaluate(result: Result, which: str | None, added: dict[str, Any], options: Namespace) -> dict[str, Any]:
    metrics = _with_added(result.config.get("metrics") or {}, added) if added else None
    run = SavedRun(
        result.folder.path,
        options.device,
        options.threads,
        options.trust,
        options.data_path,
        metrics=metrics,
        checkpoint=options.checkpoint,
    )
    run.check_split(options.split)
    checkpoint = checkpoint_at(run.folder, which, options.trust)
    if which is None and result.changes and checkpoint.step <= result.changed_at:
        log.info(
            "The best weights are from before the run changed its settings, after step %d.", result.changed_at
        )
    run.load(checkpoint, options.weights)
    with_pointer = _with_pointer(run, options)  # first, since it may refuse the run
    scores = run.evaluate(options.split, checkpoint.step if options.save_arrays else None)
    if options.weights == "scored" and (new := _new_among(scores, result, checkpoint, added)):
        _keep(run, checkpoint, Evaluated(new, described(added)))
    return {"step": checkpoint.step, "epoch": checkpoint.epoch, **scores, **with_pointer}


def _with_added(configured: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    for name, entry in added.items():
        if entry and configured.get(name) not in (None, entry):
            raise UsageError(f"The run has logged metrics.{name} already. Give the new one another name.")
    return configured | added


def _new_among(
    scores: dict[str, float], result: Result, checkpoint: Checkpoint, added: dict[str, Any]
) -> dict[str, float]:
    """Returns the scores that the run does not have of these weights, and refuses a new metric with an old name."""
    known = {
        *checkpoint.metrics,
        *(result.record.metrics if result.record.tested_step == checkpoint.step else ()),
    }
    for tag in scores.keys() & known:
        if (name := tag.partition("/")[2]) in added and name not in (result.config.get("metrics") or {}):
            raise UsageError(f"The run has logged {tag} already. Give the new metric another name.")
    return {tag: value for tag, value in scores.items() if tag not in known}


def _keep(run: SavedRun, checkpoint: Checkpoint, new: Evaluated) -> None:
    """Keeps scores for tables to find, unless an edit has made the model another than the one that the run scored."""
    logged, trainer = checkpoint.metrics.get("val/loss"), run.config["trainer"]
    if run.has_new_code:
        if logged is None or trainer.get("validation_batches") or trainer.get("debug"):
            log.warning(
                "The scores are not kept for tables: no val/loss can show that the edited code is the same model."
            )
            return
        run.check_split("valid")
        if not math.isclose(loss := run.evaluate("valid")["val/loss"], logged, rel_tol=_ROUNDING):
            log.warning(
                "The scores are not kept for tables: the edited code gives a val/loss of %.6g, not %.6g.",
                loss,
                logged,
            )
            return
    try:
        add_evaluated(run.folder, checkpoint.step, new)
    except WriteError as error:
        log.warning("The scores are not kept for tables. %s", error)


def _with_pointer(run: SavedRun, options: Namespace) -> dict[str, float]:
    settings = options.pointer_window, options.pointer_theta, options.pointer_lambda
    if not options.pointer and settings == (None, None, None):
        return {}
    return import_optional("data.text.pointer", "--pointer").score(run, options.split, *settings)
