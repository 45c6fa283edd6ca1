"""OpenAI's text completions."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from fastapi import APIRouter, Request, Response

from pyllm import Chunk, Completion, Logprob, Model
from pyllm.server.bodies import MOST_COMPLETIONS, Choosing, Many, TopCount
from pyllm.server.failures import Failure
from pyllm.server.logprobs import Columns, Speller
from pyllm.server.routes.choices import Envelope
from pyllm.server.service import Service, completions_of
from pyllm.server.wire import Json

router = APIRouter()

_OPENAI_MAX_TOKENS = 16


class CompletionBody(Choosing):
    prompt: str | Many[int] | Many[str | Many[int]]
    echo: bool = False
    logprobs: TopCount | Literal[False] | None = None
    best_of: int | None = None
    suffix: Literal[""] = ""

    def options(self) -> Json:
        if self.best_of not in (None, self.n):
            raise Failure("best_of must equal n: ask for n completions with logprobs, and choose", param="best_of")
        top = (self.n_probs or None) if self.logprobs is None or self.logprobs is False else self.logprobs
        return super().options() | {"logprobs": top, "prompt_logprobs": top if self.echo else None}

    def prompts(self) -> list[str | list[int]]:
        prompts = listed(self.prompt)
        if not 0 < len(prompts) * self.n <= MOST_COMPLETIONS:
            message = f"a request can have 1 to {MOST_COMPLETIONS} completions, not {len(prompts) * self.n}"
            raise Failure(message, param="prompt")
        return prompts


class _Prompt(NamedTuple):
    text: str
    tokens: list[int]


@router.post("/v1/completions")
@router.post("/completions")
async def completions(request: Request) -> Response:
    service, body = Service.of(request), await CompletionBody.of(request)
    name, options = service.resolve(body.model), body.options()
    if options["max_tokens"] is None and service.settings.defaults.get("max_tokens") is None:
        options["max_tokens"] = _OPENAI_MAX_TOKENS
    prompts = await asyncio.to_thread(lambda: [_both_forms(service.model, each) for each in body.prompts()])
    chunks = await service.complete(name, [prompt.tokens for prompt in prompts], options)

    speller = None if options["logprobs"] is None else Speller(service.model)
    writers = [_Writer(index, prompts[index // body.n], body.echo, speller) for index in range(len(prompts) * body.n)]
    envelope = Envelope(body, name, "cmpl-", "text_completion")
    if body.stream:
        opening = [choice for writer in writers for choice in writer.opening()]
        return envelope.stream(opening, chunks, lambda chunk: writers[chunk.index].pieces(chunk))
    results = await completions_of(chunks)
    return await envelope.whole(map(_Writer.whole, writers, results), results)


def listed(given: str | list[int] | list[str | list[int]]) -> list[str | list[int]]:
    """A text or its tokens, or a list of such, as a list."""
    is_one = isinstance(given, str) or (given and isinstance(given[0], int))
    return [given] if is_one else given  # type: ignore[list-item, return-value]


def _both_forms(model: Model, given: str | list[int]) -> _Prompt:
    if isinstance(given, str):
        return _Prompt(given, model._encode(given))
    tokenizer = model._tokenizer
    spelled = [token for token in given if tokenizer and 0 <= token < tokenizer.vocab_size]
    return _Prompt(tokenizer.decode(spelled, show_special=True) if tokenizer else "", given)


class _Writer:
    """Writes one choice. Without a speller, it has no log-probabilities."""

    def __init__(self, index: int, prompt: _Prompt, echoes: bool, speller: Speller | None) -> None:
        self._index, self._prompt, self._echoes = index, prompt, echoes
        self._columns = Columns(speller, len(prompt.text)) if speller else None

    def whole(self, completion: Completion) -> Json:
        logprobs = self._next(completion.logprobs or ())
        if self._columns and logprobs and completion.prompt_logprobs:
            earlier = self._columns.of_prompt(*self._prompt, completion.prompt_logprobs)
            logprobs = {name: earlier[name] + values for name, values in logprobs.items()}
        return self._choice(self._prompt.text * self._echoes + completion.text, logprobs, completion.finish_reason)

    def opening(self) -> Iterator[Json]:
        if self._echoes and not self._columns:
            yield self._choice(self._prompt.text)

    def pieces(self, chunk: Chunk) -> Iterator[Json]:
        if self._echoes and self._columns:  # The prompt's log-probabilities come with the result, and must go first.
            yield from [self.whole(chunk.completion)] if chunk.completion else []
        elif chunk.text or chunk.logprobs or chunk.finish_reason:
            yield self._choice(chunk.text, self._next(chunk.logprobs), chunk.finish_reason)

    def _next(self, logprobs: Sequence[Logprob]) -> Json | None:
        return self._columns.of_next(logprobs) if self._columns else None

    def _choice(self, text: str, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}
