"""From the arguments of `create_chat_completion` to those of `Model.chat`."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Any, NamedTuple

import pyllm
from pyllm.compat.chat_formats import ChatFormat
from pyllm.compat.forms import listed
from pyllm.compat.grammar import LlamaGrammar
from pyllm.errors import ArgumentError, TemplateError
from pyllm.text.replies.reply import prepare_reply


class Prepared(NamedTuple):
    messages: Sequence[Mapping[str, Any]]
    options: dict[str, Any]
    prompt: list[int]
    """What `chat` will make of them."""


def prepare(
    tokenizer: pyllm.Tokenizer, format: ChatFormat, given: Mapping[str, Any], variables: Mapping[str, Any]
) -> Prepared:
    messages = listed(given["messages"])
    if isinstance(messages, list):
        messages = [_plain(_modernized(each)) if isinstance(each, Mapping) else each for each in messages]
    choice = _one_of(given, "tool_choice", "function_call") or None
    options: dict[str, Any] = {
        "chat_template": format.template,
        "template_args": variables or None,
        "tools": _one_of(given, "tools", "functions") or None,
        "tool_choice": choice,
        # Programs that name a tool, or that know only `function_call`, read a single call.
        "parallel_tool_calls": not names_tool(choice) and not given["functions"],
        "reasoning_format": "none",
    }
    try:
        return Prepared(messages, options, prepare_reply(tokenizer, messages, **options).prompt)
    except TemplateError:
        if not options["tools"] and not any(each.get("tool_calls") or each["role"] == "tool" for each in messages):
            raise
    # In llama-cpp-python any model can be made to call a tool, whatever its template knows.
    options["tool_format"] = "hermes"
    return Prepared(messages, options, prepare_reply(tokenizer, messages, **options).prompt)


def names_tool(choice: object) -> bool:
    return choice not in (None, "auto", "none", "required")


def grammar_of(given: Mapping[str, Any]) -> object:
    """The call's `grammar`, or that of its `response_format`."""
    match given["response_format"] or None:
        case None | {"type": "text"}:
            return given["grammar"]
        case {"type": "json_object"} as wanted:
            schema = wanted.get("schema") or {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": schema}} | {"type": "json_schema", "schema": schema}:
            pass
        case other:
            raise ArgumentError(
                'response_format must be {"type": "text"}, {"type": "json_object"} with or without a "schema", or '
                f'{{"type": "json_schema", "json_schema": {{"schema": ...}}}}, not {reprlib.repr(other)}'
            )
    if given["grammar"] is not None:
        raise ArgumentError("response_format and grammar cannot be combined; pass one of them")
    return LlamaGrammar.from_json_schema(schema)


def _one_of(given: Mapping[str, Any], name: str, former_name: str) -> Any:
    if given[name] and given[former_name]:
        raise ArgumentError(f"{former_name} is the former name of {name}, so give only one of them")
    return given[name] or given[former_name]


def _modernized(message: Mapping[str, Any]) -> dict[str, Any]:
    """A message without `function_call` and the role "function", which came before tools."""
    modern = dict(message)
    if (call := modern.pop("function_call", None)) and not modern.get("tool_calls"):
        modern["tool_calls"] = [{"function": call}]
    if modern.get("role") == "function":
        modern["role"] = "tool"
    return modern


def _plain(message: dict[str, Any]) -> dict[str, Any]:
    """llama-cpp-python hands its templates whatever a program keeps in its history, such as the time of a message."""
    content = message.get("content")
    if content is None and "content" in message:
        content = ""
    elif message.get("role") == "tool" and isinstance(content, dict | int | float):
        content = json.dumps(content, ensure_ascii=False, default=str)
    kinds = (str, int, float, list, tuple, Mapping, NoneType)
    spelled = {key: str(value) for key, value in message.items() if key != "role" and not isinstance(value, kinds)}
    return message | spelled | {"content": content}
