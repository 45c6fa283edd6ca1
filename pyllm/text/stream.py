"""Decodes tokens as they are generated, and watches for stop strings."""

import re
from codecs import utf_8_decode
from collections.abc import Sequence

from pyllm.errors import ArgumentError
from pyllm.text.tokenizer import Tokenizer, check_text

# Decoded text never holds a surrogate, so those can stand for the control tokens that stop strings mention.
_STAND_INS = range(0xD800, 0xE000)


class TextStream:
    """The text of one generation, in pieces that are safe to show and that join to the full decode.

    `prompt` is the tokens whose text is being continued. Leave it out for a text of its own, such as a chat reply.
    """

    def __init__(self, tokenizer: Tokenizer, *, stop: Sequence[str] = (), prompt: Sequence[int] = ()) -> None:
        self.stopped = False
        """Whether a stop string has appeared. Neither it nor anything after it is delivered."""
        self._tokenizer = tokenizer
        self._size = tokenizer.vocab_size
        self._stand_ins: dict[int, str] = {}
        self._stops = self._with_stand_ins(_checked_stops(stop))
        openers = "".join({re.escape(stop[0]) for stop in self._stops})
        self._openers = re.compile(f"[{openers}]") if openers else None
        self._erase_stand_ins = dict.fromkeys(map(ord, self._stand_ins.values()))
        self._held = ""
        # An unfinished character has at most three bytes.
        tail = b"".join([self._bytes_of(token_id) for token_id in prompt[-3:]])
        self._partial = tail[utf_8_decode(tail, "replace", False)[1] :]
        # Encoding puts its space at the start and after each control token.
        at_start = len(prompt) == 0 or prompt[-1] in tokenizer._control_ids
        self._drop_space = at_start and tokenizer._vocabulary.adds_space

    def push(self, token_id: int) -> str:
        """Add a token, and return the text that is now certain."""
        if self.stopped:
            return ""
        data = self._bytes_of(token_id)
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        data = self._partial + data
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return self._release(text + self._stand_ins.get(token_id, ""))

    def finish(self) -> str:
        """End the stream, and return what was held back."""
        if self.stopped:
            return ""
        text = self._release(self._partial.decode(errors="replace")) + self._held.translate(self._erase_stand_ins)
        self._partial, self._held = b"", ""
        return text

    def _bytes_of(self, token_id: int) -> bytes:
        # A model's output matrix is often padded beyond its vocabulary.
        return b"" if token_id >= self._size else self._tokenizer.token_bytes(token_id)

    def _with_stand_ins(self, stops: list[str]) -> list[str]:
        """Add the form that each stop string takes when its control strings come as tokens, which have no text."""
        controls = self._tokenizer._vocabulary.controls
        mentioned = sorted({text for stop in stops for text in controls if text in stop}, key=len, reverse=True)
        if len(mentioned) > len(_STAND_INS):
            raise ArgumentError(f"the stop strings mention more than {len(_STAND_INS)} control tokens")
        forms = stops
        for text, code in zip(mentioned, _STAND_INS, strict=False):
            self._stand_ins[controls[text]] = chr(code)
            forms = [form.replace(text, chr(code)) for form in forms]
        return list({*stops, *forms})

    def _release(self, text: str) -> str:
        """Of the held text and the new, return what comes before any stop string or possible start of one."""
        if self._openers is None:
            return text
        text = self._held + text
        end = len(text)
        if self._openers.search(text):
            if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
                self.stopped = True
                text = text[: min(starts)]
            else:
                end = next(
                    (at.start() for at in self._openers.finditer(text) if self._may_stop(text[at.start() :])), end
                )
        text, self._held = text[:end], text[end:]
        return text.translate(self._erase_stand_ins) if self._stand_ins else text

    def _may_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)


def _checked_stops(stop: Sequence[str]) -> list[str]:
    if not isinstance(stop, Sequence):
        raise ArgumentError(f"stop must be a string or a list of strings, not {type(stop).__name__}")
    stops = [stop] if isinstance(stop, str) else list(stop)
    for text in stops:
        check_text(text, "a stop string")
        if not text:
            raise ArgumentError("a stop string cannot be empty")
    return stops
