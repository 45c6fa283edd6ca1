"""The shape of the assistant's turn: reasoning, then an answer with calls in it. Both its parser and its grammar."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pyllm.text.replies.call_format import CallFormat, new_call_id
from pyllm.text.replies.output import Output
from pyllm.text.replies.parts import Delta
from pyllm.text.replies.reader import ReplyReader
from pyllm.text.replies.reasoning import Reasoning, Start
from pyllm.text.replies.rules import Rules, either, quoted
from pyllm.text.replies.scanner import Parser, Scanner
from pyllm.text.replies.tools import Choice, Tool
from pyllm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from pyllm.text.grammar import Constraint


@dataclass(frozen=True)
class Turn:
    """What one request expects of the model."""

    reasoning: Reasoning | None
    start: Start
    format: CallFormat | None
    """How calls are written, if the prompt offers tools."""
    tools: Mapping[str, Tool]
    choice: Choice
    is_parallel: bool
    constraint: Constraint | None
    """The caller's, on the answer."""

    @property
    def markers(self) -> tuple[str, ...]:
        return (*(self.reasoning.markers if self.reasoning else ()), *(self.format.markers if self.format else ()))

    @property
    def callable_tools(self) -> Mapping[str, Tool]:
        return {} if self.choice == "none" else self.tools

    @property
    def may_reason(self) -> bool:
        return self.reasoning is not None and self.start not in (Start.AFTER_REASONING, Start.AMID_ANSWER)

    @property
    def needs_grammar(self) -> bool:
        """Whether the caller's constraint, or the lack of one, is not enough as it is."""
        if self.constraint is not None:
            return self.may_reason or bool(self.callable_tools)
        is_strict = any(tool.is_strict for tool in self.tools.values())
        return bool(self.tools) and (self.choice != "auto" or not self.is_parallel or is_strict)

    def new_call_id(self) -> str:
        return self.format.new_id() if self.format else new_call_id()

    def read(self, scanner: Scanner, output: Output) -> Parser[None]:
        # Under a constraint every character of the answer counts, blanks and look-alike markers too.
        is_free = self.constraint is None
        blanks = (yield from scanner.space()) if is_free else ""
        if self.reasoning and (yield from self._read_reasoning(self.reasoning, scanner, output, blanks)):
            blanks = ""
        output.add_text(blanks)

        format = self.format if self.callable_tools else None
        openers = (*format.openers, *(format.stray_openers if is_free else ())) if format else ()
        if format and (yield from scanner.sees(*openers, *(["{"] if format.bare_start and is_free else ()))):
            yield from output.attempt_calls(format.read(scanner, output))
        answer_closers = self.reasoning.answer_tags[1:] if self.reasoning else ()
        markers = (*openers, *answer_closers) if is_free or output.calls else ()
        while marker := (yield from scanner.pass_until(markers, output.add_text)):
            if format and marker in openers:
                yield from output.attempt_calls(format.read(scanner, output))
            else:
                yield from scanner.take(marker)

    def _read_reasoning(self, reasoning: Reasoning, scanner: Scanner, output: Output, blanks: str) -> Parser[bool]:
        """Read up to the answer. Returns whether there was reasoning before it, be that in the prompt."""
        if self.start is Start.AMID_ANSWER:
            return False
        if self.start is Start.AMID_REASONING:
            output.add_reasoning(blanks)
        elif self.start is not Start.AFTER_REASONING:
            # Some models open their reasoning again though the prompt has.
            if (yield from scanner.take(*reasoning.openers)):
                yield from scanner.take(reasoning.label)
            elif self.start is Start.BEFORE_REASONING:
                return False
            yield from scanner.space()
        if self.may_reason:
            yield from scanner.pass_until((reasoning.closer,), output.add_reasoning)
            yield from scanner.take(reasoning.closer)
        if self.constraint is None:
            yield from scanner.space()
            yield from scanner.take(*reasoning.answer_tags[:1])
            yield from scanner.space()
        elif self.may_reason:
            yield from scanner.take(reasoning.before_answer)
        return True

    def grammar(self, rules: Rules) -> str:
        """The expression for the whole turn."""
        body = rules.rule(self._body(rules))
        if self.reasoning is None or not self.may_reason:
            return body
        reasoning = self.reasoning
        rest = rules.followed_by(rules.text(without=[reasoning.closer]), reasoning.closer)
        if self.constraint is not None or self.choice == "required":
            rest += " " + rules.literal(reasoning.before_answer)
        if self.start is Start.BEFORE_REASONING:
            return f"({either(map(rules.opener, reasoning.openers))} {rest})? {body}"
        return f"{rest} {body}"

    def answer(self, rules: Rules) -> str:
        """The expression for the caller's constraint."""
        assert self.constraint is not None
        name = rules.new_name()
        rules.include(self.constraint.embedded(name))
        return name

    def _body(self, rules: Rules) -> str:
        if self.format is None or (self.choice == "none" and self.constraint is not None):
            return self.answer(rules)
        openers, bare_start = self.format.openers, self.format.bare_start
        not_starting = [bare_start] if bare_start else []
        if self.reasoning and self.may_reason and not rules.is_control(self.reasoning.opener):
            not_starting.append(quoted(self.reasoning.opener))
        text = rules.text(without=[*openers, *self.format.stray_openers], not_starting=not_starting)
        if self.choice == "none":
            return text

        calls = rules.rule(self.format.grammar(rules, list(self.tools.values()), self.is_parallel))
        opener = either(map(rules.opener, openers))
        if self.choice == "required":
            return f"{opener}{'?' if bare_start else ''} {calls}"
        if self.constraint is not None:
            # A call without its opener could not be told from an answer in JSON.
            return f"{opener} {calls} | {self.answer(rules)}"
        opener = either(rules.followed_by(text, opener) for opener in openers)
        return f"{opener}{'?' if bare_start else ''} {calls} | {text}"


class TurnReader(ReplyReader):
    """Reads a reply that may have reasoning or calls."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str], prompt: Sequence[int], turn: Turn) -> None:
        super().__init__(tokenizer, stop, prompt, turn.markers)
        self._scanner = Scanner(self._decoder.stand_ins, turn.markers)
        self._output = Output(self._scanner, self._stops, turn.callable_tools, turn.new_call_id)
        self._parser = turn.read(self._scanner, self._output)
        self.tool_calls = self._output.calls

    def push(self, token_id: int) -> Delta:
        if self.stopped:
            return Delta()
        self._scanner.feed(self._decoder.push(token_id))
        next(self._parser, None)
        return self._output.take_delta()

    def finish(self, *, is_cut: bool) -> Delta:
        if self.stopped:
            return Delta()
        self._scanner.feed(self._decoder.finish())
        self._scanner.close(is_cut=is_cut)
        next(self._parser, None)
        self._output.finish()
        return self._output.take_delta()
