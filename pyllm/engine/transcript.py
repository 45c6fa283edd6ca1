"""From a completion's tokens to its chunks and its result."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from pyllm.engine.generate_options import GenerateSettings
from pyllm.engine.job import Job
from pyllm.engine.results import Chunk, Completion, FinishReason, Logprob, Usage
from pyllm.errors import Error
from pyllm.text.replies import Delta, ReplyReader

if TYPE_CHECKING:
    from pyllm.text.grammar import Constraint


class Transcript:
    """Without a reader, for a model that has no vocabulary, there are tokens but no text."""

    def __init__(
        self,
        job: Job,
        index: int,
        settings: GenerateSettings,
        reader: ReplyReader | None,
        constraint: Constraint | None,
    ) -> None:
        self.prompt_logprobs: list[Logprob | None] | None = None if settings.prompt_logprobs is None else [None]
        self._logprobs: list[Logprob] | None = None if settings.logprobs is None else []
        self.job, self.index, self._reader, self._constraint = job, index, reader, constraint
        self._tokens: list[int] = []
        self._deltas: list[Delta] = []

    def add(self, token: int, logprob: Logprob | None) -> bool:
        """Returns whether a stop string has appeared."""
        self._tokens.append(token)
        if self._logprobs is not None and logprob:
            self._logprobs.append(logprob)
        self._deltas.append(delta := self._reader.push(token) if self._reader else Delta())
        if self.job.streams:
            text, reasoning, calls = delta
            self.job.post(Chunk(text, [token], self.index, reasoning, calls, (logprob,) if logprob else ()))
        return self._reader is not None and self._reader.stopped

    def close(self, reason: FinishReason, usage: Usage) -> None:
        reader = self._reader
        self._deltas.append(last := reader.finish(is_cut=reason == "length") if reader else Delta())
        text, calls = "".join(delta.text for delta in self._deltas), reader.tool_calls if reader else []
        is_whole_answer = reason == "stop" and not calls and not (reader and reader.stopped)
        reasoned = max((count for count, delta in enumerate(self._deltas, 1) if delta.reasoning), default=0)
        completion = Completion(
            text,
            self._tokens,
            "tool_calls" if calls and reason == "stop" else reason,
            replace(usage, reasoning_tokens=min(reasoned, len(self._tokens))) if reasoned else usage,
            reasoning="".join(delta.reasoning for delta in self._deltas) or None,
            tool_calls=calls,
            parsed=self._constraint.parse(text) if self._constraint and is_whole_answer else None,
            logprobs=self._logprobs,
            prompt_logprobs=self.prompt_logprobs,
            stop_string=reader.stop_string if reader else None,
        )
        self.job.end(self.index, Chunk(last.text, [], self.index, last.reasoning, last.tool_calls, (), completion))

    def fail(self, error: Error) -> None:
        self.job.end(self.index, error)
