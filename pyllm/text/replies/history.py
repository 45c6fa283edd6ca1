"""Puts earlier calls and their results in the form that a template shows.

Templates disagree on that form, and many leave out what they do not expect. So each form is tried with numbered tags
in place of the arguments and the results, and the first that shows every tag is used.
"""

import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pyllm.errors import ArgumentError, TemplateError
from pyllm.text.chat import Chat
from pyllm.text.messages import REASONING_KEYS, Message, plain_data
from pyllm.text.meter import LimitError
from pyllm.text.replies.call_format import CallFormat
from pyllm.text.replies.output import parse_json
from pyllm.text.replies.parts import ToolCall

_UNPARSED = "unparsed_arguments"
"""The one argument of a call whose own are not a JSON object, as when the token limit cut them off."""


@dataclass(frozen=True)
class _Form:
    """One way to hand calls to a template."""

    as_text: bool = False
    """Whether arguments are JSON text, not a dict."""
    one_by_one: bool = False
    """Whether each call has a message of its own, followed by its result."""
    content_apart: bool = False
    """Whether words beside calls have a message of their own, and the calls' content is None."""
    inline: CallFormat | None = None
    """The format in which calls are written into the content, for a template that ignores `tool_calls`."""


def mentions_calls(messages: list[Message]) -> bool:
    return any("tool_calls" in message or message["role"] == "tool" for message in messages)


def fitted_conversation(chat: Chat, messages: list[Message], format: CallFormat | None) -> list[Message]:
    """Checked messages, shielded and in a form of which the template shows every call and result."""
    history = _with_calls_checked(messages, format)
    if not mentions_calls(history):
        return chat.conversation(history)

    _shaped(chat, history, _Form())  # Bad data is the caller's fault, whatever the template makes of it.
    tagged, tags = _tagged(history)
    forms = [_Form(text, single, apart) for apart, single, text in itertools.product((False, True), repeat=3)]
    rejection, missing = None, None
    for form in [*forms, _Form(inline=format)] if format and format.is_writable else forms:
        if form.inline and missing is None:
            break  # The template has rejected the conversation, not overlooked its calls.
        try:
            text = chat.render(_shaped(chat, tagged, form))
        except LimitError:
            raise
        except TemplateError as error:
            rejection = rejection or error
            continue
        # A tag in single quotes is a dict that the template printed as it would print JSON text.
        missing = next((what for tag, what in tags.items() if tag not in text or f"': '{tag}'}}" in text), None)
        if missing is None:
            return _shaped(chat, history, form)
    if rejection and missing is None:
        raise rejection
    raise TemplateError(
        f"the chat template leaves out {missing}; give one that shows it with chat_template="
        + ("" if format else ', or have calls written into the messages with tool_format="hermes"')
    )


def _with_calls_checked(messages: list[Message], format: CallFormat | None) -> list[Message]:
    """Make each call a `ToolCall` with an id that suits the format, and give each result its call's id and name."""
    numbers = itertools.count()
    unanswered: list[tuple[object, ToolCall]] = []
    for index, message in enumerate(messages):
        given = message.pop("tool_calls", ())
        if not isinstance(given, list | tuple):
            raise ArgumentError(f"messages[{index}]['tool_calls'] must be a list, not {type(given).__name__}")
        if given:
            unanswered = []
            for place, entry in enumerate(given):
                call, number = _checked_call(entry, f"messages[{index}]['tool_calls'][{place}]"), next(numbers)
                fitting_id = (format or CallFormat).history_id(call, number)
                unanswered.append((call.id, replace(call, id=fitting_id)))
            message["tool_calls"] = [call for _, call in unanswered]
            if format and format.shows_words_as_reasoning and message.get("content"):
                words = "\n\n".join(str(part) for part in (message.get("thinking"), message.pop("content")) if part)
                message |= dict.fromkeys(REASONING_KEYS, words)
        elif message["role"] == "tool" and (answered := _answered(message, unanswered)):
            unanswered.remove(answered)
            message.update(tool_call_id=answered[1].id, name=answered[1].name)
    return messages


def _answered(result: Message, calls: list[tuple[object, ToolCall]]) -> tuple[object, ToolCall] | None:
    """The call that a result belongs to: by its id, or else by its name and its place."""
    if matches := [entry for entry in calls if entry[0] == result.get("tool_call_id")]:
        return matches[0]
    candidates = [entry for entry in calls if not (entry[0] and "tool_call_id" in result)]
    return next((entry for entry in candidates if result.get("name", entry[1].name) == entry[1].name), None)


def _checked_call(call: object, where: str) -> ToolCall:
    if isinstance(call, ToolCall):
        call = vars(call)
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ArgumentError(
            f'{where} must be a ToolCall, or look like {{"function": {{"name": ..., "arguments": ...}}}}'
        )
    call_id, name = plain_data(call.get("id") or "", f"the id of {where}"), plain_data(function["name"], where)
    if not isinstance(call_id, str):
        raise ArgumentError(f"the id of {where} must be a string, not {type(call_id).__name__}")
    arguments = plain_data(function.get("arguments"), f"the arguments of {where}")
    if not isinstance(arguments, str | dict | None):
        raise ArgumentError(f"the arguments of {where} must be a dict or JSON text, not {type(arguments).__name__}")
    if isinstance(arguments, str):
        try:
            parsed = parse_json(arguments.strip() or "{}")
        except ValueError:
            parsed = None
        arguments = parsed if isinstance(parsed, dict) else {_UNPARSED: arguments}
    return ToolCall(call_id, name, arguments or {})


def _tagged(history: list[Message]) -> tuple[list[Message], dict[str, str]]:
    """The conversation with tags for arguments and results, and what each tag stands for."""
    from pyllm.text.encoder import random_tag

    tags: dict[str, str] = {}

    def tag(what: str) -> str:
        tags[text := f"t{random_tag()}"] = what
        return text

    tagged = [dict(message) for message in history]
    for index, message in enumerate(tagged):
        if "tool_calls" in message:
            what = f"a tool call of messages[{index}]"
            message["tool_calls"] = [replace(call, arguments={"tag": tag(what)}) for call in message["tool_calls"]]
        elif message["role"] == "tool":
            message["content"] = tag(f"the tool result in messages[{index}]")
    return tagged, tags


def _shaped(chat: Chat, history: list[Message], form: _Form) -> list[Message]:
    conversation: list[Message] = []
    for index, given in enumerate(_one_by_one(history) if form.one_by_one else history):
        calls = given.get("tool_calls", ())
        entries = (
            {"tool_calls": [call.to_dict() if form.as_text else _as_dict(call) for call in calls]} if calls else {}
        )
        message = plain_data(given | entries, f"messages[{index}]", chat.shield)
        if calls and form.inline:
            shielded = [ToolCall(entry["id"], **entry["function"]) for entry in message.pop("tool_calls")]
            message["content"] = message.get("content", "") + form.inline.write(shielded)
        elif calls and form.content_apart:
            if message.get("content"):
                conversation.append({"role": message["role"], "content": message["content"]})
            message["content"] = None
        conversation.append(message)
    return conversation


def _as_dict(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _one_by_one(history: list[Message]) -> Iterator[Message]:
    waiting = history[::-1]
    while waiting:
        message = waiting.pop()
        if "tool_calls" not in message:
            yield message
            continue
        results = []
        while waiting and waiting[-1]["role"] == "tool":
            results.append(waiting.pop())
        for place, call in enumerate(message["tool_calls"]):
            yield (message if place == 0 else {"role": message["role"]}) | {"tool_calls": [call]}
            if result := next((result for result in results if result.get("tool_call_id") == call.id), None):
                results.remove(result)
                yield result
        yield from results


def with_tools_described(conversation: list[Message], tools: list[dict[str, Any]], format: CallFormat) -> list[Message]:
    """Add the tools to the system message, for a template that has no place for them."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = format.write([ToolCall("", "tool_name", {"argument": "value"})])
    text = f"## Tools\n\nYou can call these tools:\n\n{listing}\n\nWrite a call exactly like this:\n\n{example}"
    first, *rest = conversation
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *conversation]
