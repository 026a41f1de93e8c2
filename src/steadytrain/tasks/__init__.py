"""How a model and a batch give a loss."""

from steadytrain.tasks.language import Language
from steadytrain.tasks.supervised import Classification, Regression
from steadytrain.tasks.translation import Translation

__all__ = ["Classification", "Language", "Regression", "Translation"]
