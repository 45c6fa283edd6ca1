"""Checks what callers hand to a chat template, and copies it as plain data."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from pyllm.arguments import check_text
from pyllm.errors import ArgumentError

Message: TypeAlias = dict[str, Any]

_MAX_DEPTH = 100
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def plain_data(value: Any, where: str, convert: Callable[[str], str] = str, depth: int = 0) -> Any:
    """A copy in JSON's types, with `convert` applied to every string. A template must not reach objects' methods."""
    if depth > _MAX_DEPTH:
        raise ArgumentError(f"{where[:40]}... is nested more than {_MAX_DEPTH} levels deep, or contains itself")
    if isinstance(value, str):
        check_text(value, where)
        return convert(str.__str__(value))
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Mapping):
        return {
            plain_data(key, f"a key of {where}", convert, depth + 1): plain_data(
                item, f"{where}[{key!r:.60}]", convert, depth + 1
            )
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [plain_data(item, f"{where}[{index}]", convert, depth + 1) for index, item in enumerate(value)]
    raise ArgumentError(f"{where} must be a string, number, list or dict, not {type(value).__name__}")


def checked_messages(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """The messages in the form that templates expect: each with a role, and its content as one string."""
    if not isinstance(messages, list | tuple):
        raise ArgumentError(
            f'messages must be a list such as [{{"role": "user", "content": "Hi"}}], not {type(messages).__name__}'
        )
    if not messages:
        raise ArgumentError("messages is empty")
    return [_checked_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _checked_message(given: object, where: str) -> Message:
    if not isinstance(given, Mapping):
        raise ArgumentError(f'{where} must be a dict with "role" and "content", not {type(given).__name__}')
    # OpenAI's clients send null for what is absent, which a template would print as "None".
    message = {key: value for key, value in given.items() if value is not None}
    if not isinstance(message.get("role"), str) or not message["role"]:
        raise ArgumentError(f'{where} needs a "role", such as "system", "user" or "assistant"')
    if "content" not in message and not message.get("tool_calls"):
        raise ArgumentError(f'{where} has no "content"')

    content = message.get("content", "")
    if isinstance(content, list | tuple):
        parts = [_text_of(part, f"{where}['content'][{index}]") for index, part in enumerate(content)]
        message["content"] = "".join(parts)
    elif not isinstance(content, str):
        raise ArgumentError(f"{where}['content'] must be a string or a list of parts, not {type(content).__name__}")

    # Templates disagree on the name of this field.
    if reasoning := next((message[key] for key in REASONING_KEYS if key in message), None):
        message = {"thinking": reasoning} | message | {"reasoning_content": reasoning}
    return message


def _text_of(part: object, where: str) -> str:
    if isinstance(part, Mapping) and part.get("type", "text") != "text":
        raise ArgumentError(f"{where} has the type {part['type']!r}, but only text is supported")
    if not isinstance(part, Mapping) or not isinstance(text := part.get("text"), str):
        raise ArgumentError(f'{where} must look like {{"type": "text", "text": "Hi"}}')
    return text
