"""`Llama.create_completion`."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyllm
from pyllm import arguments
from pyllm.compat.base import Base
from pyllm.compat.brake import Brake
from pyllm.compat.errors import PromptTooLongError
from pyllm.compat.grammar import LlamaGrammar
from pyllm.compat.hooks import LogitsProcessor, StoppingCriteria
from pyllm.compat.sampling import after_prompt, built_in_samplers, functions
from pyllm.compat.shapes import Envelope, Result, TextLogprobs, usage_of, with_content
from pyllm.errors import UnsupportedError
from pyllm.samplers.chain import Link
from pyllm.text import encode_prompt


class _Part(NamedTuple):
    """A piece of a result."""

    text: str
    logprobs: Result | None
    token_count: int = 0
    finish_reason: str | None = None


class Completions(Base):
    """A part of `Llama`."""

    def __call__(self, *positional: Any, **named: Any) -> Any:
        """The same as `create_completion`."""
        return self.create_completion(*positional, **named)

    def create_completion(
        self,
        prompt: str | Sequence[int],
        suffix: str | None = None,
        max_tokens: int | None = 16,
        temperature: float = 0.8,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        logprobs: int | None = None,
        echo: bool = False,
        stop: str | Sequence[str] | None = None,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        repeat_penalty: float = 1.0,
        top_k: int = 40,
        stream: bool = False,
        seed: int | None = None,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        model: str | None = None,
        stopping_criteria: Sequence[StoppingCriteria] | None = None,
        logits_processor: Sequence[LogitsProcessor] | None = None,
        grammar: LlamaGrammar | None = None,
        logit_bias: Mapping[int, float] | None = None,
    ) -> Any:
        """Continue a text or token ids. It gives a dict in OpenAI's shape or, with `stream`, an iterator of them."""
        given = dict(locals())
        if suffix:
            raise UnsupportedError("suffix is not supported: write the model's fill-in-the-middle tokens in the prompt")
        ids = self._prompt_ids(prompt)
        text = prompt if isinstance(prompt, str) else self._tokenizer.decode(ids, show_special=True)
        top = None if logprobs is None else int(logprobs) if isinstance(logprobs, bool) else logprobs
        brake = Brake(functions("stopping_criteria", stopping_criteria), len(ids))
        samplers = [after_prompt(ids, brake)] * bool(stopping_criteria) + self._chain(ids, given)
        self._begin(ids)
        # A model with an encoder closes a text in a way of its own.
        source, options = prompt if isinstance(prompt, str) and prompt else ids, self._generation_options(given)
        chunks = self._memory.model.generate(source, stream=True, sampler=samplers, logprobs=top, **options)

        parts = self._parts(with_content(self._followed(ids, brake.applied(chunks, self.tokenizer_))), len(text), top)
        parts = itertools.chain([self._echo(text, ids, top)] if echo else [], parts)
        envelope = Envelope("cmpl", "text_completion", self._name(model))
        return _streamed(parts, envelope) if stream else _joined(list(parts), envelope, len(ids))

    def _prompt_ids(self, prompt: str | Sequence[int]) -> list[int]:
        ids = encode_prompt(self._tokenizer, prompt) if isinstance(prompt, str) else prompt
        if isinstance(ids, list) and not ids and self._tokenizer.bos_id is not None:
            ids = [self._tokenizer.bos_id]
        return list(arguments.token_ids(ids, self.n_vocab()).tolist())

    def _chain(self, prompt: Sequence[int], given: Mapping[str, Any]) -> list[Link]:
        processors = [after_prompt(prompt, each) for each in functions("logits_processor", given["logits_processor"])]
        seed = self._next_seed(given["seed"])
        return processors + built_in_samplers(given, given["temperature"], self.last_n_tokens_size, seed)

    def _begin(self, prompt: Sequence[int]) -> None:
        if len(prompt) >= (n_ctx := self._memory.model.n_ctx):
            raise PromptTooLongError.of(len(prompt), n_ctx)
        self._memory.before_completion(prompt)

    def _followed(self, prompt: list[int], chunks: Iterable[pyllm.Chunk]) -> Iterator[pyllm.Chunk]:
        """Notes what the model has read, for `save_state`. It reads a token only to choose the next."""
        read = prompt.copy()
        unread: list[int] = []
        for chunk in chunks:
            if not (last := chunk.completion) or (last.finish_reason != "length" and last.stop_string is None):
                read += unread
            self._memory.after_completion(read)
            unread = chunk.tokens
            yield chunk

    def _parts(self, chunks: Iterable[pyllm.Chunk], offset: int, top: int | None) -> Iterator[_Part]:
        layout = TextLogprobs(self.tokenizer_, offset)
        for chunk in chunks:
            logprobs = None if top is None else layout.of(chunk.tokens, chunk.logprobs)
            yield _Part(chunk.text, logprobs, len(chunk.tokens), chunk.finish_reason)

    def _echo(self, text: str, ids: list[int], top: int | None) -> _Part:
        """The prompt. Its log-probabilities leave out a BOS, and the first is None even so."""
        if top is None:
            return _Part(text, None)
        scored = self._memory.model.generate(ids, max_tokens=0, prompt_logprobs=top, lora=self._memory.adapter)
        shown = ids[ids[0] == self._tokenizer.bos_id :]
        entries = [None, *(scored.prompt_logprobs or [])[len(ids) - len(shown) + 1 :]][: len(shown)]
        # Some vocabularies put a space before the text, so it is the ends that line up.
        spelled = self.detokenize(shown, special=True).decode(errors="replace")
        return _Part(text, TextLogprobs(self.tokenizer_, len(text) - len(spelled)).of(shown, entries, special=True))


def _streamed(parts: Iterable[_Part], envelope: Envelope) -> Iterator[Result]:
    for part in parts:
        if part.text or (part.logprobs and part.token_count):
            yield envelope.around(part.logprobs, text=part.text)
        if part.finish_reason:
            yield envelope.around(None, part.finish_reason, text="")


def _joined(parts: list[_Part], envelope: Envelope, prompt_length: int) -> Result:
    lists = [part.logprobs for part in parts if part.logprobs]
    logprobs = {key: [item for each in lists for item in each[key]] for key in lists[0]} if lists else None
    result = envelope.around(logprobs, parts[-1].finish_reason, text="".join(part.text for part in parts))
    return result | usage_of(prompt_length, sum(part.token_count for part in parts))
