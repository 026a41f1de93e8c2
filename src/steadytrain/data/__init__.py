"""Sources of batches."""

from steadytrain.data.datasets import Datasets
from steadytrain.data.dates import Dates
from steadytrain.data.parallel_text import Multi30k, ParallelText
from steadytrain.data.pydoc import Pydoc
from steadytrain.data.spirals import Spirals
from steadytrain.data.streams import IndexedStream
from steadytrain.data.text import PennTreebank, Shakespeare, Text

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
