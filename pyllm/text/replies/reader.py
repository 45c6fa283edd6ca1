"""Splits a reply into its answer, reasoning and calls while it is generated."""

import functools
from collections.abc import Sequence

from pyllm.text.replies.output import Output
from pyllm.text.replies.parts import Delta, ToolCall
from pyllm.text.replies.scanner import Scanner
from pyllm.text.replies.turn import Turn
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

    def push(self, token_id: int) -> Delta:
        """Add a token that is not an end token, and return what is now certain."""
        return _text_delta(self._stops.push(self._decoder.push(token_id)))

    def finish(self, *, is_cut: bool) -> Delta:
        """End the reply, and return what was held back. `is_cut` says that the model did not end it itself."""
        return Delta(self._stops.push(self._decoder.finish()) + self._stops.flush())


class TurnReader(ReplyReader):
    """Reads a reply that may have reasoning or calls."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str], prompt: Sequence[int], turn: Turn) -> None:
        super().__init__(tokenizer, stop, prompt, turn.markers)
        self._scanner = Scanner(self._decoder.stand_ins, turn.markers)
        self._output = Output(self._scanner, self._stops, turn.callable_tools, turn.new_call_id)
        self._parser = turn.read(self._scanner, self._output)
        self.tool_calls = self._output.calls

    def push(self, token_id: int) -> Delta:
        if self.stopped:
            return Delta()
        self._scanner.feed(self._decoder.push(token_id))
        next(self._parser, None)
        return self._output.take_delta()

    def finish(self, *, is_cut: bool) -> Delta:
        if self.stopped:
            return Delta()
        self._scanner.feed(self._decoder.finish())
        self._scanner.close(is_cut=is_cut)
        next(self._parser, None)
        self._output.finish()
        return self._output.take_delta()
