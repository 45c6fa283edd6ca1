"""The options that shape a prompt, and the model that reads it."""

import contextlib
import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypedDict

from typer import Option

from pyllm import Adapter, Model
from pyllm.cli.inputs import read_file
from pyllm.cli.options import Loading, pairs
from pyllm.engine.generate_options import GenerateOptions
from pyllm.errors import ArgumentError


@dataclass(frozen=True)
class Adapters:
    """Which LoRA adapters and control vectors to use."""

    lora: Annotated[
        list[str] | None, Option(metavar="ADAPTER,...", help="A GGUF adapter, a PEFT folder or org/repo. Repeatable.")
    ] = None
    lora_scaled: Annotated[
        list[str] | None, Option(metavar="ADAPTER:SCALE,...", help="The same, at another scale than 1.")
    ] = None
    control_vector: Annotated[
        list[str] | None, Option(metavar="FILE,...", help="A GGUF file of directions to steer by. Repeatable.")
    ] = None
    control_vector_scaled: Annotated[
        list[str] | None, Option(metavar="FILE:SCALE,...", help="The same, at another scale than 1.")
    ] = None
    control_vector_layer_range: Annotated[
        tuple[int, int] | None, Option(metavar="FIRST LAST", help="Steer only after these blocks.")
    ] = None

    def __post_init__(self) -> None:
        with_scales("--lora-scaled", self.lora, self.lora_scaled)  # A slip should not wait for the model to load.
        if not self._vectors() and self.control_vector_layer_range:
            raise ArgumentError("--control-vector-layer-range would have no effect without a control vector")

    def load(self, model: Model) -> list[Adapter]:
        bounds = self.control_vector_layer_range
        layers = range(bounds[0], bounds[1] + 1) if bounds else None
        return [
            *(
                model.load_lora(name, scale)
                for name, scale in with_scales("--lora-scaled", self.lora, self.lora_scaled)
            ),
            *(model.load_control_vector(name, scale, layers=layers) for name, scale in self._vectors()),
        ]

    def _vectors(self) -> list[tuple[str, float]]:
        return with_scales("--control-vector-scaled", self.control_vector, self.control_vector_scaled)


def with_scales(option: str, plain: list[str] | None, scaled: list[str] | None) -> list[tuple[str, float]]:
    found = [(name, 1.0) for name in _items(plain)]
    for item in _items(scaled):
        name, _, text = item.rpartition(":")
        try:
            scale = float(text)
        except ValueError:
            scale = math.nan
        if not name or not math.isfinite(scale):
            raise ArgumentError(f"{option} takes ADAPTER:SCALE, not {item!r}")
        found.append((name, scale))
    return found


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


def _items(values: list[str] | None) -> list[str]:
    """Commas separate them, unless they are in the name of a file."""
    items = []
    for value in values or []:
        is_whole = any(map(_exists, (value, value.rpartition(":")[0])))
        items += [value] if is_whole else value.split(",")
    return items


def _exists(text: str) -> bool:
    """Unlike those of Path, these do not raise for text that cannot be a file's name."""
    return os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111


class TemplateOptions(TypedDict):
    chat_template: str | None
    template_args: dict[str, Any]


@dataclass(frozen=True)
class Template:
    """How messages become a prompt."""

    system: Annotated[str | None, Option("--system", "--system-prompt", "-sys", help="A system message.")] = None
    chat_template: Annotated[
        str | None,
        Option("--chat-template", "--chat-template-file", help="Jinja source, a file, or a name that the model has."),
    ] = None
    template_arg: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="A variable for the template, as JSON or text. Repeatable.")
    ] = None

    @property
    def is_given(self) -> bool:
        return self.system is not None or self.chat_template is not None or bool(self.template_arg)

    @property
    def opening(self) -> list[dict[str, str]]:
        """The messages that a conversation starts with."""
        return [] if self.system is None else [{"role": "system", "content": self.system}]

    def read(self) -> TemplateOptions:
        source = self.chat_template
        if source and (_exists(source) or source.endswith((".jinja", ".j2"))):
            # Jinja drops a final newline, as reading does. Only one of them may go.
            source = read_file(Path(source)) + "\n"
        variables = {key: _value(text) for key, text in pairs("--template-arg", self.template_arg).items()}
        return {"chat_template": source, "template_args": variables}


def _value(text: str) -> Any:
    try:
        # As a string, Python's "False" would be true.
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (ValueError, RecursionError):
        return text
