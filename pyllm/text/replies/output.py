"""Collects what a parser finds, until the reader hands it on."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from pyllm.text.replies.parts import Delta, ToolCall, ToolCallDelta
from pyllm.text.replies.scanner import MalformedCallError, Parser, Scanner
from pyllm.text.replies.tools import Tool
from pyllm.text.stream import StopFilter

MAX_DEPTH = 64


def parse_json(text: str) -> Any:
    """The value of strict JSON that a prompt can hold in its turn: valid Unicode, and not nested without end."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    def check(value: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise ValueError("nested too deeply")
        if isinstance(value, str):
            value.encode()
        elif isinstance(value, dict | list):
            for item in [*value, *value.values()] if isinstance(value, dict) else value:
                check(item, depth + 1)

    try:
        value = json.loads(text, parse_constant=refuse)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    check(value, 0)
    return value


class _Blanks:
    """Holds back the blanks at the end of a text until more text follows them."""

    def __init__(self) -> None:
        self._held: list[str] = []

    def push(self, text: str) -> str:
        kept = text.rstrip()
        released = self.release() + kept if kept else ""
        self._held.append(text[len(kept) :])
        return released

    def release(self) -> str:
        held, self._held = self._held, []
        return "".join(held)


@dataclass
class _OpenCall:
    index: int
    id: str
    name: str
    pieces: list[str] = field(default_factory=list)
    delivered: int | None = None
    """How many pieces have been handed on. None until the name has been."""


class Output:
    """The parts of one reply. Blanks that only set reasoning or calls apart from the answer are left out."""

    def __init__(
        self, scanner: Scanner, stops: StopFilter, tools: Mapping[str, Tool], new_id: Callable[[], str]
    ) -> None:
        self.tools = tools
        self.calls: list[ToolCall] = []
        self._scanner, self._stops, self._new_id = scanner, stops, new_id
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._call_deltas: list[ToolCallDelta] = []
        self._text_blanks, self._reasoning_blanks = _Blanks(), _Blanks()
        self._has_text = self._has_reasoning = False
        self._call: _OpenCall | None = None
        self._calls_begun = 0

    def add_reasoning(self, text: str) -> None:
        self._has_reasoning = True
        self._reasoning.append(self._reasoning_blanks.push(self._scanner.spell(text)))

    def add_text(self, text: str) -> None:
        if self.calls and not self._has_text:
            text = text.lstrip()
        if text := self._text_blanks.push(text) if self.tools else text:
            self._has_text = True
            self._text.append(self._stops.push(self._scanner.spell_markers(text)))

    def begin_paragraph(self, *, is_reasoning: bool) -> None:
        """Set what comes next apart from earlier text of its kind."""
        if is_reasoning and self._has_reasoning:
            self.add_reasoning("\n\n")
        elif not is_reasoning and self._has_text:
            self.add_text("\n\n")

    def attempt_calls(self, parser: Parser[None]) -> Parser[None]:
        """Run a parser of calls. If it fails, what it read after its last complete call becomes text."""
        self._scanner.start_recording()
        try:
            yield from parser
        except MalformedCallError:
            source = self._scanner.stop_recording()
            if self._call is None:
                self.add_text(source)
            else:
                self._text.append(self._stops.push(self._text_blanks.release()) + self._stops.flush())
                self._text.append("" if self._stops.stopped else self._scanner.spell(source))
                self._deliver_call()
                self._call, self._has_text = None, True
        else:
            self._scanner.stop_recording()

    def begin_call(self, name: str) -> Tool:
        if name not in self.tools or self._stops.stopped:
            raise MalformedCallError
        self._text.append(self._stops.flush())
        self._call = _OpenCall(self._calls_begun, self._new_id(), name)
        self._calls_begun += 1
        return self.tools[name]

    def add_arguments(self, json_text: str) -> None:
        assert self._call is not None
        self._call.pieces.append(json_text)

    def end_call(self) -> None:
        assert self._call is not None
        try:
            arguments = parse_json("".join(self._call.pieces))
        except ValueError:
            raise MalformedCallError from None
        if not isinstance(arguments, dict):
            raise MalformedCallError
        self._deliver_call()
        self.calls.append(ToolCall(self._call.id, self._call.name, arguments))
        self._call = None
        self._text_blanks.release()
        self._scanner.start_recording()

    def finish(self) -> None:
        blanks = self._text_blanks.release()
        self._text.append(self._stops.push("" if self.calls else blanks) + self._stops.flush())

    def take_delta(self) -> Delta:
        """What has been found since the last time."""
        self._deliver_call()
        delta = Delta("".join(self._text), "".join(self._reasoning), tuple(self._call_deltas))
        self._text, self._reasoning, self._call_deltas = [], [], []
        return delta

    def _deliver_call(self) -> None:
        if (call := self._call) is None:
            return
        arguments = "".join(call.pieces[call.delivered :])
        if call.delivered is None:
            self._call_deltas.append(ToolCallDelta(call.index, call.id, call.name, arguments))
        elif arguments:
            self._call_deltas.append(ToolCallDelta(call.index, arguments=arguments))
        call.delivered = len(call.pieces)
