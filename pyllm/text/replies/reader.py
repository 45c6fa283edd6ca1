"""Reads a reply while it is generated."""

import functools
from collections.abc import Sequence

from pyllm.text.replies.parts import Delta, ToolCall
from pyllm.text.stream import open_stream
from pyllm.text.tokenizer import Tokenizer

# Making a named tuple costs as much as decoding a token, and the same texts keep coming.
_text_delta = functools.lru_cache(maxsize=8192)(Delta)


class ReplyReader:
    """Reads a generation that is all answer, in pieces that are safe to show and that join to the full decode.

    `prompt` is the tokens whose text is being continued. It is empty for a text of its own, such as a chat reply.
    """

    def __init__(
        self, tokenizer: Tokenizer, stop: Sequence[str], prompt: Sequence[int], markers: Sequence[str] = ()
    ) -> None:
        self.tool_calls: list[ToolCall] = []
        """The calls so far that are complete and well formed."""
        self._decoder, self._stops = open_stream(tokenizer, stop, prompt, markers)

    @property
    def stopped(self) -> bool:
        """Whether a stop string has appeared in the answer. Neither it nor anything after it is delivered."""
        return self._stops.stopped

    @property
    def stop_string(self) -> str | None:
        """Which one that was."""
        return self._stops.found

    def push(self, token_id: int) -> Delta:
        """Add a token that is not an end token, and return what is now certain."""
        return _text_delta(self._stops.push(self._decoder.push(token_id)))

    def finish(self, *, is_cut: bool) -> Delta:
        """End the reply, and return what was held back. `is_cut` says that the model did not end it itself."""
        return Delta(self._stops.push(self._decoder.finish()) + self._stops.flush())
