"""Corpora for language models and translation: reading, tokenizers, the cache, windows and buckets."""

from steadytrain.data.text.running_text import PennTreebank, RunningText, Shakespeare, Text

__all__ = ["PennTreebank", "RunningText", "Shakespeare", "Text"]
