"""Turns a conversation into a prompt."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pyllm.arguments import check_text
from pyllm.errors import ArgumentError, ModelWarning, TemplateError
from pyllm.text.messages import Message, checked_messages, plain_data
from pyllm.text.meter import LimitError
from pyllm.text.tokenizer import Tokenizer

_OWN_OPTIONS = ("messages", "tools", "add_generation_prompt")


def render_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    *,
    chat_template: str | None = None,
    template_args: Mapping[str, Any] | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
) -> str:
    """The text of a conversation's prompt, for people to read. For a model, use `encode_chat`.

    `chat_template` is Jinja source, or the name of one of the model's templates. `template_args` are more variables
    for it. `continue_final_message` leaves the last message open, in place of starting a new one.
    """
    chat = Chat(tokenizer, chat_template, template_args, tools, parse_special=True)
    return chat.render(chat.conversation(messages), add_generation_prompt, continue_final_message)


def encode_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    *,
    chat_template: str | None = None,
    template_args: Mapping[str, Any] | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    parse_special: bool = False,
) -> list[int]:
    """The ids of the prompt that `render_chat` gives, with one BOS if the model wants one.

    Only the template yields control tokens, unless `parse_special` lets the caller's strings do so too.
    """
    chat = Chat(tokenizer, chat_template, template_args, tools, parse_special=parse_special)
    return chat.encode(chat.render(chat.conversation(messages), add_generation_prompt, continue_final_message))


class Chat:
    """The template that a request uses, with every variable of it but the messages."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        chat_template: str | None,
        template_args: Mapping[str, Any] | None,
        tools: Sequence[Mapping[str, Any]] | None,
        *,
        parse_special: bool,
    ) -> None:
        from pyllm.text.template import compile_template

        if tools is not None and not (isinstance(tools, list | tuple) and all(isinstance(t, Mapping) for t in tools)):
            raise ArgumentError("tools must be a list of dicts, each the JSON description of a tool")
        vocabulary = tokenizer._vocabulary
        self._tokenizer = tokenizer
        self.shield: Callable[[str], str] = str if parse_special else tokenizer._encoder.shield
        """Keeps the control strings in a caller's text from becoming tokens."""
        self.source = _choose_template(vocabulary.templates, chat_template, bool(tools))
        self.template = compile_template(self.source)
        if "messages" not in self.template.names:
            raise TemplateError("the chat template never uses `messages`; give a working one with chat_template=")
        self.variables = {
            **{f"{role}_token": vocabulary.pieces[token_id] for role, token_id in vocabulary.roles.items()},
            "documents": None,
            **plain_data(_checked_arguments(template_args, self.template.names), "template_args", self.shield),
            "tools": plain_data(tools or None, "tools", self.shield),
        }

    def conversation(self, messages: Sequence[Mapping[str, Any]]) -> list[Message]:
        """A checked and shielded copy of a caller's messages."""
        conversation: list[Message] = plain_data(checked_messages(messages), "messages", self.shield)
        return conversation

    def render(
        self, conversation: list[Message], add_generation_prompt: bool = True, continue_final_message: bool = False
    ) -> str:
        """The prompt's text, still shielded."""
        if self.variables["tools"] and "tools" not in self.template.names:
            raise TemplateError("the chat template does not support tools; give one that does with chat_template=")
        if not continue_final_message:
            return self._run(conversation, add_generation_prompt)

        *earlier, final = conversation
        if final["role"] != "assistant" or final.get("content") is None:
            raise ArgumentError(
                "continue_final_message needs the last message to be the assistant's, and to have content"
            )
        from pyllm.text.encoder import random_tag

        # The tag shows where the message ends, and the space after it whether the template trims messages.
        tag = random_tag()
        tagged = final | {"content": f"{final['content']}{tag} "}
        text, found, rest = self._run([*earlier, tagged], add_generation_prompt=False).rpartition(tag)
        if not found:
            raise TemplateError("the chat template leaves out the final message, so it cannot be continued")
        text = text.replace(tag + " ", "").replace(tag, "")
        return text if rest.startswith(" ") else text.rstrip()

    def encode(self, text: str) -> list[int]:
        """The ids of what `render` gave."""
        check_text(text, "the chat template's output")
        return self._tokenizer._with_prefix(self._tokenizer._encoder.encode_shielded(text))

    def _run(self, conversation: list[Message], add_generation_prompt: bool) -> str:
        """Beside tool calls, some templates need the content to be absent, and others need it to be empty."""
        variables = self.variables | {"add_generation_prompt": add_generation_prompt}
        try:
            return self.template.render(variables | {"messages": conversation})
        except TemplateError as error:
            if isinstance(error, LimitError) or all("content" in message for message in conversation):
                raise
        return self.template.render(variables | {"messages": [{"content": ""} | message for message in conversation]})


def _choose_template(templates: Mapping[str, str], requested: str | None, has_tools: bool) -> str:
    names = ", ".join(sorted(templates)) or "it has none"
    if requested is not None:
        check_text(requested, "chat_template")
        if requested in templates:
            return templates[requested]
        if "{{" not in requested and "{%" not in requested:
            raise TemplateError(
                f"chat_template {requested[:60]!r} is neither Jinja source nor one of the model's templates ({names})"
            )
        return requested.removeprefix("\ufeff")  # Python keeps a file's byte order mark.
    if has_tools and "tool_use" in templates:
        return templates["tool_use"]
    if templates.get("default"):
        return templates["default"]
    if templates.keys() - {"default"}:
        raise TemplateError(f"the model has no default chat template; name one with chat_template= ({names})")
    raise TemplateError(
        "the model has no chat template; give its Jinja source with chat_template= or --chat-template, "
        "or complete plain text with generate() or --raw"
    )


def _checked_arguments(arguments: Mapping[str, Any] | None, mentioned: frozenset[str]) -> Mapping[str, Any]:
    if not isinstance(arguments, Mapping | None):
        raise ArgumentError(f"template_args must be a dict, not {type(arguments).__name__}")
    for name in arguments or {}:
        if name in _OWN_OPTIONS:
            raise ArgumentError(f"{name} is an option of its own, and cannot be set in template_args")
        if name not in mentioned:
            message = f"template_args has {name!r}, which has no effect: the chat template never uses it"
            warnings.warn(message, ModelWarning, stacklevel=4)
    return arguments or {}
