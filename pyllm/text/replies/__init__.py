"""A chat model's reply: the prompt and grammar that ask for it, and the reader of its text, reasoning and calls."""

from pyllm.text.replies.parts import Delta, ToolCall, ToolCallDelta
from pyllm.text.replies.reader import ReplyReader
from pyllm.text.replies.reply import Reply, prepare_reply

__all__ = ["Delta", "Reply", "ReplyReader", "ToolCall", "ToolCallDelta", "prepare_reply"]
