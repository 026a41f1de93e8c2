"""Trains a model: `python src/train.py optimizer=ntasgd`.

Hydra composes conf/ into a config, and the functions here build a run from it. They are yours to edit, and every
tool calls them: `evaluate`, `predict` and the like call the first three, and `verify`, `check` and `fit` call `build`.
So change the data, the task and the model in their own functions, and only read the config, or the run is refused.
"""

from pathlib import Path
from typing import Any

import hydra
from hydra.utils import instantiate
from omegaconf import DictConfig
from torch import nn

from steadytrain.config.building import call, errors_named, without_null_rate
from steadytrain.config.components import Config, entries
from steadytrain.contracts import Data, Task
from steadytrain.engine import ParameterGroups, ScheduledOptimizer, Trainer
from steadytrain.hardware.randomness import generators_preserved
from steadytrain.launch.context import BuildContext
from steadytrain.launch.main import launch, run_job


def make(key: str, node: Config, **offered: Any) -> Any:
    """Builds the class that a config node names. It also gets those of `offered` that it asks for by name."""
    with errors_named(key):
        # As a partial, so that Hydra does not turn the offered objects into configs.
        return call(instantiate(node, _partial_=True, _convert_="all"), key, offered)


def build_data(config: Config, context: BuildContext) -> Data:
    """Returns the source of batches. For model=hf, `context.pretrained` offers it that model's tokenizer."""
    return make("data", config["data"], **context.pretrained)


def build_task(config: Config, context: BuildContext) -> Task:
    """Returns what turns a model and a batch into a loss. `context.facts` are the data's, such as `vocab_size`."""
    return make("task", config["task"], **context.facts)


def build_model(config: Config, context: BuildContext) -> nn.Module:
    """Returns a new model. Change, hook or wrap it here, and the tools load a checkpoint into the same thing."""
    return make("model", config["model"], **context.facts, **context.pretrained)


def build(config: Config, context: BuildContext) -> Trainer:
    """Returns a trainer at step 0. The caller loads a checkpoint into it, if there is one, and runs it."""
    # The context calls these three in turn. In between it sets the seed, reads the data and applies `init_from`.
    data, task, model = context.prepare(build_data, build_task, build_model)

    # This comes before the optimizers, since FSDP replaces the parameters.
    parallel = make("parallel", config["parallel"], processes=context.processes)
    context.distribute(parallel)

    # Deals the parameters out among the optimizers, and among the `param_groups` of each, by their name patterns.
    groups = ParameterGroups(model, entries(config, "param_groups"), entries(config, "optimizers"))

    def build_optimizer(name: str, prefix: str, node: Config) -> tuple[Any, Any]:
        params = groups.parameters(name)
        optimizer = make(
            f"{prefix}optimizer", without_null_rate(node["optimizer"]), params=params, model=model
        )
        groups.split(name, optimizer)  # gives each group its own settings, such as a rate
        scheduler = node.get("scheduler") or {"_target_": "steadytrain.optim.Constant"}
        return optimizer, make(f"{prefix}scheduler", scheduler, optimizer=optimizer)

    optimizer, scheduler = build_optimizer("main", "", config)
    further_optimizers = {
        name: ScheduledOptimizer(*build_optimizer(name, f"optimizers.{name}.", node), node.get("clip_norm"))
        for name, node in entries(config, "optimizers").items()
    }
    groups.report()  # logs which parameters went where

    update = make("update", config["update"], model=model)
    policies = {
        name: make(f"policy.{name}", node, model=model) for name, node in entries(config, "policy").items()
    }
    with generators_preserved():  # A tracker's library may draw random numbers when it is imported.
        loggers = {name: make(f"logger.{name}", node) for name, node in entries(config, "logger").items()}

    context.refuse_changes()  # to the data, the task or the model, which the tools would not see

    # Unlike with `make`, these two always get every argument.
    checkpoints = instantiate(config["checkpoint"], _partial_=True)(
        folder=context.folder, processes=context.processes
    )
    return instantiate(config["trainer"], _partial_=True)(
        model,
        task,
        data,
        optimizer,
        scheduler,
        checkpoints,
        optimizers=further_optimizers,
        update=update,
        parallel=parallel,
        policies=policies,
        loggers=loggers,
        metrics=config["metrics"],
        signals=context.signals,
        seed=config["seed"],
        revision=context.revision,
    )


@hydra.main(config_path="../conf", config_name="train", version_base="1.3")
def main(cfg: DictConfig) -> float | None:
    """Runs one job, and returns its best score for a sweeper."""
    return run_job(cfg, build)


if __name__ == "__main__":
    launch(main, Path(__file__).parents[1] / "conf")
