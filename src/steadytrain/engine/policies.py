"""Sends events to the policies, and collects what they ask for."""

from collections.abc import Iterable, Mapping
from typing import Any

from steadytrain.contracts import Policy, Request, State
from steadytrain.errors import UsageError
from steadytrain.processes import Processes

_EVENTS = (
    "run_started",
    "epoch_started",
    "step_started",
    "gradients_ready",
    "step_finished",
    "validation_started",
    "epoch_finished",
    "run_finished",
)


class Policies:
    def __init__(self, policies: Mapping[str, Policy], processes: Processes) -> None:
        for name, policy in policies.items():
            if not isinstance(policy, Policy):
                raise UsageError(f"policy.{name} must be a subclass of steadytrain.contracts.Policy.")
        # By name, so that the order in the config cannot matter.
        self.by_name = dict(sorted(policies.items()))
        self._processes = processes
        self._listeners = {
            event: [
                (name, getattr(policy, event))
                for name, policy in self.by_name.items()
                if getattr(type(policy), event) is not getattr(Policy, event)
            ]
            for event in _EVENTS
        }
        self.requests: list[Any] = []

    def send(self, hook: str, event: Any, scalars: dict[str, float], suffix: str = "") -> None:
        """Requests wait for `agreed_requests`. Scalars are added to `scalars`."""
        for name, listener in self._listeners[hook]:
            reply = listener(event)
            if reply is None:
                continue
            for item in reply if isinstance(reply, Iterable) and not isinstance(reply, Mapping) else [reply]:
                if isinstance(item, Request):
                    self.requests.append(item)
                elif isinstance(item, Mapping):
                    for tag, value in item.items():
                        scalars[(tag if "/" in tag else f"policy/{name}/{tag}") + suffix] = float(value)
                else:
                    raise TypeError(
                        f"policy.{name}.{hook} returned {item!r}: not a request or a dict of scalars."
                    )

    def agreed_requests(self) -> list[Any]:
        """All processes' requests since the last call, the same in each."""
        requests, self.requests = self.requests, []
        if self._processes.count == 1 or not self._processes.any(bool(requests)):
            return requests
        return list(dict.fromkeys(request for each in self._processes.gather(requests) for request in each))

    def state_dict(self) -> State:
        return {
            name: {"class": type(policy).__name__, "state": policy.state_dict()}
            for name, policy in self.by_name.items()
        }

    def load_state_dict(self, state: State) -> None:
        """A policy that a resume has added starts fresh."""
        for name, policy in self.by_name.items():
            if name in state and state[name]["class"] == type(policy).__name__:
                policy.load_state_dict(state[name]["state"])
