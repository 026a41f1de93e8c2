"""The tasks that conf/task/ names. A task turns a model and a batch into a loss."""

from steadytrain.tasks.chat import Chat
from steadytrain.tasks.language import Language
from steadytrain.tasks.supervised import Classification, Regression
from steadytrain.tasks.translation import Translation

__all__ = ["Chat", "Classification", "Language", "Regression", "Translation"]
