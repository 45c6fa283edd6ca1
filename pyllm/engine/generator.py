"""From prompts and options to jobs for a model's step loop."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from pyllm.engine.activity import Activity
from pyllm.engine.adapter import AdapterMix
from pyllm.engine.drafts import NGRAMS
from pyllm.engine.forks import mend_after_forks
from pyllm.engine.generate_options import GenerateSettings, ReplyOptions, among
from pyllm.engine.job import Job
from pyllm.engine.loop import StepLoop
from pyllm.engine.network import Network
from pyllm.engine.options import Batching
from pyllm.engine.prefix_states import PrefixStates
from pyllm.engine.prefixes import scope_of
from pyllm.engine.request import Request
from pyllm.engine.runner import Runner
from pyllm.engine.scheduler import Scheduler
from pyllm.engine.transcript import Transcript
from pyllm.engine.work import Input, parse_input
from pyllm.errors import ArgumentError, ContextFullError, StateError, UnsupportedError
from pyllm.nn import EncoderDecoder
from pyllm.samplers import SamplerChain
from pyllm.samplers.chain import Link
from pyllm.samplers.recipe import recommended_sampling
from pyllm.text import Tokenizer
from pyllm.text.replies import ReplyReader
from pyllm.text.tokenizer import starts_text

if TYPE_CHECKING:
    from pyllm.engine.driver import Driver
    from pyllm.text.grammar import Constraint

_Result = TypeVar("_Result")

_private_scopes = itertools.count(-1, -1)  # Adapters have the other numbers.


class Shape(NamedTuple):
    """How a call wants its results."""

    n: int
    streams: bool


class _Opening(NamedTuple):
    """How the completions of one prompt start."""

    prompt: Input
    constraints: Sequence[Constraint]
    make_reader: Callable[[], ReplyReader] | None
    continued: Sequence[int]
    """The tokens whose text they continue, if they do."""


class Generator:
    """Checks a call's prompts and makes a job of them. The first call creates the step loop."""

    def __init__(
        self,
        network: Network,
        tokenizer: Tokenizer | None,
        n_ctx: int,
        make_runner: Callable[[], Runner],
        batching: Batching,
        *,
        is_observed: bool = False,
    ) -> None:
        self._is_observed = is_observed
        metadata = network.checkpoint.metadata
        end_id = metadata.integer("tokenizer.ggml.eos_token_id", None)
        self._end_ids = tokenizer.end_ids if tokenizer else frozenset([] if end_id is None else [end_id])
        self._recommended = recommended_sampling(metadata, greedy=isinstance(network.architecture, EncoderDecoder))
        self._sizes = network.config.vocabulary_size, network.input_width
        self._decoder_start: Input | None = None
        if isinstance(network.architecture, EncoderDecoder):
            self._decoder_start = Input(np.array([network.architecture.start_token], np.int32))
        self._tokenizer, self._n_ctx, self._batching = tokenizer, n_ctx, batching
        self._make_runner: Callable[[], Runner] | None = make_runner
        self._runner: Runner | None = None
        self._loop: StepLoop | None = None
        self._driver: Driver | None = None
        self._lock = threading.RLock()  # A signal's handler may call `close` in a thread that holds it.
        mend_after_forks(self)

    def complete(self, prompts: Sequence[object], shape: Shape, options: Mapping[str, Any]) -> Job:
        """Bad arguments raise at once. The work starts when the job is read."""
        settings, make = self._parse(options)
        if settings.stop and not self._tokenizer:
            raise UnsupportedError("the model has no vocabulary, so it cannot watch for stop strings")
        openings, tokenizer, constraints = [], self._tokenizer, settings.constraints
        for given in prompts:
            prompt = self._checked(given, settings)
            continued = () if self._decoder_start or prompt.extras else prompt.tokens[-3:].tolist()
            make_reader = functools.partial(ReplyReader, tokenizer, settings.stop, continued) if tokenizer else None
            openings.append(_Opening(prompt, constraints, make_reader, continued))
        return self._job(openings, shape, settings, make)

    def reply(
        self, tokenizer: Tokenizer, conversations: Sequence[Any], shape: Shape, options: Mapping[str, Any]
    ) -> Job:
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
            make_reader = functools.partial(reply.reader, settings.stop)
            openings.append(_Opening(self._checked(reply.prompt, settings), constraints, make_reader, continued))
        return self._job(openings, shape, settings, make)

    def with_prefixes(self, network: Network, adapters: AdapterMix, use: Callable[[PrefixStates], _Result]) -> _Result:
        runner, loop = self._open()
        return loop.between_steps(lambda scheduler: use(PrefixStates(network, runner, scheduler.prefixes(), adapters)))

    @property
    def recommended(self) -> Mapping[str, Any]:
        """The model's own options for sampling."""
        return self._recommended

    def activity(self) -> Activity:
        return loop.activity() if (loop := self._loop) else Activity()

    def loop(self) -> StepLoop:
        return self._open()[1]

    def driver(self) -> Driver:
        from pyllm.engine.driver import Driver  # asyncio is slow to import.

        loop = self.loop()
        with self._lock:
            driver = self._driver = self._driver or Driver(loop)
            return driver

    def close(self) -> None:
        with self._lock:
            if self._loop is not None:
                self._loop.close()
            self._make_runner = self._runner = self._loop = self._driver = None

    def _parse(self, options: Mapping[str, Any]) -> tuple[GenerateSettings, Callable[..., Request]]:
        """The settings of a call, and what makes its requests."""
        return GenerateSettings.parse(options, self._recommended), Request

    def _links(self, settings: GenerateSettings, constraints: Sequence[Constraint]) -> list[Link]:
        return settings.links(constraints)

    def _job(
        self, openings: Sequence[_Opening], shape: Shape, settings: GenerateSettings, make: Callable[..., Request]
    ) -> Job:
        self._check_shift(settings)
        adapters, settings = settings.adapters, replace(settings, adapters=())  # Only the job may keep them in memory.
        shared = scope_of(adapters)
        # What starts from embeddings or from an encoder's input is shared only by the completions of that prompt.
        is_private = [bool(self._decoder_start or opening.prompt.extras) for opening in openings]
        scopes = [((next(_private_scopes), 0.0),) if private else shared for private in is_private]
        if self._is_observed and settings.draft:
            raise ArgumentError("on_eval would see guesses that are thrown away, so it cannot go with a draft")
        parser = next((each for each in settings.constraints if each.has_value), None)

        def make_request(job: Job, index: int) -> Request:
            opening = openings[index // shape.n]
            prompt, source = (self._decoder_start, opening.prompt) if self._decoder_start else (opening.prompt, None)
            chain = SamplerChain(self._links(settings, opening.constraints))
            chain._completion = index % shape.n
            chain.reset(prompt.tokens if settings.penalizes_prompt and not prompt.extras else ())
            is_start = self._tokenizer is None or starts_text(self._tokenizer, opening.continued)
            reader = opening.make_reader() if opening.make_reader else None
            return make(
                prompt,
                settings,
                source=source,
                # A callback sees every token of each request, and may change them in different ways.
                scope=((next(_private_scopes), 0.0),) if self._is_observed else scopes[index // shape.n],
                n_ctx=self._n_ctx,
                end_ids=self._end_ids,
                pipeline=chain._bind(self._sizes[0], self._tokenizer, starts_text=is_start),
                transcript=Transcript(job, index, settings, reader, parser),
            )

        return Job(len(openings) * shape.n, make_request, adapters, streams=shape.streams, progress=settings.progress)

    def _check_shift(self, settings: GenerateSettings) -> None:
        if settings.shifts:
            self._open()[0].graph.check_shift()
            if (settings.shift_keep or 0) >= self._n_ctx:
                raise ArgumentError(f"shift_keep={settings.shift_keep} leaves nothing to drop from n_ctx={self._n_ctx}")

    def _checked(self, given: object, settings: GenerateSettings) -> Input:
        prompt = parse_input(given, *self._sizes)
        if settings.prompt_logprobs is not None and (self._decoder_start or prompt.extras):
            raise UnsupportedError("prompt_logprobs needs a prompt of tokens that the model predicts, one by one")
        if prompt.extras and settings.draft not in (None, NGRAMS):
            raise UnsupportedError("a draft model cannot read another model's embeddings")
        # An encoder's input does not share its sequence with the completion.
        if len(prompt.tokens) > self._n_ctx - (self._decoder_start is None and settings.max_tokens > 0):
            raise _too_long(len(prompt.tokens), self._n_ctx)
        return prompt

    def _after_fork(self) -> None:
        """Leaves behind the parent's requests and whatever they held."""
        self._lock, self._driver = threading.RLock(), None
        if self._loop and not self._loop.is_idle:
            self._runner = self._loop = None

    def _open(self) -> tuple[Runner, StepLoop]:
        with self._lock:
            if make_runner := self._make_runner:
                runner = self._runner = self._runner or make_runner()
                loop = self._loop = self._loop or StepLoop(Scheduler(runner, self._batching))
            if self._make_runner is None:  # Perhaps only since those were made.
                self.close()
                raise StateError("the model is closed")
            return runner, loop


def _too_long(tokens: int, n_ctx: int) -> ContextFullError:
    error = ContextFullError(f"the prompt's {tokens} tokens leave no room in a context of n_ctx={n_ctx}")
    error._counts = tokens, n_ctx
    return error
