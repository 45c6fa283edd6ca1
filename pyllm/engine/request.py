"""One completion in progress: what it has generated, and when it ends."""

import dataclasses
import time
from collections import deque
from collections.abc import Mapping
from collections.abc import Set as AbstractSet
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyllm._runtime import Sampler
from pyllm.engine.results import Chunk, FinishReason, Usage
from pyllm.engine.sampling import GenerateSettings
from pyllm.errors import Error
from pyllm.text import TextStream

Outbox = deque[Chunk | Error]
"""Where the requests of one call leave their news."""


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
        text: TextStream | None,
        outbox: Outbox,
        index: int,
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
        self._settings = dataclasses.replace(settings, adapters=())  # So that only `adapters` keeps them.
        self._seed = settings.choose_seed()
        self._end_ids = frozenset() if settings.ignore_eos else end_ids
        self._text = text
        self._outbox = outbox
        self._index = index
        self._started = self._answered = 0.0

    @property
    def generated(self) -> int:
        return len(self.tokens) - self._prompt_length

    @property
    def is_shareable(self) -> bool:
        """Whether its tokens and `scales` say all about its sequence, so that another request can take that over."""
        return not self.prompt.extras and self.source is None

    def start(self) -> None:
        self._started = self._answered = time.perf_counter()
        if len(self.tokens) >= self._limit:
            self.finish("length")

    def advance(self, sampler: Sampler, logits: NDArray[np.float32]) -> None:
        """Choose the next token from one row of logits, and finish if that is the end."""
        settings = self._settings
        token = sampler.choose(
            logits[0], settings.temperature, settings.top_k, settings.top_p, settings.min_p, self._seed, self.generated
        )
        self._accept(token)

    def _accept(self, token: int) -> None:
        if self.generated == 0:
            self._answered = time.perf_counter()
        if token in self._end_ids:
            self.finish("stop")
            return
        self.tokens.append(token)
        self._outbox.append(Chunk(self._text.push(token) if self._text else "", [token], self._index))
        if self._text and self._text.stopped:
            self.finish("stop")
        elif len(self.tokens) >= self._limit:
            self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        rest = self._text.finish() if self._text else ""
        seconds = self._answered - self._started, time.perf_counter() - self._answered
        usage = Usage(len((self.source or self.prompt).tokens), self.generated, self.cached_tokens, *seconds)
        self._outbox.append(Chunk(rest, [], self._index, reason, usage))
        self.is_over = True

    def fail(self, error: Error) -> None:
        self._outbox.append(error)
        self.is_over = True
