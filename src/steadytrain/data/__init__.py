"""Sources of batches."""

from steadytrain.data.datasets import Datasets
from steadytrain.data.spirals import Spirals
from steadytrain.data.streams import IndexedStream
from steadytrain.data.text.dates import Dates
from steadytrain.data.text.parallel_text import Multi30k, ParallelText
from steadytrain.data.text.pydoc import Pydoc
from steadytrain.data.text.running_text import PennTreebank, Shakespeare, Text

__all__ = [
    "Datasets",
    "Dates",
    "IndexedStream",
    "Multi30k",
    "ParallelText",
    "PennTreebank",
    "Pydoc",
    "Shakespeare",
    "Spirals",
    "Text",
]
