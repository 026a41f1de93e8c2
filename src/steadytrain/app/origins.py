"""What is known of a config only before it is resolved: its secrets, and which of its values are defaults."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import getitem
from typing import Any

from omegaconf import DictConfig, OmegaConf

from steadytrain.app.arguments import Arguments
from steadytrain.app.checking import resolve
from steadytrain.app.components import Config
from steadytrain.app.composing import own_rate
from steadytrain.app.invocation import Invocation
from steadytrain.app.resolvers import namesake
from steadytrain.app.secrets import Secrets
from steadytrain.values import leaves

log = logging.getLogger(__name__)


@dataclass
class Origins:
    """Where a config's values came from."""

    secrets: Secrets = field(default_factory=Secrets)
    # By key, what the same command gave when defaults followed a model's bare name and a rate any optimizer.
    former: dict[str, Any] = field(default_factory=dict)

    def keep_former(self, config: Config, saved: Config | None) -> None:
        """So that the same command still finds a run that began with those values."""
        for key, value in leaves(saved or {}):
            if key in self.former and self.former[key] == value:
                log.warning("This run keeps its %s of %s; a new run would have another.", key, value)
                *parents, last = key.split(".")
                reduce(getitem, parents, config)[last] = value


def trace_origins(cfg: DictConfig, overrides: Sequence[str], invocation: Invocation) -> Origins:
    """Also gives the optimizer its own rate, where the experiment's is for another."""
    secrets, ours = Secrets(cfg), namesake(str(OmegaConf.select(cfg, "model._target_")))
    rate = (
        own_rate(overrides, Arguments(list(invocation.flags), []), invocation.conf) if invocation.conf else []
    )
    if not (rate or ours):
        return Origins(secrets)
    before = copy.deepcopy(cfg)
    if ours:
        before.model._target_ = ours
    cfg.merge_with_dotlist(rate)
    then, now = dict(leaves(resolve(before))), dict(leaves(resolve(cfg)))
    if rate:
        log.info(
            "The experiment's rate is for another optimizer, so this one takes its own. Set optimizer.lr to change it."
        )
    return Origins(
        secrets, {key: then[key] for key in then.keys() - {"model._target_"} if then[key] != now[key]}
    )
