"""From prompts and options to the chunks of their completions."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pyllm.engine.loop import StepLoop
from pyllm.engine.network import Network
from pyllm.engine.request import Prompt, Request
from pyllm.engine.results import Chunk
from pyllm.engine.runner import Runner
from pyllm.engine.sampling import GenerateSettings, ReplyOptions, among
from pyllm.engine.transcript import Outbox, Transcript
from pyllm.engine.work import parse_input
from pyllm.errors import ContextFullError, StateError, UnsupportedError
from pyllm.nn import EncoderDecoder
from pyllm.samplers import SamplerChain
from pyllm.samplers.chain import Link
from pyllm.samplers.recipe import recommended_sampling
from pyllm.text import Tokenizer
from pyllm.text.replies import ReplyReader
from pyllm.text.tokenizer import starts_text

if TYPE_CHECKING:
    from pyllm.text.grammar import Constraint


class _Opening(NamedTuple):
    """How one completion starts."""

    prompt: Prompt
    constraints: Sequence[Constraint]
    reader: ReplyReader | None
    continued: Sequence[int]
    """The tokens whose text it continues, if it does."""


class Generator:
    """Checks a call's prompts and submits them to a model's step loop, which the first call creates."""

    _loop_class = StepLoop

    def __init__(
        self, network: Network, tokenizer: Tokenizer | None, n_ctx: int, make_runner: Callable[[], Runner]
    ) -> None:
        metadata = network.checkpoint.metadata
        end_id = metadata.integer("tokenizer.ggml.eos_token_id", None)
        self._end_ids = tokenizer.end_ids if tokenizer else frozenset([] if end_id is None else [end_id])
        self._recommended = recommended_sampling(metadata, greedy=isinstance(network.architecture, EncoderDecoder))
        self._sizes = network.config.vocabulary_size, network.input_width
        self._decoder_start: Prompt | None = None
        if isinstance(network.architecture, EncoderDecoder):
            self._decoder_start = Prompt(np.array([network.architecture.start_token], np.int32), {})
        self._tokenizer = tokenizer
        self._n_ctx = n_ctx
        self._make_runner: Callable[[], Runner] | None = make_runner
        self._loop: StepLoop | None = None
        self._lock = threading.Lock()

    def complete(self, prompts: Sequence[object], options: Mapping[str, Any]) -> Iterator[Chunk]:
        """Bad arguments raise at once. The work starts when the first chunk is asked for."""
        settings, make = self._parse(options)
        if settings.stop and not self._tokenizer:
            raise UnsupportedError("the model has no vocabulary, so it cannot watch for stop strings")
        openings = []
        for given in prompts:
            prompt = self._checked(given, settings)
            continued = () if self._decoder_start or prompt.extras else prompt.tokens[-3:].tolist()
            reader = ReplyReader(self._tokenizer, settings.stop, continued) if self._tokenizer else None
            openings.append(_Opening(prompt, settings.constraints, reader, continued))
        return self._submit(openings, settings, make)

    def reply(self, tokenizer: Tokenizer, conversations: Sequence[Any], options: Mapping[str, Any]) -> Iterator[Chunk]:
        """`complete` for conversations."""
        from pyllm.text.replies.reply import prepare_reply

        own = among(ReplyOptions, options)
        settings, make = self._parse({name: value for name, value in options.items() if name not in own})
        openings = []
        for messages in conversations:
            # Each grammar of the chain is about the answer, so each has to let reasoning and calls through.
            replies = [prepare_reply(tokenizer, messages, constraint=each, **own) for each in settings.constraints]
            reply = replies[0] if replies else prepare_reply(tokenizer, messages, **own)
            constraints = [each.constraint for each in replies or [reply] if each.constraint]
            continued = reply.prompt if own.get("continue_final_message") else ()
            reader = reply.reader(settings.stop)
            openings.append(_Opening(self._checked(reply.prompt, settings), constraints, reader, continued))
        return self._submit(openings, settings, make)

    def close(self) -> None:
        with self._lock:
            if self._loop is not None:
                self._loop.close()
            self._make_runner = self._loop = None

    def _parse(self, options: Mapping[str, Any]) -> tuple[GenerateSettings, Callable[..., Request]]:
        """The settings of a call, and what makes its requests."""
        return GenerateSettings.parse(options, self._recommended), Request

    def _links(self, settings: GenerateSettings, constraints: Sequence[Constraint]) -> list[Link]:
        return settings.links(constraints)

    def _submit(
        self, openings: Sequence[_Opening], settings: GenerateSettings, make: Callable[..., Request]
    ) -> Iterator[Chunk]:
        outbox, requests = Outbox(), []
        for index, opening in enumerate(openings):
            prompt, source = (self._decoder_start, opening.prompt) if self._decoder_start else (opening.prompt, None)
            if settings.prompt_logprobs is not None and (source or prompt.extras):
                raise UnsupportedError("prompt_logprobs needs a prompt of tokens that the model predicts, one by one")
            chain = SamplerChain(self._links(settings, opening.constraints))
            chain.reset(() if prompt.extras else prompt.tokens)
            is_start = self._tokenizer is None or starts_text(self._tokenizer, opening.continued)
            parser = next((each for each in settings.constraints if each.has_value), None)
            requests.append(
                make(
                    prompt,
                    settings,
                    source=source,
                    n_ctx=self._n_ctx,
                    end_ids=self._end_ids,
                    pipeline=chain._bind(self._sizes[0], self._tokenizer, starts_text=is_start),
                    transcript=Transcript(outbox, index, settings, opening.reader, parser),
                )
            )
        return self._step_loop().stream(requests, outbox)

    def _checked(self, given: object, settings: GenerateSettings) -> Prompt:
        prompt = Prompt(*parse_input(given, *self._sizes))
        # An encoder's input does not share its sequence with the completion.
        if len(prompt.tokens) > self._n_ctx - (self._decoder_start is None and settings.max_tokens > 0):
            raise ContextFullError(
                f"the prompt's {len(prompt.tokens)} tokens leave no room in a context of n_ctx={self._n_ctx}"
            )
        return prompt

    def _step_loop(self) -> StepLoop:
        with self._lock:
            if self._make_runner is None:
                raise StateError("the model is closed")
            if self._loop is None:
                self._loop = self._loop_class(self._make_runner())
            return self._loop
