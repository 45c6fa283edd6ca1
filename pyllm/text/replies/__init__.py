"""A chat model's reply: the prompt and grammar that ask for it, and the reader of its text, reasoning and calls.

Only what every generation needs is imported here. A chat starts at `reply.prepare_reply`.
"""

from pyllm.text.replies.parts import Delta, ToolCall, ToolCallDelta
from pyllm.text.replies.reader import ReplyReader

__all__ = ["Delta", "ReplyReader", "ToolCall", "ToolCallDelta"]
