"""Decodes tokens as they are generated, and watches for stop strings."""

import re
from codecs import utf_8_decode
from collections.abc import Iterable, Mapping, Sequence

from pyllm.arguments import check_text
from pyllm.errors import ArgumentError
from pyllm.text.tokenizer import Tokenizer, starts_text

# Decoded text never holds a surrogate, so those can stand for control tokens.
_STAND_INS = range(0xD800, 0xE000)

MOST_STOPS = 4096
LONGEST_STOP = 10_000


class Decoder:
    """Turns tokens into whole characters. Each of `controls` comes out as one character that no text holds."""

    def __init__(self, tokenizer: Tokenizer, controls: Iterable[str], prompt: Sequence[int]) -> None:
        self.stand_ins = dict(zip(controls, map(chr, _STAND_INS), strict=False))
        """The character of each control string."""
        self._stand_ins_by_id = {tokenizer._vocabulary.controls[text]: char for text, char in self.stand_ins.items()}
        self._tokenizer = tokenizer
        self._size = tokenizer.vocab_size
        self._seen: dict[int, bytes] = {}  # Asking the tokenizer is half of the cost of a token.
        # An unfinished character has at most three bytes.
        tail = b"".join([self._bytes_of(token_id) for token_id in prompt[-3:]])
        self._partial = tail[utf_8_decode(tail, "replace", False)[1] :]
        self._drop_space = tokenizer._vocabulary.adds_space and starts_text(tokenizer, prompt)

    def push(self, token_id: int) -> str:
        if token_id in self._stand_ins_by_id:
            return self._stand_ins_by_id[token_id]
        data = self._seen.get(token_id)
        if data is None:
            data = self._seen[token_id] = self._bytes_of(token_id)
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        data = self._partial + data
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def finish(self) -> str:
        rest, self._partial = self._partial, b""
        return rest.decode(errors="replace")

    def _bytes_of(self, token_id: int) -> bytes:
        # A model's output matrix is often padded beyond its vocabulary.
        return b"" if token_id >= self._size else self._tokenizer.token_bytes(token_id)


class StopFilter:
    """Passes a decoder's text on, without its stand-ins, up to the first stop string."""

    def __init__(self, stops: Sequence[str], stand_ins: Mapping[str, str]) -> None:
        self.stopped = False
        self.found: str | None = None
        self._stops = {form: stop for stop in stops for form in (stop, with_stand_ins(stop, stand_ins))}
        openers = "".join({re.escape(stop[0]) for stop in self._stops})
        self._openers = re.compile(f"[{openers}]") if openers else None
        self._erase_stand_ins = dict.fromkeys(map(ord, stand_ins.values()))
        self._held = ""

    def push(self, text: str) -> str:
        """Of the held text and the new, return what comes before any stop string or possible start of one."""
        if self._openers is not None:
            if self.stopped:
                return ""
            text = self._held + text
            end = len(text)
            if self._openers.search(text):
                if matches := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
                    start, stop = min(matches)
                    self.stopped, self.found, text = True, self._stops[stop], text[:start]
                else:
                    places = (at.start() for at in self._openers.finditer(text))
                    end = next((place for place in places if self._may_stop(text[place:])), end)
            text, self._held = text[:end], text[end:]
        return text.translate(self._erase_stand_ins) if self._erase_stand_ins else text

    def flush(self) -> str:
        """Return the held text, which nothing is going to complete."""
        held, self._held = self._held, ""
        return held.translate(self._erase_stand_ins)

    def _may_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)


def open_stream(
    tokenizer: Tokenizer, stop: Sequence[str], prompt: Sequence[int], markers: Iterable[str] = ()
) -> tuple[Decoder, StopFilter]:
    """The two halves of a stream. Stand-ins go to the control tokens in `markers`, and to hidden ones in `stop`."""
    stops, controls = _checked_stops(stop), tokenizer._vocabulary.controls
    shown = {text for stop in stops for text in controls if text in stop and controls[text] in tokenizer._hidden_ids}
    shown |= controls.keys() & markers
    if len(shown) > len(_STAND_INS):
        raise ArgumentError(f"the stop strings mention more than {len(_STAND_INS)} control tokens")
    decoder = Decoder(tokenizer, sorted(shown, key=lambda text: (-len(text), text)), prompt)
    return decoder, StopFilter(stops, decoder.stand_ins)


def with_stand_ins(text: str, stand_ins: Mapping[str, str]) -> str:
    """The form that a text takes in a decoder's output when its control strings come as tokens."""
    for control, stand_in in stand_ins.items():
        text = text.replace(control, stand_in)
    return text


def _checked_stops(stop: Sequence[str]) -> list[str]:
    if not isinstance(stop, Sequence):
        raise ArgumentError(f"stop must be a string or a list of strings, not {type(stop).__name__}")
    stops = [stop] if isinstance(stop, str) else list(stop)
    if len(stops) > MOST_STOPS:
        raise ArgumentError(f"there are {len(stops):,} stop strings, and the limit is {MOST_STOPS:,}")
    for text in stops:
        check_text(text, "a stop string")
        if len(text) > LONGEST_STOP:
            raise ArgumentError(f"a stop string has {len(text):,} characters, and the limit is {LONGEST_STOP:,}")
        if not text:
            raise ArgumentError("a stop string cannot be empty")
    return stops
