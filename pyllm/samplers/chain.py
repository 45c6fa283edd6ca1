"""An ordered list of samplers, with what they remember."""

from __future__ import annotations

import reprlib
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pyllm import arguments
from pyllm._runtime import Chain
from pyllm.errors import ArgumentError
from pyllm.samplers.choosers import Chooser
from pyllm.samplers.functions import Function, LogitsFunction, as_logits
from pyllm.samplers.grammar import Grammar, Progress
from pyllm.samplers.penalties import LogitBias
from pyllm.samplers.pipeline import Candidates, Pipeline
from pyllm.samplers.sampler import Description, Sampler, Vocabulary
from pyllm.text import Tokenizer

Link: TypeAlias = Sampler | LogitsFunction


@dataclass
class _Slot:
    """A sampler in its place in one chain."""

    link: Link
    first_token: int
    """Where in the history it joined."""
    seed: int
    function: Function | None
    progress: Progress | None = None

    @staticmethod
    def of(link: Link, first_token: int) -> _Slot:
        if isinstance(link, type) or not (isinstance(link, Sampler) or callable(link)):
            raise ArgumentError(f"a chain holds samplers such as TopK(40), and functions, not {reprlib.repr(link)}")
        if not isinstance(link, Sampler):
            return _Slot(link, first_token, 0, Function(link))
        seed = getattr(link, "seed", 0)
        return _Slot(link, first_token, secrets.randbits(64) if seed is None else seed, None)

    def __str__(self) -> str:
        return self.function.name if self.function else repr(self.link)


class SamplerChain:
    """Samplers that logits pass through in order, until one chooses a token. It serves one sequence.

    It can be changed like a list. `tokenizer` is for grammars and DRY; a model that runs the chain supplies its own.
    """

    def __init__(self, samplers: Iterable[Link] = (), *, tokenizer: Tokenizer | None = None) -> None:
        if not isinstance(samplers, Iterable):
            raise ArgumentError(f"SamplerChain takes a list of samplers, not {reprlib.repr(samplers)}")
        if not isinstance(tokenizer, Tokenizer | None):
            raise ArgumentError(f"tokenizer must be a Tokenizer, not {reprlib.repr(tokenizer)}")
        self._tokenizer = tokenizer
        self._memory = Chain()
        self._completion = 0  # Completions of one prompt draw different numbers from the same seeds.
        self._slots: list[_Slot] = []
        self._vocabulary: Vocabulary | None = None
        self._pipeline: Pipeline | None = None
        self._arrange([_Slot.of(link, 0) for link in samplers])

    def sample(self, logits: ArrayLike) -> int | Candidates:
        """Choose a token from a row of logits, and accept it. If no sampler chooses, return the survivors."""
        row = _row_of(logits)
        pipeline = self._bind(len(row))
        return pipeline.conclude(pipeline.run_on_host(row))

    def candidates(self, logits: ArrayLike) -> Candidates:
        """The tokens that the choice would be made among. The chain stays as it was."""
        row = _row_of(logits)
        self._bind(len(row))
        pipeline = self._build([slot for slot in self._running() if not isinstance(slot.link, Chooser)])
        return Candidates._of(pipeline.run_on_host(row).sampling)

    def accept(self, token: int) -> None:
        """Tell the chain of a generated token that it did not choose itself."""
        if self._vocabulary:
            self._bind(self._vocabulary.size, starts_text=self._vocabulary.starts_text)
        elif self._tokenizer and any(isinstance(slot.link, Grammar) for slot in self._running()):
            self._bind(self._tokenizer.vocab_size)  # So that it can refuse the token now, and not at every later step.
        token = arguments.integer("token", token, 0, self._vocabulary.size - 1 if self._vocabulary else 2**31 - 1)
        grammars = [slot.progress for slot in self._running() if slot.progress]
        for progress in grammars[1:]:  # So that none has moved on if one refuses.
            progress.matcher.clone().accept(token)
        for progress in grammars:
            progress.accept(token)
        self._memory.accept(token, self._memory.state)

    def reset(self, prompt: arguments.TokenIds = ()) -> None:
        """Start afresh, with new seeds where none were given. Penalties count the `prompt`, and grammars do not."""
        is_empty = isinstance(prompt, list | tuple | np.ndarray) and len(prompt) == 0
        self._memory = Chain(() if is_empty else arguments.token_ids(prompt, arguments.LARGEST_LENGTH).tolist())
        self._arrange([_Slot.of(slot.link, len(self._memory)) for slot in self._slots])

    def clone(self) -> SamplerChain:
        """A chain that goes on just as this one would. Python samplers are shared, not copied."""
        twin = SamplerChain(tokenizer=self._tokenizer)
        twin._memory, twin._vocabulary = self._memory.copy(), self._vocabulary
        for slot in self._slots:
            twin._slots.append(replace(slot, progress=slot.progress and Progress(slot.progress.matcher.clone())))
        return twin

    def describe(self) -> str:
        """A line for each sampler, that says where it runs."""
        running = self._running()
        split = next((index for index, slot in enumerate(running) if slot.function), len(running))
        places = ["graph"] * split + ["host"] * (len(running) - split) + ["unused"] * (len(self) - len(running))
        lines = [f"{place:<7}{slot}" for place, slot in zip(places, self._slots, strict=True)]
        if split < len(running):
            lines.insert(split, "-- the candidates come back, because a Python sampler cannot run in the graph")
        result = "the token" if self._chooser() else "the candidates, because no sampler chooses"
        lines.insert(len(running) + (split < len(running)), f"-- gives {result}")
        return "\n".join(lines)

    def append(self, sampler: Link) -> None:
        """Add a sampler or a function at the end."""
        self.insert(len(self), sampler)

    def insert(self, index: int, sampler: Link) -> None:
        """Add a sampler or a function before the one at `index`."""
        self._arrange([*self._slots[:index], _Slot.of(sampler, len(self._memory)), *self._slots[index:]])

    def __setitem__(self, index: int, sampler: Link) -> None:
        slots = self._slots.copy()
        slots[index] = _Slot.of(sampler, len(self._memory))
        self._arrange(slots)

    def __delitem__(self, index: int) -> None:
        slots = self._slots.copy()
        del slots[index]
        self._arrange(slots)

    def __getitem__(self, index: int) -> Link:
        return list(self)[index]

    def __iter__(self) -> Iterator[Link]:
        return (slot.link for slot in self._slots)

    def __len__(self) -> int:
        return len(self._slots)

    def __copy__(self) -> SamplerChain:
        return self.clone()

    def __deepcopy__(self, _: object) -> SamplerChain:
        return self.clone()

    def __getstate__(self) -> dict[str, Any]:
        """Without what the core and the grammars have built, which the next use builds again from the history."""
        memory = self._memory.history.tolist(), self._memory.draw, self._memory.state
        slots = [replace(slot, progress=None) for slot in self._slots]
        return vars(self) | {"_memory": memory, "_slots": slots, "_pipeline": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        history, draw, chooser_state = state["_memory"]
        vars(self).update(state, _memory=Chain(history))
        self._memory.draw, self._memory.state = draw, chooser_state

    def __repr__(self) -> str:
        return f"SamplerChain([{', '.join(map(str, self._slots))}])"

    def _running(self) -> list[_Slot]:
        """The slots up to the first that chooses."""
        ends = (index + 1 for index, slot in enumerate(self._slots) if isinstance(slot.link, Chooser))
        return self._slots[: next(ends, None)]

    def _chooser(self) -> _Slot | None:
        return next((slot for slot in self._slots if isinstance(slot.link, Chooser)), None)

    def _arrange(self, slots: list[_Slot]) -> None:
        former, self._slots, self._pipeline = self._chooser(), slots, None
        for slot in slots[len(self._running()) :]:
            slot.progress = None  # It would fall behind.
        if (chooser := self._chooser()) is not former and chooser and isinstance(chooser.link, Chooser):
            self._memory.state = chooser.link._first_state

    def _bind(self, size: int, tokenizer: Tokenizer | None = None, *, starts_text: bool = True) -> Pipeline:
        """Makes the chain ready for logits of some size. Doing so again costs nothing."""
        self._tokenizer = tokenizer or self._tokenizer
        vocabulary = Vocabulary(size, self._tokenizer, starts_text)
        if vocabulary != self._vocabulary:
            self._vocabulary, self._pipeline = vocabulary, None
            for slot in self._slots:
                slot.progress = None
        if self._pipeline is None:
            self._pipeline = self._build(self._running())
        return self._pipeline

    def _build(self, slots: list[_Slot]) -> Pipeline:
        assert self._vocabulary is not None
        steps = [slot.function or self._describe(slot, self._vocabulary) for slot in slots]
        grammars = [slot.progress for slot in slots if slot.progress]
        return Pipeline(self._vocabulary.size, steps, grammars, self._memory, self._completion)

    def _describe(self, slot: _Slot, vocabulary: Vocabulary) -> Description:
        assert isinstance(slot.link, Sampler)
        if not isinstance(slot.link, Grammar):
            return slot.link._describe(vocabulary) | {"seed": slot.seed}
        tokenizer = vocabulary.tokenizer_for("a grammar")
        forces = not any(_rules_out_text(other.link, tokenizer) for other in self._running() if other is not slot)
        if slot.progress is None or slot.progress.matcher.forces != forces:
            from pyllm.text.grammar import Matcher

            at_start = vocabulary.starts_text and slot.first_token == len(self._memory) - self._memory.draw
            matcher = Matcher(slot.link._constraint, tokenizer, vocabulary.size, at_start=at_start, forces=forces)
            for token in self._memory.history[slot.first_token :].tolist():
                matcher.accept(token)
            slot.progress = Progress(matcher)
        return slot.progress.describe()


def _rules_out_text(link: Link, tokenizer: Tokenizer) -> bool:
    """Beside such a sampler a grammar must allow every spelling, because the usual one may be gone."""
    if isinstance(link, LogitBias):
        return any(bias == -np.inf and token not in tokenizer.end_ids for token, bias in link.biases.items())
    return isinstance(link, Grammar)


def _row_of(logits: Any) -> NDArray[np.float32]:
    try:
        values = np.asarray(logits)
    except (TypeError, ValueError):
        values = np.asarray(None)
    if values.dtype.kind not in "iuf" or values.size == 0 or values.shape not in ((values.size,), (1, values.size)):
        raise ArgumentError(f"logits must be one row of numbers, not {reprlib.repr(logits)}")
    return as_logits(values).reshape(-1)
