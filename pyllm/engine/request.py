"""One completion in progress: what the model has to read next, and when it ends."""

import time
from collections.abc import Mapping
from collections.abc import Set as AbstractSet
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyllm._runtime import Samplers, Sampling, Sequence
from pyllm.engine.results import FinishReason, Logprob, Usage
from pyllm.engine.sampling import GenerateSettings
from pyllm.engine.transcript import Transcript
from pyllm.engine.work import Work
from pyllm.errors import Error
from pyllm.samplers.pipeline import Pipeline


class Prompt(NamedTuple):
    tokens: NDArray[np.int32]
    extras: Mapping[str, NDArray[Any]]
    """The graph's other inputs for them, such as embeddings."""


class Request:
    def __init__(
        self,
        prompt: Prompt,
        settings: GenerateSettings,
        *,
        source: Prompt | None = None,
        n_ctx: int,
        end_ids: AbstractSet[int],
        pipeline: Pipeline,
        transcript: Transcript,
    ) -> None:
        self.tokens: list[int] = prompt.tokens.tolist()
        """The prompt, then what was generated."""
        self.prompt = prompt
        self.source = source
        """What an encoder reads. The prompt is then the decoder's start token."""
        self.adapters = settings.adapters
        self.scales = {factors.number: scale for factors, scale in settings.adapters}
        """Tells its choice of adapters from any other, without keeping them in memory."""
        self.cached_tokens = 0
        self.is_over = False
        """Finished, failed or cancelled. Any thread may set this."""
        self._prompt_length = len(self.tokens)
        self._limit = min(n_ctx, len(self.tokens) + settings.max_tokens)
        self._top, self._prompt_top = settings.logprobs, settings.prompt_logprobs
        self._unscored = 0 if settings.prompt_logprobs is None else len(self.tokens) - 1
        self._end_ids = frozenset() if settings.ignore_eos else end_ids
        self._pipeline = pipeline
        self._transcript = transcript
        self._started = self._answered = 0.0

    @property
    def generated(self) -> int:
        return len(self.tokens) - self._prompt_length

    @property
    def is_shareable(self) -> bool:
        """Whether its tokens and `scales` say all about its sequence, so that another request can take that over."""
        return not self.prompt.extras and self.source is None

    @property
    def first_wanted(self) -> int:
        """The first position whose logits it needs. Its sequence cannot be any longer."""
        return len(self.tokens) - 1 - self._unscored

    def start(self) -> None:
        self._started = self._answered = time.perf_counter()
        if not self._unscored:
            self._finish_if_due()

    def work(self, sequence: Sequence, room: int) -> Work:
        """The next tokens for the model to read, at most `room` of them, and what to do with their logits."""
        start, last, extras = len(sequence), len(self.tokens) - 1, self.prompt.extras
        # A piece of work has the prompt's extras for all its tokens or for none.
        has_extras = extras and start < self._prompt_length
        stop = min(start + room, self._prompt_length if has_extras else last + 1)
        samplings = []
        if self._unscored:
            nothing = Samplers(self._pipeline.vocabulary_size, [])
            targets = self.tokens[self.first_wanted + 1 : stop + 1]
            samplings = [Sampling(nothing, top=self._prompt_top, target=target) for target in targets]
        if stop > last:
            samplings.append(self._pipeline.begin(self._top))
        own = {name: values[start:stop] for name, values in extras.items()} if has_extras else {}
        return Work(
            sequence, np.array(self.tokens[start:stop], np.int32), len(samplings), own, self.adapters, samplings
        )

    def advance(self, work: Work) -> None:
        """Takes in the results of its latest work, and finishes if that is the end."""
        samplings = work.samplings
        if self._unscored and (logprobs := self._transcript.prompt_logprobs):
            scored, samplings = samplings[: self._unscored], samplings[self._unscored :]
            logprobs += map(_logprob, scored, self.tokens[len(logprobs) : len(logprobs) + len(scored)])
            self._unscored -= len(scored)
            if not self._unscored:
                self._finish_if_due()
        if samplings and not self.is_over:
            self._choose(samplings[0])

    def finish(self, reason: FinishReason) -> None:
        seconds = self._answered - self._started, time.perf_counter() - self._answered
        usage = Usage(len((self.source or self.prompt).tokens), self.generated, self.cached_tokens, *seconds)
        try:
            self._transcript.close(reason, usage)
        except Error as error:
            self._transcript.fail(error)
        self.is_over = True

    def fail(self, error: Error) -> None:
        self._transcript.fail(error)
        self.is_over = True

    def _choose(self, sampling: Sampling) -> None:
        pipeline = self._pipeline
        token = pipeline.commit(pipeline.finish(sampling))
        self._accept(token, None if self._top is None else _logprob(sampling, token))
        # What a grammar forces needs no logits of its own, so the next step reads all of it at once.
        while self._top is None and not self.is_over and (forced := pipeline.forced_tokens()):
            for token in forced:
                if not self.is_over:
                    self._accept(pipeline.commit(pipeline.force(token)))

    def _accept(self, token: int, logprob: Logprob | None = None) -> None:
        if self.generated == 0:
            self._answered = time.perf_counter()
        if token in self._end_ids:
            self.finish("stop")
            return
        self.tokens.append(token)
        self.finish("stop") if self._transcript.add(token, logprob) else self._finish_if_due()

    def _finish_if_due(self) -> None:
        if self._pipeline.must_end:
            self.finish("stop")
        elif len(self.tokens) >= self._limit:
            self.finish("length")


def _logprob(sampling: Sampling, token: int) -> Logprob:
    return Logprob(token, sampling.score(token), sampling.top_scores())
