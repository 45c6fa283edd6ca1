"""The options that turn messages into a prompt."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypedDict

from typer import Option

from pyllm.cli.inputs import exists, read_file
from pyllm.cli.options import pairs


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
        if source and (exists(source) or source.endswith((".jinja", ".j2"))):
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
