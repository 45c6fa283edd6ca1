"""Log-probabilities in OpenAI's two forms."""

import codecs
from collections.abc import Iterable, Sequence

from pyllm import Logprob, Model
from pyllm.server.wire import Json

_LEAST = -9999.0  # JSON has no infinity.
_Decoder = codecs.getincrementaldecoder("utf-8")


class Speller:
    """A model can have no vocabulary, or more logits than tokens."""

    def __init__(self, model: Model) -> None:
        self._tokenizer = model._tokenizer

    def text(self, token: int) -> str:
        tokenizer = self._tokenizer
        return tokenizer.piece(token) if tokenizer and token < tokenizer.vocab_size else f"token_id:{token}"

    def data(self, token: int) -> bytes:
        tokenizer = self._tokenizer
        return tokenizer._spell(token) if tokenizer and token < tokenizer.vocab_size else b""

    def entries(self, logprobs: Iterable[Logprob]) -> list[Json]:
        """As chats have them."""

        def entry(token: int, logprob: float) -> Json:
            return {"token": self.text(token), "logprob": max(logprob, _LEAST), "bytes": list(self.data(token))}

        return [
            entry(each.token, each.logprob) | {"top_logprobs": [entry(*pair) for pair in each.top.items()]}
            for each in logprobs
        ]


class Columns:
    """As text completions have them, piece by piece. Offsets count characters from the start of the prompt."""

    def __init__(self, speller: Speller, offset: int) -> None:
        self._speller, self._offset = speller, offset
        self._decoder = _Decoder("replace")

    def of_prompt(self, text: str, tokens: Sequence[int], logprobs: Sequence[Logprob | None]) -> Json:
        """A token that the text does not have, such as BOS, takes no room in it."""
        offsets, place, decoder = [], 0, _Decoder("replace")
        for token in tokens:
            offsets.append(place)
            piece = decoder.decode(self._speller.data(token))
            place += next((len(each) for each in (piece, piece.removeprefix(" ")) if text.startswith(each, place)), 0)
        return self._columns(tokens, logprobs, offsets)

    def of_next(self, logprobs: Sequence[Logprob]) -> Json:
        offsets = []
        for each in logprobs:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(self._speller.data(each.token)))
        return self._columns([each.token for each in logprobs], logprobs, offsets)

    def _columns(self, tokens: Sequence[int], logprobs: Sequence[Logprob | None], offsets: list[int]) -> Json:
        return {
            "tokens": [self._speller.text(token) for token in tokens],
            "token_logprobs": [each and max(each.logprob, _LEAST) for each in logprobs],
            "top_logprobs": [each and self._top(each) for each in logprobs],
            "text_offset": offsets,
        }

    def _top(self, entry: Logprob) -> dict[str, float]:
        """The token itself is always among them. Of two with one spelling, the likelier stays."""
        top: dict[str, float] = {}
        for token, logprob in [*entry.top.items(), (entry.token, entry.logprob)]:
            top.setdefault(self._speller.text(token), max(logprob, _LEAST))
        return top
