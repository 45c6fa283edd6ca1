"""gpt-oss: a turn is a series of messages, and each one's header says whether it is reasoning, an answer or a call."""

from dataclasses import dataclass, replace
from typing import Self

from pyllm.text.replies.call_format import CallFormat
from pyllm.text.replies.formats.json_calls import arguments_grammar, pass_object
from pyllm.text.replies.output import Output
from pyllm.text.replies.reasoning import HARMONY_SIGNS, Start
from pyllm.text.replies.rules import Rules, either
from pyllm.text.replies.scanner import MalformedCallError, Parser, Scanner
from pyllm.text.replies.tools import NAME, Tool
from pyllm.text.replies.turn import Turn

_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
_NEXT = f"{_END}{_START}assistant"


class Harmony(CallFormat):
    signs = HARMONY_SIGNS
    markers = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END)
    shows_words_as_reasoning = True

    def call_grammar(self, rules: Rules, tool: Tool) -> str:
        # The model names the recipient after the channel, and its template before.
        recipient = rules.literal(f" to=functions.{tool.name}")
        channel = f'{rules.literal(_CHANNEL)} "commentary"'
        header = f"({channel} {recipient} | {recipient} {channel}) {_content_type(rules)}"
        return f"{header} {rules.literal(_MESSAGE)} {arguments_grammar(rules, tool)}"


@dataclass(frozen=True)
class HarmonyTurn(Turn):
    is_separated: bool
    """Whether the analysis is kept apart from the answer."""

    @classmethod
    def after(cls, prompt: str, turn: Turn, *, is_separated: bool) -> Self:
        """The same demands, of a model that has read this prompt."""
        start = Start.BEFORE_REASONING
        header, is_in_body, _ = prompt.rpartition(_START)[2].partition(_MESSAGE)
        if is_in_body:
            start = Start.AMID_REASONING if f"{_CHANNEL}analysis" in header else Start.AMID_ANSWER
        return cls(**vars(replace(turn, start=start)), is_separated=is_separated)

    @property
    def markers(self) -> tuple[str, ...]:
        return Harmony.markers

    @property
    def may_reason(self) -> bool:
        return self.start is not Start.AMID_ANSWER

    def read(self, scanner: Scanner, output: Output) -> Parser[None]:
        if self.start is not Start.BEFORE_REASONING:
            yield from self._read_body(scanner, output, is_analysis=self.start is Start.AMID_REASONING)
        while (yield from scanner.peek()):
            if (yield from scanner.sees(_START, _CHANNEL, " to=", "to=")):
                channel: list[str] = []
                yield from output.attempt_calls(self._read_header(scanner, output, channel))
                yield from self._read_body(scanner, output, is_analysis=channel == ["analysis"])
            else:
                yield from self._read_body(scanner, output, is_analysis=False)

    def _read_header(self, scanner: Scanner, output: Output, channel: list[str]) -> Parser[None]:
        """Read a header and note its channel. If it has a recipient, read that call too."""
        recipient, words = None, []
        while True:
            yield from scanner.space()
            marker = yield from scanner.take(_MESSAGE, _START, _CHANNEL, _CONSTRAIN, "to=")
            if marker == _MESSAGE:
                break
            word = yield from scanner.span(NAME)
            if marker == "to=":
                recipient = word
            elif marker == _CHANNEL:
                words = [word]
            elif not (yield from scanner.peek()) and recipient is None and scanner.is_cut:
                return  # A header alone says nothing.
            elif not marker and not word:
                raise MalformedCallError
        if recipient is None:
            channel += words
            output.begin_paragraph(is_reasoning=words == ["analysis"] and self.is_separated)
            return
        output.begin_call(recipient.removeprefix("functions."))
        yield from pass_object(scanner, output.add_arguments)
        output.end_call()

    def _read_body(self, scanner: Scanner, output: Output, *, is_analysis: bool) -> Parser[None]:
        sink = output.add_reasoning if is_analysis and self.is_separated else output.add_text
        is_constrained = self.constraint is not None and not is_analysis and not output.calls
        yield from scanner.pass_until(() if is_constrained else (_END, _START, _CHANNEL), sink)
        yield from scanner.take(_END)

    def grammar(self, rules: Rules) -> str:
        text = rules.text(without=self.markers)
        rest_of_message = rules.followed_by(text, _NEXT)
        answer = text if self.constraint is None else self.answer(rules)
        calls = [self.format.call_grammar(rules, tool) for tool in self.callable_tools.values() if self.format]
        if self.start is Start.AMID_ANSWER:
            after_answer = f"{rest_of_message} {either(calls)}"
            return after_answer if self.choice == "required" else answer

        def header(channel: str) -> str:
            return f'{rules.literal(_CHANNEL)} "{channel}"'

        message = rules.literal(_MESSAGE)
        endings = [] if self.choice == "required" else [f"{header('final')} {_content_type(rules)} {message} {answer}"]
        if calls:
            preamble = f"({header('commentary')} {message} {rest_of_message})?" if self.constraint is None else ""
            endings.append(f"{preamble} {either(calls)}")
        if self.start is Start.AMID_REASONING:
            return f"{rest_of_message} {either(endings)}"
        analysis = f"({header('analysis')} {message} {rest_of_message})?" if self.is_separated else ""
        return f"{analysis} {either(endings)}"


def _content_type(rules: Rules) -> str:
    return f'(" " ({rules.literal(_CONSTRAIN)} " "?)? "json")?'
