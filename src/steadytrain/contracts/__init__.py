"""What the engine asks of users' code, and all that it knows of it. Import these names from here."""

from steadytrain.contracts.common import Scalars, State, Stateful
from steadytrain.contracts.data import Batch, BatchStream, Data, Shard
from steadytrain.contracts.loggers import Sink
from steadytrain.contracts.optim import Averager, Scheduler, Watcher
from steadytrain.contracts.policies import (
    Alarm,
    EpochFinished,
    EpochStarted,
    GradientsReady,
    Pause,
    Policy,
    Recording,
    Reply,
    Request,
    RunFinished,
    RunStarted,
    Save,
    SkipUpdate,
    StepFinished,
    StepStarted,
    StepValidated,
    Stop,
    ValidationStarted,
    ValuePolicy,
)
from steadytrain.contracts.tasks import Output, Task
from steadytrain.contracts.updates import MAIN, Loss, Step, StepResult, Update

__all__ = [
    "MAIN",
    "Alarm",
    "Averager",
    "Batch",
    "BatchStream",
    "Data",
    "EpochFinished",
    "EpochStarted",
    "GradientsReady",
    "Loss",
    "Output",
    "Pause",
    "Policy",
    "Recording",
    "Reply",
    "Request",
    "RunFinished",
    "RunStarted",
    "Save",
    "Scalars",
    "Scheduler",
    "Shard",
    "Sink",
    "SkipUpdate",
    "State",
    "Stateful",
    "Step",
    "StepFinished",
    "StepResult",
    "StepStarted",
    "StepValidated",
    "Stop",
    "Task",
    "Update",
    "ValidationStarted",
    "ValuePolicy",
    "Watcher",
]
