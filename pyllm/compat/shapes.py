"""The parts that the results of completions and of chats are made of."""

import codecs
import dataclasses
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import pyllm
from pyllm.compat.tokenizer import LlamaTokenizer

Result: TypeAlias = dict[str, Any]


class Envelope:
    """What every chunk of one result has around its choice."""

    def __init__(self, prefix: str, kind: str, model: str) -> None:
        self._fields = {"id": f"{prefix}-{uuid.uuid4()}", "object": kind, "created": int(time.time()), "model": model}

    def around(self, logprobs: Result | None = None, finish_reason: str | None = None, **content: Any) -> Result:
        return self._fields | {
            "choices": [{**content, "index": 0, "logprobs": logprobs, "finish_reason": finish_reason}]
        }


def usage_of(prompt_tokens: int, completion_tokens: int) -> Result:
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return {"usage": counts | {"total_tokens": prompt_tokens + completion_tokens}}


def with_content(chunks: Iterable[pyllm.Chunk]) -> Iterator[pyllm.Chunk]:
    """Joins each chunk that shows nothing, such as half a character, to the next. The last one always comes."""
    tokens: list[int] = []
    logprobs: list[pyllm.Logprob] = []
    for chunk in chunks:
        tokens += chunk.tokens
        logprobs += chunk.logprobs
        if chunk.text or chunk.tool_calls or chunk.completion:
            yield dataclasses.replace(chunk, tokens=tokens, logprobs=logprobs)
            tokens, logprobs = [], []


class TextLogprobs:
    """Lays out a text's log-probabilities as lists, a few tokens at a time."""

    def __init__(self, tokenizer: LlamaTokenizer, offset: int) -> None:
        """`offset` is where the first token is in the text, which counts characters and includes the prompt."""
        self._tokenizer, self._offset = tokenizer, offset
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def of(self, tokens: Sequence[int], entries: Sequence[pyllm.Logprob | None], *, special: bool = False) -> Result:
        offsets = []
        for token in tokens:
            offsets.append(max(self._offset, 0))
            self._offset += len(self._characters.decode(self._tokenizer.detokenize([token], special=special)))
        return {
            "tokens": [self._text(token, special) for token in tokens],
            "text_offset": offsets,
            "token_logprobs": [entry and entry.logprob for entry in entries],
            "top_logprobs": [entry and self._top(entry, special) for entry in entries],
        }

    def _top(self, entry: pyllm.Logprob, special: bool) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in entry.top.items():  # Of tokens with the same text, the likeliest stays.
            top.setdefault(self._text(token, special), logprob)
        return top | {self._text(entry.token, special): entry.logprob}

    def _text(self, token: int, special: bool) -> str:
        return self._tokenizer.detokenize([token], special=special).decode(errors="ignore")


def chat_logprobs(tokenizer: LlamaTokenizer, entries: Sequence[pyllm.Logprob]) -> Result:
    def described(token: int, logprob: float) -> Result:
        data = tokenizer.detokenize([token])
        return {"token": data.decode(errors="ignore"), "bytes": list(data), "logprob": logprob}

    def with_top(entry: pyllm.Logprob) -> Result:
        top = entry.top | {entry.token: entry.logprob}
        return described(entry.token, entry.logprob) | {"top_logprobs": [described(*each) for each in top.items()]}

    return {"content": [with_top(entry) for entry in entries], "refusal": None}
