"""Prepares a request for the assistant's next turn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from pyllm import arguments
from pyllm.errors import ArgumentError, TemplateError
from pyllm.text.chat import Chat
from pyllm.text.messages import Message, checked_messages
from pyllm.text.replies.call_format import CallFormat
from pyllm.text.replies.history import fitted_conversation, mentions_calls, with_tools_described
from pyllm.text.replies.reader import ReplyReader
from pyllm.text.replies.reasoning import HARMONY_SIGNS, REASONING_FORMATS, Start, detect_reasoning
from pyllm.text.replies.rules import Rules
from pyllm.text.replies.tools import ToolSource, checked_choice, checked_tools
from pyllm.text.replies.turn import Turn, TurnReader
from pyllm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from pyllm.text.grammar import Constraint


@dataclass(frozen=True)
class Reply:
    """All that generating a turn needs. Any number of generations may share one."""

    prompt: list[int]
    text: str = field(repr=False)
    """What the template made. It is for people to read only under `parse_special`, which leaves nothing shielded."""
    constraint: Constraint | None
    """The grammar of the whole turn."""
    _tokenizer: Tokenizer = field(repr=False)
    _turn: Turn | None = field(repr=False)
    _is_continued: bool = field(repr=False)

    def reader(self, stop: Sequence[str] = ()) -> ReplyReader:
        """A reader for one generation."""
        before = self.prompt if self._is_continued else ()
        if self._turn is None:
            return ReplyReader(self._tokenizer, stop, before)
        return TurnReader(self._tokenizer, stop, before, self._turn)


def prepare_reply(
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    *,
    constraint: Constraint | None = None,
    tools: Sequence[ToolSource] | None = None,
    tool_choice: str | Mapping[str, Any] | None = None,
    parallel_tool_calls: bool | None = None,
    tool_format: str | None = None,
    reasoning_format: str | None = None,
    chat_template: str | None = None,
    template_args: Mapping[str, Any] | None = None,
    continue_final_message: bool = False,
    parse_special: bool = False,
) -> Reply:
    """Check a chat request, and make its prompt and its grammar. docs/tools.md describes the options."""
    offered = checked_tools(tools)
    choice, chosen = checked_choice(tool_choice, offered)
    if choice == "required" and constraint is not None:
        raise ArgumentError("tool_choice demands a call, so there would be no answer for the constraint to apply to")
    is_parallel = parallel_tool_calls is None or arguments.flag("parallel_tool_calls", parallel_tool_calls)
    reasoning_name = arguments.choice(
        "reasoning_format",
        "auto" if reasoning_format is None else reasoning_format,
        ["auto", "none", *REASONING_FORMATS, "harmony"],
    )

    # A model that sees tools which it may not call tries to all the same, and garbles its answer.
    definitions = [] if choice == "none" else [tool.definition for tool in offered.values()]
    chat = Chat(tokenizer, chat_template, template_args, definitions, parse_special=parse_special)
    messages = checked_messages(messages)
    is_plain = not (definitions or tool_format is not None or mentions_calls(messages) or _uses_harmony(chat))
    format = None if is_plain else _call_format(chat, tool_format, has_tools=bool(definitions))
    conversation = _conversation(chat, messages, format)
    text = chat.render(conversation, continue_final_message=continue_final_message)
    continued = conversation[-1]["content"] if continue_final_message else ""

    chosen = chosen if format else {}
    shape = Turn(None, Start.AMID_ANSWER, format if chosen else None, chosen, choice, is_parallel, constraint)
    is_harmony = format is not None and format.signs == HARMONY_SIGNS
    turn = _with_reasoning(shape, reasoning_name, is_harmony, chat, text, continued)
    if turn is not None and turn.needs_grammar:
        constraint = _constraint_of(turn, tokenizer)
    return Reply(chat.encode(text), text, constraint, tokenizer, turn, continue_final_message)


def _uses_harmony(chat: Chat) -> bool:
    return all(sign in chat.source for sign in HARMONY_SIGNS)


def _call_format(chat: Chat, name: str | None, *, has_tools: bool) -> CallFormat | None:
    from pyllm.text.replies.formats import FORMATS, detect_format

    if name is not None and (name := arguments.choice("tool_format", name, ["auto", *FORMATS])) != "auto":
        return FORMATS[name]
    format = detect_format(chat.source)
    if format is None and has_tools:
        if "tools" not in chat.template.names:
            raise TemplateError(
                "the chat template does not support tools; give one that does with chat_template=, or have them "
                'described in the system message with tool_format="hermes"'
            )
        raise TemplateError(
            "the chat template takes tools, but its way of writing calls is not one that pyllm knows; "
            f"if it is one of these, name it with tool_format=: {', '.join(FORMATS)}"
        )
    return format


def _conversation(chat: Chat, messages: list[Message], format: CallFormat | None) -> list[Message]:
    tools = chat.variables["tools"]
    needs_describing = format is not None and format.is_writable and tools and "tools" not in chat.template.names
    if needs_describing:
        chat.variables["tools"] = None
    conversation = fitted_conversation(chat, messages, format)
    return with_tools_described(conversation, tools, format) if format and needs_describing else conversation


def _with_reasoning(turn: Turn, name: str, is_harmony: bool, chat: Chat, prompt: str, continued: str) -> Turn | None:
    """The turn with its format of reasoning and its start, or None if the whole reply is the answer."""
    if is_harmony or name == "harmony":
        from pyllm.text.replies.formats.harmony import Harmony, HarmonyTurn

        if name not in ("auto", "none", "harmony") or not isinstance(turn.format, Harmony | None):
            raise ArgumentError("harmony is a format of both reasoning and calls, and cannot be mixed with another")
        if name == "none" and not turn.tools and turn.constraint is None:
            return None
        return HarmonyTurn.after(prompt, turn, is_separated=name != "none")
    reasoning = detect_reasoning(chat.source, prompt) if name == "auto" else REASONING_FORMATS.get(name)
    if reasoning is None:
        return turn if turn.tools else None
    turn = replace(turn, reasoning=reasoning, start=reasoning.start(prompt, continued))
    return replace(turn, reasoning=reasoning.with_gap_of(chat)) if turn.needs_grammar else turn


def _constraint_of(turn: Turn, tokenizer: Tokenizer) -> Constraint:
    from pyllm.text.grammar import Constraint, budget

    controls = tokenizer._vocabulary.controls
    rules = Rules({marker: controls[marker] for marker in turn.markers if marker in controls})
    with budget.timed():
        return Constraint.from_lark(rules.source(turn.grammar(rules)))
