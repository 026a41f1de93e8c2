"""What `trainer.debug` changes, besides the settings in conf/debug/."""

from dataclasses import replace

from steadytrain.contracts import Batch, BatchStream, State
from steadytrain.engine.config import DEBUG_BATCHES
from steadytrain.tensors import cloned

NOTICES = {
    "quick": f"validation and the test read only {DEBUG_BATCHES} batches.",
    "overfit": f"every step takes the same batch, and validation and the test read only {DEBUG_BATCHES}.",
    "anomaly": "autograd checks every backward pass, which is slow.",
}


class Repeated(BatchStream):
    """A stream that yields another stream's first batch again and again, for debug=overfit."""

    def __init__(self, stream: BatchStream) -> None:
        self._batch = replace(next(stream), fresh=True, last=True)
        stream.close()

    def __next__(self) -> Batch:
        return replace(self._batch, data=cloned(self._batch.data))  # a model may write to its input

    def length(self, pass_index: int) -> int:
        return 1

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None:
        pass
