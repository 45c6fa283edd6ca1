"""One completion in progress: what the model has to read next, and when it ends."""

import time
from collections.abc import Set as AbstractSet

import numpy as np

from pyllm._runtime import Samplers, Sampling, Sequence
from pyllm.engine.generate_options import GenerateSettings
from pyllm.engine.prefixes import Key, Scope
from pyllm.engine.results import FinishReason, Logprob, Usage
from pyllm.engine.transcript import Transcript
from pyllm.engine.work import Input, Work
from pyllm.errors import Error
from pyllm.samplers.pipeline import Pipeline

_ENDLESS = 2**63


class Request:
    """Positions count all its tokens. Its sequence is shorter, by those that were `dropped`."""

    def __init__(
        self,
        prompt: Input,
        settings: GenerateSettings,
        *,
        source: Input | None,
        scope: Scope,
        n_ctx: int,
        end_ids: AbstractSet[int],
        pipeline: Pipeline,
        transcript: Transcript,
    ) -> None:
        self.tokens: list[int] = prompt.tokens.tolist()
        """The prompt, then what was generated."""
        self.prompt, self.settings, self.pipeline, self.job = prompt, settings, pipeline, transcript.job
        self.index = transcript.index
        self.source = source
        """What an encoder reads. The prompt is then the decoder's start token."""
        self.scope = scope
        self.cached_tokens = self.drafted = self.accepted = self.dropped = 0
        self.settled = 0
        """How many of the tokens that its sequence has read, if it has, are final."""
        self.limit = min(_ENDLESS if settings.shifts else n_ctx, len(self.tokens) + settings.max_tokens)
        self._has_ended = False
        self._prompt_length = len(self.tokens)
        self._top, self._prompt_top = settings.logprobs, settings.prompt_logprobs
        self._unscored = 0 if settings.prompt_logprobs is None else len(self.tokens) - 1
        self._end_ids = frozenset() if settings.ignore_eos else end_ids
        self._transcript = transcript
        self._answered = 0.0

    @property
    def is_over(self) -> bool:
        """Finished, failed or cancelled."""
        return self._has_ended or self.job.is_cancelled

    @property
    def generated(self) -> int:
        return len(self.tokens) - self._prompt_length

    @property
    def is_shareable(self) -> bool:
        """Whether its sequence is what any request with these tokens and adapters would compute."""
        return not self.prompt.extras and self.source is None and not self.dropped

    @property
    def first_wanted(self) -> int:
        """The first position whose logits it needs. Its sequence cannot have gone any further."""
        return len(self.tokens) - 1 - self._unscored

    @property
    def usable(self) -> int:
        """The position that its sequence can keep. Ctrl-C may have come between the logits and the choice."""
        return self.settled if self.is_over else min(self.settled, self.first_wanted)

    def key(self, length: int) -> Key:
        return Key.of(self.scope, self.tokens[:length])

    def rank(self, position: int) -> float:
        """The lowest go first, so that a long prompt never stalls a stream."""
        return len(self.tokens) - position

    def start(self) -> None:
        if not self._unscored:
            self._finish_if_due()

    def work(self, sequence: Sequence, room: int) -> Work:
        """The next tokens for the model to read, at most `room` of them, and what to do with their logits."""
        start, last, extras = len(sequence) + self.dropped, len(self.tokens) - 1, self.prompt.extras
        # A piece of work has the prompt's extras for all its tokens or for none.
        has_extras = extras and start < self._prompt_length
        stop = self.settled = min(start + room, self._prompt_length if has_extras else last + 1)
        samplings = []
        if self._unscored:
            nothing = Samplers(self.pipeline.vocabulary_size, [])
            targets = self.tokens[self.first_wanted + 1 : stop + 1]
            samplings = [Sampling(nothing, top=self._prompt_top, target=target) for target in targets]
        if stop > last:
            samplings.append(self.pipeline.begin(self._top))
        own = {name: values[start:stop] for name, values in extras.items()} if has_extras else {}
        return Work(sequence, np.array(self.tokens[start:stop], np.int32), len(samplings), own, (), samplings)

    def with_draft(self, work: Work, draft: list[int]) -> Work:
        """Makes a work that ends in a choice go on with guesses at the next tokens."""
        end = len(work.sequence) + len(work.tokens)
        return work._replace(
            tokens=np.array([*work.tokens.tolist(), *draft], np.int32),
            wanted=1 + len(draft),
            samplings=[*work.samplings, *self.pipeline.begin_ahead(draft, self._top)],
            marks=range(end, end + len(draft)),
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
            first, *ahead = samplings
            self.drafted += len(ahead)
            self._choose(first)
            if ahead:
                self._verify(work.tokens[-len(ahead) :].tolist(), ahead)

    def finish(self, reason: FinishReason) -> None:
        now = time.perf_counter()
        answered = self._answered or now
        usage = Usage(
            len((self.source or self.prompt).tokens),
            self.generated,
            self.cached_tokens,
            answered - self.job.started,
            now - answered,
            self.drafted,
            self.accepted,
            self.dropped,
        )
        try:
            self._transcript.close(reason, usage)
        except Error as error:
            self._transcript.fail(error)
        self._has_ended = True

    def fail(self, error: Error) -> None:
        self._transcript.fail(error)
        self._has_ended = True

    def _verify(self, draft: list[int], samplings: list[Sampling]) -> None:
        """Each guess that turns out to be the token in its place makes the logits after it count."""
        for guess, sampling in zip(draft, samplings, strict=True):
            if self.is_over or self.tokens[self.settled] != guess:
                return
            self.settled += 1
            self.accepted += 1
            if self.settled == len(self.tokens):  # Otherwise a grammar has forced the next one already.
                self._choose(self.pipeline.catch_up(sampling, self._top))

    def _choose(self, sampling: Sampling) -> None:
        pipeline = self.pipeline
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
        if self._transcript.add(token, logprob):
            self.finish("stop")
        else:
            self._finish_if_due()

    def _finish_if_due(self) -> None:
        if self.pipeline.must_end:
            self.finish("stop")
        elif len(self.tokens) >= self.limit:
            self.finish("length")


def _logprob(sampling: Sampling, token: int) -> Logprob:
    return Logprob(token, sampling.score(token), sampling.top_scores())
