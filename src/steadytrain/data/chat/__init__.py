"""Conversations for fine-tuning a chat model. A fork that has no use for them can delete this folder."""

from steadytrain.data.chat.conversations import Conversations

__all__ = ["Conversations"]
