"""Corpora for language models and translation, and `steadytrain generate`. This folder is optional."""

from steadytrain.data.text.dates import Dates
from steadytrain.data.text.parallel_text import Multi30k, ParallelText
from steadytrain.data.text.pydoc import Pydoc
from steadytrain.data.text.running_text import PennTreebank, RunningText, Shakespeare, Text

__all__ = ["Dates", "Multi30k", "ParallelText", "PennTreebank", "Pydoc", "RunningText", "Shakespeare", "Text"]
