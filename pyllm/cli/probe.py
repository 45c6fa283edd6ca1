"""What `trace` and `diff` share: the tokens to run, and the status of a finding."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from pyllm import Model
from pyllm.cli.inputs import read_file
from pyllm.errors import ArgumentError

FOUND = 3

_TEXT = "The quick brown fox jumps over the lazy dog, and then it runs away."
_IDS = range(1, 17)


@dataclass(frozen=True)
class Probe:
    """Which tokens."""

    prompt: Annotated[str | None, Option("--prompt", "-p", help="The text to run, without a chat template.")] = None
    file: Annotated[Path | None, Option("--file", "-f", help="Read that text from a file.")] = None
    ids: Annotated[str | None, Option(metavar="ID,...", help="Token ids, in place of a text.")] = None

    def __post_init__(self) -> None:
        if sum(each is not None for each in (self.prompt, self.file, self.ids)) > 1:
            raise ArgumentError("give only one of -p, -f and --ids")
        if self.ids is not None and not re.fullmatch(r"\[?[\s,]*([0-9]{1,9}([\s,]+|(?=]|$)))+]?", self.ids.strip()):
            raise ArgumentError(f"--ids takes numbers with commas or spaces between them, not {self.ids!r}")

    @property
    def is_given(self) -> bool:
        return self != Probe()

    def tokens(self, model: Model | None) -> list[int]:
        if self.ids is not None:
            return list(map(int, re.findall("[0-9]+", self.ids)))
        if model is None:
            raise ArgumentError("a text needs a model for pyllm to load; give --ids")
        if not self.is_given and model._tokenizer is None:
            return [token % model.vocab_size for token in _IDS]
        return model._encode(read_file(self.file) if self.file else _TEXT if self.prompt is None else self.prompt)
