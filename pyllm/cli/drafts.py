"""The options of speculative decoding."""

import contextlib
from dataclasses import dataclass
from typing import Annotated

from typer import Option

from pyllm.cli.options import Loading
from pyllm.engine.generate_options import GenerateOptions
from pyllm.errors import ArgumentError


@dataclass(frozen=True)
class Drafts:
    """Where guesses for speculative decoding come from."""

    draft_model: Annotated[
        str | None,
        Option("--draft-model", "--model-draft", "-md", metavar="MODEL", help="A small model that guesses ahead."),
    ] = None
    draft_ngram: Annotated[bool, Option("--draft-ngram", help="Guess ahead from repeats in the text.")] = False
    draft_tokens: Annotated[
        int | None, Option("--draft-tokens", "--draft-max", min=0, help="The most guesses in a step.")
    ] = None

    def __post_init__(self) -> None:
        if self.draft_model and self.draft_ngram:
            raise ArgumentError("give either --draft-model or --draft-ngram")

    def load(self, loading: Loading, stack: contextlib.ExitStack) -> GenerateOptions:
        if self.draft_model:
            return {
                "draft": stack.enter_context(loading.load_draft(self.draft_model)),
                "draft_tokens": self.draft_tokens,
            }
        return {"draft": "ngram" if self.draft_ngram else None, "draft_tokens": self.draft_tokens}
