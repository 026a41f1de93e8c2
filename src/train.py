"""Trains a model: `python src/train.py optimizer=ntasgd`. Hydra composes conf/, and `train` builds the run."""

from pathlib import Path
from typing import Any

import hydra
from hydra.utils import instantiate
from omegaconf import DictConfig

from steadytrain.app.building import call, errors_named, with_own_rate
from steadytrain.app.components import PLAIN, entries
from steadytrain.app.job import Job
from steadytrain.app.launching import launch, run_job
from steadytrain.engine import Outcome, ParameterGroups, ScheduledOptimizer
from steadytrain.engine.hardware import choose_device, configure_torch
from steadytrain.randomness import generators_preserved, seed_everything


def build(key: str, node: dict[str, Any], **offered: Any) -> Any:
    """Builds a config node. The constructor also gets those of `offered` that it asks for by name."""
    with errors_named(key):
        # As a partial, so that Hydra does not turn the offered objects into configs.
        return call(instantiate(node, _partial_=True, _convert_="all"), key, offered)


def train(job: Job) -> Outcome:
    config = job.config
    configure_torch(config["trainer"]["threads"], config["trainer"]["deterministic"], job.owns_process)
    device = choose_device(config["trainer"]["device"])

    seed_everything(config["seed"])
    data = build("data", config["data"], **job.pretrained)
    job.prepare_data(data)
    facts = data.facts()  # such as vocab_size and tokenizer
    task = build("task", config["task"], **facts)

    seed_everything(config["seed"])  # again, so that the weights do not depend on what the data drew
    model = build("model", config["model"], **facts, **job.pretrained)
    job.initialise(model)
    parallel = build("parallel", config["parallel"], processes=job.processes)
    parallel.distribute(model, task, device)

    groups = ParameterGroups(model, entries(config, "param_groups"), entries(config, "optimizers"))

    def build_optimizer(name: str, prefix: str, node: dict[str, Any]) -> tuple[Any, Any]:
        params = groups.parameters(name)
        optimizer = build(f"{prefix}optimizer", with_own_rate(node["optimizer"]), params=params, model=model)
        groups.split(name, optimizer)
        scheduler = node.get("scheduler") or {"_target_": "steadytrain.optim.Constant"}
        return optimizer, build(f"{prefix}scheduler", scheduler, optimizer=optimizer)

    optimizer, scheduler = build_optimizer("main", "", config)
    optimizers = {
        name: ScheduledOptimizer(*build_optimizer(name, f"optimizers.{name}.", node), node.get("clip_norm"))
        for name, node in entries(config, "optimizers").items()
    }
    groups.report()
    update = build("update", config.get("update") or PLAIN, model=model)
    policies = {
        name: build(f"policy.{name}", node, model=model) for name, node in entries(config, "policy").items()
    }
    with generators_preserved():  # a tracker's library may draw when it is imported
        loggers = {name: build(f"logger.{name}", node) for name, node in entries(config, "logger").items()}
    checkpoints = instantiate(config["checkpoint"], _partial_=True)(
        folder=job.folder, processes=job.processes
    )
    trainer = instantiate(config["trainer"], _partial_=True)(
        data=data,
        parallel=parallel,
        optimizer=optimizer,
        scheduler=scheduler,
        optimizers=optimizers,
        update=update,
        policies=policies,
        loggers=loggers,
        checkpoints=checkpoints,
        metrics=config["metrics"],
        signals=job.signals,
        seed=config["seed"],
        revision=job.revision,
    )
    return job.run(trainer)


@hydra.main(config_path="../conf", config_name="train", version_base="1.3")
def main(cfg: DictConfig) -> float | None:
    return run_job(cfg, train)


if __name__ == "__main__":
    launch(main, Path(__file__).parents[1] / "conf")
