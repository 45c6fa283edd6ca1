"""What generation returns."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

FinishReason: TypeAlias = Literal["stop", "length"]


@dataclass(frozen=True)
class Usage:
    """The tokens and the time of one completion."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    """Those of the prompt's tokens that an earlier call had already computed."""
    prompt_seconds: float
    """Until the first token was chosen."""
    completion_seconds: float
    """From then on."""

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class Completion:
    """A finished generation."""

    text: str
    tokens: list[int]
    """The generated ids: without the end-of-turn token, but with those of a stop string."""
    finish_reason: FinishReason
    """Either "stop", at the end of the turn or at a stop string, or "length", at `max_tokens` or a full context."""
    usage: Usage

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Chunk:
    """A piece of a streamed generation. Joined, the chunks' `text` and `tokens` are those of the `Completion`."""

    text: str
    tokens: list[int]
    index: int = 0
    """Which of a list of prompts this belongs to."""
    finish_reason: FinishReason | None = None
    """Set in the last chunk, as is `usage`."""
    usage: Usage | None = None


def collect(chunks: Iterable[Chunk], count: int) -> list[Completion]:
    """Joins the chunks of `count` prompts."""
    texts: list[list[str]] = [[] for _ in range(count)]
    tokens: list[list[int]] = [[] for _ in range(count)]
    finished = {}
    for chunk in chunks:
        index = chunk.index
        texts[index].append(chunk.text)
        tokens[index] += chunk.tokens
        if chunk.finish_reason and chunk.usage:
            finished[index] = Completion("".join(texts[index]), tokens[index], chunk.finish_reason, chunk.usage)
    return [finished[index] for index in range(count)]
