"""The sampler that keeps a text within a grammar."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pyllm.errors import ArgumentError, SamplingError
from pyllm.samplers.background import Task
from pyllm.samplers.sampler import Description, Sampler

if TYPE_CHECKING:
    from pyllm.text.grammar import Constraint, Matcher


class Grammar(Sampler):
    """Rules out the tokens with which the text could no longer match. docs/structured.md describes the arguments."""

    _follows_history = True

    _constraint: Constraint

    def __init__(
        self,
        grammar: str | Constraint | None = None,
        *,
        json_schema: Any = None,
        regex: str | None = None,
        choices: Sequence[str] | None = None,
        json_whitespace: int | None = None,
    ) -> None:
        from pyllm.text.grammar import Constraint

        constraint = (
            grammar
            if isinstance(grammar, Constraint)
            else Constraint.of(
                grammar=grammar, json_schema=json_schema, regex=regex, choices=choices, json_whitespace=json_whitespace
            )
        )
        if constraint is None:
            raise ArgumentError("Grammar needs one of grammar, json_schema, regex and choices")
        object.__setattr__(self, "_constraint", constraint)

    def __repr__(self) -> str:
        return f"Grammar({self._constraint!r})"


class Progress:
    """How far one chain has come in a grammar. It keeps others off the matcher while the mask is being computed."""

    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher
        self._task: Task | None = None

    @property
    def matcher(self) -> Matcher:
        if self._task:
            self._task.wait()
        return self._matcher

    def describe(self) -> Description:
        return {"kind": "mask", "mask": self._matcher.mask}

    def start_mask(self) -> Task:
        if self._task is None:
            self._task = Task(self._matcher.fill_mask)
        return self._task

    def check_mask(self, token: int | None = None) -> None:
        """Raises if the mask could not be computed, or if it rules out a chosen token."""
        mask = self.matcher.mask
        if self._task and self._task.error:
            raise self._task.error
        if token is not None and not mask.item(token // 32) >> token % 32 & 1:
            raise SamplingError(f"a Python sampler brought back token {token}, which the grammar had ruled out")

    def accept(self, token: int) -> None:
        self.matcher.accept(token)
        self._task = None
