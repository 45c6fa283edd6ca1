"""The templates that `chat_format` and `chat_handler` can name."""

import json
import reprlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyllm
from pyllm.errors import ModelWarning, UnsupportedError
from pyllm.text.messages import plain_data

_OWN_PREFIX = "chat_template."
OWN_FORMAT = f"{_OWN_PREFIX}default"


@dataclass(frozen=True)
class ChatFormat:
    """Jinja source or the name of one of the model's templates, and what goes with it."""

    template: str | None
    stop: Sequence[str] = ()
    """For a vocabulary in which the end of a turn is ordinary text."""


@dataclass(frozen=True)
class ChatFormatterResponse:
    """A conversation as text, and the strings that end a reply to it."""

    prompt: str
    stop: list[str]


class Jinja2ChatFormatter:
    """A template of one's own. Give `to_chat_handler()` to `Llama` as its `chat_handler`."""

    def __init__(
        self,
        template: str,
        eos_token: str,
        bos_token: str,
        add_generation_prompt: bool = True,
        stop_token_ids: Sequence[int] | None = None,
    ) -> None:
        self.template, self.eos_token, self.bos_token = template, eos_token, bos_token
        self.add_generation_prompt, self.stop_token_ids = add_generation_prompt, stop_token_ids

    def __call__(self, *, messages: Sequence[Mapping[str, Any]], **variables: Any) -> ChatFormatterResponse:
        """Render the template."""
        from pyllm.text.template import compile_template

        given = plain_data({"messages": messages, **self._settings, **variables}, "the variables")
        return ChatFormatterResponse(compile_template(self.template).render(given), [self.eos_token])

    def to_chat_handler(self) -> "ChatHandler":
        """The function that answers a chat with this template."""
        return ChatHandler(self)

    @property
    def _settings(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in ("bos_token", "eos_token", "add_generation_prompt")}

    def _format(self, tokenizer: pyllm.Tokenizer) -> ChatFormat:
        # Variables that came from the caller could not yield control tokens, so the template sets them itself.
        settings = "".join(f"{{% set {name} = {_literal(value)} %}}" for name, value in self._settings.items())
        stops = [self.eos_token, *map(tokenizer.piece, self.stop_token_ids or ())]
        return ChatFormat(f"{settings}{{{{ '' }}}}{self.template}", [stop for stop in stops if stop])


@dataclass(frozen=True)
class ChatHandler:
    """Takes a `Llama` and the arguments of `create_chat_completion`. Any other keyword is a variable of the template.

    Programs wrap one to set such a variable as `enable_thinking`.
    """

    source: str | Jinja2ChatFormatter

    def __call__(self, *, llama: Any, **given: Any) -> Any:
        return llama._chat(self.source, given)


def get_chat_completion_handler(name: str) -> ChatHandler:
    """The `chat_handler` that a `chat_format` stands for."""
    check_name(name)
    return ChatHandler(name)


def own_handlers(metadata: Mapping[str, str]) -> dict[str, Callable[..., Any]]:
    """For each of the model's templates."""
    keys = [key.removeprefix("tokenizer.") for key in metadata]
    names = [OWN_FORMAT if key == "chat_template" else key for key in keys]
    return {name: ChatHandler(name) for name in names if name.startswith(_OWN_PREFIX)}


def format_of(name: object, tokenizer: pyllm.Tokenizer) -> ChatFormat:
    """For a `chat_format` or a formatter. None is the model's own template."""
    if isinstance(name, Jinja2ChatFormatter):
        return name._format(tokenizer)
    if name is None and tokenizer.chat_template is None:
        message = "the model has no chat template, so it gets Llama 2's, as in llama-cpp-python; name a chat_format"
        warnings.warn(message, ModelWarning, stacklevel=4)
        return _FORMATS["llama-2"]
    check_name(name)
    if not isinstance(name, str) or name == OWN_FORMAT:
        return ChatFormat(None)
    return _FORMATS.get(name) or ChatFormat(name.removeprefix(_OWN_PREFIX))


def check_name(name: object) -> None:
    if name is not None and not (isinstance(name, str) and (name in _FORMATS or name.startswith(_OWN_PREFIX))):
        raise UnsupportedError(
            f"chat_format {reprlib.repr(name)} is not one of {', '.join(_FORMATS)}; leave it out for the model's own "
            "template, or give one as chat_handler=Jinja2ChatFormatter(...).to_chat_handler()"
        )


def _literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _each_turn(turn: str, opening: str, before: str = "''") -> str:
    """A template from Jinja expressions: for a `message`, for the start of the reply, and for what comes first."""
    return f"{{{{ {before} }}}}{{% for message in messages %}}{{{{ {turn} }}}}{{% endfor %}}{{{{ {opening} }}}}"


def _chatml(system: str) -> ChatFormat:
    turn = r"'<|im_start|>' ~ message.role ~ '\n' ~ message.content ~ '<|im_end|>\n'"
    before = rf"'' if messages[0].role == 'system' else '<|im_start|>system\n{system}<|im_end|>\n'"
    return ChatFormat(_each_turn(turn, r"'<|im_start|>assistant\n'", before), ["<|im_end|>"])


def _two_roles(user: str, assistant: str, system: str, opening: str = "''") -> str:
    """For a family without a system role, whose users' turns have the `text` of a system message before them."""
    return (
        "{% set held = namespace(text='') %}{% for message in messages %}"
        "{% if message.role == 'system' and not loop.last %}"
        f"{{% set held.text = held.text ~ {system} %}}"
        "{% elif message.role == 'assistant' %}"
        f"{{% set text = held.text %}}{{{{ {user} if text }}}}{{% set held.text = '' %}}{{{{ {assistant} }}}}"
        "{% else %}"
        f"{{% set text = held.text ~ message.content %}}{{{{ {user} }}}}{{% set held.text = '' %}}"
        f"{{% endif %}}{{% endfor %}}{{{{ {opening} }}}}"
    )


_PARAGRAPH = r"message.content ~ '\n\n'"

_FORMATS = {
    "chatml": _chatml(""),
    "chatml-function-calling": _chatml(""),
    "qwen": _chatml("You are a helpful assistant."),
    "llama-2": ChatFormat(
        _two_roles(
            "('<s>[INST] ' ~ text ~ ' [/INST]')",
            "' ' ~ message.content ~ ' </s>'",
            r"'<<SYS>>\n' ~ message.content ~ '\n<</SYS>>\n\n'",
        ),
        ["</s>"],
    ),
    "llama-3": ChatFormat(
        _each_turn(
            r"'<|start_header_id|>' ~ message.role ~ '<|end_header_id|>\n\n' ~ message.content ~ '<|eot_id|>'",
            r"'<|start_header_id|>assistant<|end_header_id|>\n\n'",
        ),
        ["<|eot_id|>"],
    ),
    "mistral-instruct": ChatFormat(
        _two_roles("('[INST] ' ~ text ~ ' [/INST]')", "message.content ~ '</s>'", _PARAGRAPH), ["</s>"]
    ),
    "gemma": ChatFormat(
        _two_roles(
            r"('<start_of_turn>user\n' ~ text ~ '<end_of_turn>\n')",
            r"'<start_of_turn>model\n' ~ message.content ~ '<end_of_turn>\n'",
            _PARAGRAPH,
            r"'<start_of_turn>model\n'",
        ),
        ["<end_of_turn>"],
    ),
    "zephyr": ChatFormat(
        _each_turn(r"'<|' ~ message.role ~ '|>\n' ~ message.content ~ '</s>\n'", r"'<|assistant|>\n'"), ["</s>"]
    ),
}
