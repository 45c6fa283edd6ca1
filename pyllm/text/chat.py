"""Turns a conversation into a prompt."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pyllm.errors import ArgumentError, ModelWarning, TemplateError
from pyllm.text.messages import checked_messages, plain_data
from pyllm.text.tokenizer import Tokenizer, check_text

if TYPE_CHECKING:
    from pyllm.text.template import Template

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
    return _render(
        tokenizer, messages, chat_template, template_args, tools, add_generation_prompt, continue_final_message, str
    )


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
    encoder = tokenizer._encoder
    shield = str if parse_special else encoder.shield
    text = _render(
        tokenizer, messages, chat_template, template_args, tools, add_generation_prompt, continue_final_message, shield
    )
    check_text(text, "the chat template's output")
    return tokenizer._with_prefix(encoder.encode_shielded(text))


def _render(
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    chat_template: str | None,
    template_args: Mapping[str, Any] | None,
    tools: Sequence[Mapping[str, Any]] | None,
    add_generation_prompt: bool,
    continue_final_message: bool,
    shield: Callable[[str], str],
) -> str:
    from pyllm.text.encoder import random_tag
    from pyllm.text.template import compile_template

    conversation = plain_data(checked_messages(messages), "messages", shield)
    if tools is not None and not (isinstance(tools, list | tuple) and all(isinstance(t, Mapping) for t in tools)):
        raise ArgumentError("tools must be a list of dicts, each the JSON description of a tool")
    vocabulary = tokenizer._vocabulary
    template = compile_template(_choose_template(vocabulary.templates, chat_template, bool(tools)))
    if "messages" not in template.names:
        raise TemplateError("the chat template never uses `messages`; give a working one with chat_template=")
    if tools and "tools" not in template.names:
        raise TemplateError("the chat template does not support tools; give one that does with chat_template=")

    variables = {
        **{f"{role}_token": vocabulary.pieces[token_id] for role, token_id in vocabulary.roles.items()},
        "documents": None,
        **plain_data(_checked_arguments(template_args, template.names), "template_args", shield),
        "messages": conversation,
        "tools": plain_data(tools or None, "tools", shield),
        "add_generation_prompt": add_generation_prompt and not continue_final_message,
    }
    if not continue_final_message:
        return _run(template, variables)

    if conversation[-1]["role"] != "assistant" or "content" not in conversation[-1]:
        raise ArgumentError("continue_final_message needs the last message to be the assistant's, and to have content")
    # The tag shows where the message ends, and the space after it whether the template trims messages.
    tag = random_tag()
    conversation[-1]["content"] += tag + " "
    text, found, rest = _run(template, variables).rpartition(tag)
    if not found:
        raise TemplateError("the chat template leaves out the final message, so it cannot be continued")
    text = text.replace(tag + " ", "").replace(tag, "")
    return text if rest.startswith(" ") else text.rstrip()


def _run(template: Template, variables: dict[str, Any]) -> str:
    """Beside tool calls, some templates need the content to be absent, and others need it to be empty."""
    try:
        return template.render(variables)
    except TemplateError:
        if all("content" in message for message in variables["messages"]):
            raise
    return template.render(variables | {"messages": [{"content": ""} | message for message in variables["messages"]]})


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
        return requested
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
