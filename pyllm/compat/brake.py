"""Ends a completion where a program's stopping criteria say."""

from collections.abc import Iterable, Iterator

import pyllm
from pyllm.compat.hooks import Ids, Logits, StoppingCriteria, StoppingCriteriaList
from pyllm.compat.tokenizer import LlamaTokenizer


class Brake:
    """As a sampler it asks the criteria before each token, and changes nothing. `applied` then cuts the stream."""

    __name__ = "stopping_criteria"

    def __init__(self, criteria: Iterable[StoppingCriteria], prompt_length: int) -> None:
        self._criteria, self._prompt_length = StoppingCriteriaList(criteria), prompt_length
        self._length: int | None = None
        """How many tokens the completion keeps. The model may be ahead of the stream's reader."""

    def __call__(self, ids: Ids, logits: Logits) -> None:
        if self._length is None and self._criteria(ids, logits.copy()):
            self._length = len(ids) - self._prompt_length

    def applied(self, chunks: Iterator[pyllm.Chunk], tokenizer: LlamaTokenizer) -> Iterator[pyllm.Chunk]:
        tokens: list[int] = []
        texts: list[str] = []
        for chunk in chunks:
            if len(tokens) == self._length:
                # The stream may be holding back the start of a stop string.
                whole, sent = tokenizer.detokenize(tokens).decode(errors="replace"), "".join(texts)
                held = whole.partition(sent)[2] if sent else whole
                usage = pyllm.Usage(self._prompt_length, len(tokens), 0, 0, 0)
                yield pyllm.Chunk(held, [], completion=pyllm.Completion(sent + held, tokens, "stop", usage))
                return
            tokens += chunk.tokens
            texts.append(chunk.text)
            yield chunk
