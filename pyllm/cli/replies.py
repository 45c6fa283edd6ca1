"""Streams a model's replies to stdout, and what there is to say about them to stderr."""

from collections.abc import Iterator
from dataclasses import dataclass

from pyllm import Chunk, Model, Usage
from pyllm.cli.template import TemplateOptions
from pyllm.cli.terminal import aside, note, write
from pyllm.engine.generate_options import GenerateOptions
from pyllm.text import encode_chat, encode_prompt


@dataclass
class Replier:
    model: Model
    sampling: GenerateOptions
    template: TemplateOptions
    verbose: bool
    text: str = ""
    """The latest reply, as far as it got."""

    def complete(self, prompt: str) -> None:
        if self.verbose:
            self._show_prompt(encode_prompt(self.model.tokenizer, prompt))
        self._show(self.model.generate(prompt, stream=True, **self.sampling))

    def answer(self, messages: list[dict[str, str]]) -> None:
        self.text = ""
        if self.verbose:
            self._show_prompt(encode_chat(self.model.tokenizer, messages, **self.template))
        self._show(self.model.chat(messages, stream=True, **self.template, **self.sampling))

    def _show_prompt(self, tokens: list[int]) -> None:
        note("prompt tokens: " + " ".join(f"{token}:{self.model.tokenizer.piece(token)!r}" for token in tokens))

    def _show(self, chunks: Iterator[Chunk]) -> None:
        is_reasoning = False
        try:
            for chunk in chunks:
                if chunk.reasoning or (is_reasoning and chunk.text):
                    aside(chunk.reasoning + "\n" * bool(chunk.text))
                    is_reasoning = not chunk.text
                self.text += chunk.text
                write(chunk.text)
        finally:
            if is_reasoning:
                aside("\n")
            if self.text and not self.text.endswith("\n"):
                write("\n")
        assert chunk.usage is not None
        if chunk.finish_reason == "length":
            note(f"note: the reply was cut short {self._limit(chunk.usage)}")
        if self.verbose:
            _show_timings(chunk.usage, ended_by_token=chunk.finish_reason == "stop" and not self.sampling.get("stop"))

    def _limit(self, usage: Usage) -> str:
        if usage.completion_tokens == self.sampling.get("max_tokens"):
            return f"at the limit of {usage.completion_tokens} tokens (-n)"
        if usage.total_tokens >= self.model.n_ctx and not self.sampling.get("shift"):
            return f"because the context of {self.model.n_ctx} tokens is full (-c)"
        return "because the cache is out of memory"


def _show_timings(usage: Usage, *, ended_by_token: bool) -> None:
    computed = usage.prompt_tokens - usage.cached_tokens
    note(f"prompt: {usage.prompt_tokens} tokens ({usage.cached_tokens} cached) {_rate(computed, usage.prompt_seconds)}")
    # The first token comes with the prompt, and the one that ends the turn takes a step but is not counted.
    steps = usage.completion_tokens - 1 + ended_by_token
    note(f"reply: {usage.completion_tokens} tokens {_rate(steps, usage.completion_seconds)}")
    if usage.drafted_tokens:
        note(f"drafts: {usage.accepted_tokens} of {usage.drafted_tokens} tokens accepted")


def _rate(tokens: int, seconds: float) -> str:
    return f"in {seconds:.2f} s" + (f", {tokens / seconds:.1f} tokens/s" if tokens > 0 and seconds > 0 else "")
