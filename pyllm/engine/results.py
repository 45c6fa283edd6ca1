"""What generation returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from pyllm.text.replies import ToolCall, ToolCallDelta

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Logprob:
    """How likely the model found a token, before any sampler."""

    token: int
    logprob: float
    """The natural logarithm of its probability."""
    top: dict[int, float]
    """The same for the likeliest tokens in its place, best first."""


@dataclass(frozen=True)
class Usage:
    """The tokens and the time of one completion."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    """Those of the prompt's tokens that were computed for another request."""
    prompt_seconds: float
    """Until the first token was chosen."""
    completion_seconds: float
    """From then on."""
    drafted_tokens: int = 0
    """The guesses that the model checked."""
    accepted_tokens: int = 0
    """Those of them that were right."""
    dropped_tokens: int = 0
    """Those that shifts took out of the context."""
    reasoning_tokens: int = 0
    """Those of the completion's that came up to the end of its reasoning."""

    @property
    def total_tokens(self) -> int:
        """Those of the prompt and of the completion."""
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class Completion:
    """A finished generation."""

    text: str
    tokens: list[int]
    """The generated ids: without the end-of-turn token, but with those of a stop string."""
    finish_reason: FinishReason
    """Either "length" if it was cut off, or "tool_calls" if it has any, or else "stop"."""
    usage: Usage
    reasoning: str | None = None
    """What a chat model thought before it answered."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    parsed: Any = None
    """Under a `json_schema`, the value of the text, unless that was cut off."""
    logprobs: list[Logprob] | None = None
    """One for each of `tokens`, if they were asked for."""
    prompt_logprobs: list[Logprob | None] | None = None
    """One for each of the prompt's tokens, if they were asked for. The first is None."""
    stop_string: str | None = None
    """The one that ended it, if any did."""

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn in OpenAI's form, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning is not None:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.to_dict() for call in self.tool_calls]
        return message

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Chunk:
    """A piece of a streamed generation. Joined, the chunks' text, tokens and reasoning are the `Completion`'s."""

    text: str
    tokens: list[int]
    index: int = 0
    """The place that its completion has in a call's list of results."""
    reasoning: str = ""
    tool_calls: Sequence[ToolCallDelta] = ()
    logprobs: Sequence[Logprob] = ()
    completion: Completion | None = None
    """The whole result, in the last chunk."""

    @property
    def finish_reason(self) -> FinishReason | None:
        """The completion's, in its last chunk."""
        return self.completion.finish_reason if self.completion else None

    @property
    def usage(self) -> Usage | None:
        """The completion's, in its last chunk."""
        return self.completion.usage if self.completion else None
