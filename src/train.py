"""Trains a model: `python src/train.py optimizer=ntasgd`. Hydra composes conf/, and `train` builds the run."""

from pathlib import Path
from typing import Any

import hydra
from hydra.utils import instantiate
from omegaconf import DictConfig

from steadytrain.app.building import call, errors_named
from steadytrain.app.job import Job
from steadytrain.app.launching import launch, run_job
from steadytrain.engine import Outcome
from steadytrain.engine.hardware import choose_device, configure_torch
from steadytrain.randomness import seed_everything


def build(key: str, node: dict[str, Any], **offered: Any) -> Any:
    """Builds a config node. The constructor also gets those of `offered` that it asks for by name."""
    with errors_named(key):
        # As a partial, so that Hydra does not turn the offered objects into configs.
        return call(instantiate(node, _partial_=True, _convert_="all"), key, offered)


def train(job: Job) -> Outcome:
    config = job.config
    configure_torch(config["trainer"]["threads"], config["trainer"]["deterministic"])
    device = choose_device(config["trainer"]["device"])

    seed_everything(config["seed"])
    data = build("data", config["data"])
    job.prepare_data(data)
    facts = data.facts()  # such as vocab_size and tokenizer
    task = build("task", config["task"], **facts)

    seed_everything(config["seed"])  # again, so that the weights do not depend on what the data drew
    model = build("model", config["model"], **facts)
    job.initialise(model)
    parallel = build("parallel", config["parallel"], processes=job.processes)
    parallel.distribute(model, task, device)

    optimizer = build("optimizer", config["optimizer"], params=list(model.parameters()), model=model)
    scheduler = build("scheduler", config["scheduler"], optimizer=optimizer)
    policies = {
        name: build(f"policy.{name}", node, model=model)
        for name, node in (config.get("policy") or {}).items()
        if node is not None
    }
    checkpoints = instantiate(config["checkpoint"], _partial_=True)(
        folder=job.folder, processes=job.processes
    )
    trainer = instantiate(config["trainer"], _partial_=True)(
        data=data,
        parallel=parallel,
        optimizer=optimizer,
        scheduler=scheduler,
        policies=policies,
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
