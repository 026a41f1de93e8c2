"""Carries what policies and stop signals ask of the loop, in one queue on which all processes agree."""

import os
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from steadytrain.boundary.media import as_logged
from steadytrain.contracts import Alarm, Pause, Policy, Recording, Request, Save, SkipUpdate, State, Stop
from steadytrain.errors import UsageError
from steadytrain.files.redaction import redacted
from steadytrain.hardware.processes import Processes
from steadytrain.state.progress import Progress

_EXIT_CODES = {"completed": 0, "stopped": 0, "paused": 0, "failed": 1, "diverged": 3, "interrupted": 75}
_HOOKS = (
    "run_started",
    "epoch_started",
    "step_started",
    "around_forward",
    "gradients_ready",
    "step_finished",
    "step_values",
    "step_validated",
    "validation_started",
    "while_evaluating",
    "epoch_finished",
    "run_finished",
)


class Outcome(NamedTuple):
    """How a run ended."""

    status: str
    reason: str | None = None
    signal: int = 0

    @classmethod
    def of_signal(cls, number: int) -> "Outcome":
        """Returns the outcome of a run that this signal has interrupted."""
        return cls("interrupted", signal.Signals(number).name, number)

    @property
    def exit_code(self) -> int:
        """The process's exit code: 128 plus the number of the signal if there was one, or else the status's code."""
        return 128 + self.signal if self.signal else _EXIT_CODES[self.status]


class Requests:
    """The queue, and what the processes have agreed on from it."""

    def __init__(self, signals: "Signals", processes: Processes, progress: Progress, revision: int) -> None:
        self.signals, self._processes, self._progress = signals, processes, progress
        self.revision = revision  # how often resumes have changed the config; a stop holds until the next
        self.queue: list[Request | Outcome] = []
        self.save = False  # until the next checkpoint
        self.pause: Outcome | None = None  # a stop is part of the run's state, in `progress`; a pause is not

    def ask(self, request: Request | Outcome) -> None:
        """Queues a request, or an outcome with which the loop is to leave. It counts from the next `agree`."""
        self.queue.append(request)

    def clear(self) -> None:
        """Forgets what is queued, and a pause that was agreed on."""
        self.queue, self.pause = [], None

    def agree(self, in_step: bool = False) -> list[Alarm | SkipUpdate]:
        """Empties every process's queue, acts on the requests, and returns the objections to the step.

        All processes must call this together. Afterwards they have the same `save`, `pause` and reason to stop.
        """
        if self.signals.received:
            self.queue.append(Outcome.of_signal(self.signals.received[0]))
        if not (self._processes.any(bool(self.queue)) if self._processes.count > 1 else self.queue):
            return []
        agreed = dict.fromkeys(request for queue in self._processes.gather(self.queue) for request in queue)
        self.queue, objections = [], []
        for request in agreed:
            if isinstance(request, Save):
                self.save = True
            elif isinstance(request, Stop):
                self.stop(request.reason)
            elif isinstance(request, Outcome):
                self.pause = request
            elif isinstance(request, Pause):
                self.pause = self.pause or Outcome("interrupted", request.reason)
            elif in_step:
                objections.append(request)
            else:
                raise UsageError(f"A policy may ask for {type(request).__name__} only during a step.")
        return objections

    def stop(self, reason: str) -> None:
        """Makes the run stop after this step. If it is stopping already, the first reason stands."""
        self._progress.stop_reason = self._progress.stop_reason or redacted(reason)
        self._progress.stop_revision = self.revision


class Policies:
    """Emits events to the policies, and queues what they ask for."""

    def __init__(self, policies: Mapping[str, Policy], requests: Requests) -> None:
        for name, policy in policies.items():
            if not isinstance(policy, Policy):
                raise UsageError(f"policy.{name} must be a subclass of steadytrain.contracts.Policy.")
        # By name, so that the order in the config cannot matter.
        self.by_name = dict(sorted(policies.items()))
        self.by_key = {f"policy.{name}": policy for name, policy in policies.items()}
        self._requests = requests
        self._listeners = {
            hook: [
                (name, getattr(policy, hook))
                for name, policy in self.by_name.items()
                if getattr(type(policy), hook) is not getattr(Policy, hook)
            ]
            for hook in _HOOKS
        }
        self.see_gradients = not all(
            hasattr(hook, "ignores_gradients") for _, hook in self._listeners["gradients_ready"]
        )

    def recording(self) -> Recording | None:
        """Returns the flight recorder's settings, which at most one policy may give."""
        found = {key: policy.recording for key, policy in self.by_key.items() if policy.recording}
        if len(found) > 1:
            raise UsageError(f"{' and '.join(found)} both set up the recorder. Keep one of them.")
        return next(iter(found.values()), None)

    def listen_to(self, hook: str) -> bool:
        """Returns whether any policy overrides this hook."""
        return bool(self._listeners[hook])

    def emit(self, hook: str, event: Any, scalars: dict[str, Any], suffix: str = "") -> None:
        """Calls a hook of each policy, queues their requests, and adds their scalars and media to `scalars`."""
        for name, listener in self._listeners[hook]:
            reply = listener(event)
            if reply is None:
                continue
            for item in reply if isinstance(reply, Iterable) and not isinstance(reply, Mapping) else [reply]:
                if isinstance(item, Request):
                    self._requests.ask(item)
                elif isinstance(item, Mapping):
                    scalars |= _by_tag(name, item, suffix)
                else:
                    raise TypeError(
                        f"policy.{name}.{hook} returned {item!r}: not a request or a dict of scalars."
                    )

    @contextmanager
    def around_forward(self) -> Iterator[None]:
        """Enters each policy's context for a forward pass."""
        with ExitStack() as contexts:
            for _, listener in self._listeners["around_forward"]:
                contexts.enter_context(listener())
            yield

    def step_values(self) -> dict[str, Any]:
        """Returns what the policies' `step_values` give, by tag. All processes must call this together."""
        values: dict[str, Any] = {}
        for name, listener in self._listeners["step_values"]:
            values |= _by_tag(name, listener() or {}, "_step")
        return values

    def state_dict(self) -> State:
        return {
            name: {"class": type(policy).__name__, "state": policy.state_dict()}
            for name, policy in self.by_name.items()
        }

    def load_state_dict(self, state: State) -> None:
        """Loads each policy's state. A policy that a resume has added or replaced starts fresh."""
        for name, policy in self.by_name.items():
            if name in state and state[name]["class"] == type(policy).__name__:
                policy.load_state_dict(state[name]["state"])


def _by_tag(policy: str, values: Mapping[str, Any], suffix: str) -> dict[str, Any]:
    return {
        (tag if "/" in tag else f"policy/{policy}/{tag}") + suffix: as_logged(
            value, f"policy.{policy}'s '{tag}'"
        )
        for tag, value in values.items()
    }


def stop_signals() -> list[signal.Signals]:
    """Returns the signals that make a run save and leave. They include SIGHUP unless nohup has it ignored."""
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, *hangup]


def _tell(text: str) -> None:
    with suppress(OSError):  # Ctrl-C also ends a `tee` that was reading
        os.write(2, f"\n{text}\n".encode())


class InterruptedAtStart(BaseException):
    """Raised when a signal comes while there is nothing yet to save."""


class Signals:
    """Catches the stop signals while it is entered. The loop acts on them between steps."""

    def __init__(self, may_exit: bool = True) -> None:
        self._may_exit = may_exit
        self.received: list[int] = []
        self._is_deferring = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in stop_signals()}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def defer(self, is_deferring: bool = True) -> None:
        """Makes signals wait for the loop. Until then nothing needs saving, and one raises `InterruptedAtStart`."""
        self._is_deferring = is_deferring

    def any(self) -> bool:
        """Returns whether this process has received a stop signal."""
        return bool(self.received)

    def _handle(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and number in self.received:
            if not self._may_exit:
                raise KeyboardInterrupt
            _tell("Leaving at once. The last checkpoint is intact.")
            os._exit(128 + number)
        self.received.append(number)
        if not self._is_deferring:
            self._is_deferring = True
            raise InterruptedAtStart
        if number == signal.SIGINT:
            _tell("Finishing the step and saving. Ctrl-C again leaves at once.")
