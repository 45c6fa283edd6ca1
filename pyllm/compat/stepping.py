"""The calls of a `Llama` that work token by token, and its saved states."""

import reprlib
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import pyllm
from pyllm import arguments
from pyllm.compat.base import Base
from pyllm.compat.forms import listed
from pyllm.compat.grammar import LlamaGrammar
from pyllm.compat.hooks import Ids, Logits, LogitsProcessor, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList
from pyllm.compat.sampling import built_in_samplers, functions
from pyllm.errors import ArgumentError, StateError


@dataclass(eq=False)
class LlamaState:
    """What `Llama.save_state` gives. It can be pickled, and fits any `Llama` of the same model and settings."""

    input_ids: Ids = field(repr=False)
    scores: Logits = field(repr=False)
    """No rows: logits are computed again if they are needed."""
    n_tokens: int
    llama_state: bytes = field(repr=False)
    """In the format of docs/states.md."""
    llama_state_size: int
    seed: int


class Stepping(Base):
    """A part of `Llama`."""

    _logits_all: bool

    @property
    def n_tokens(self) -> int:
        """How many tokens have been evaluated. Setting it lower takes the last ones back."""
        return len(self._memory.tokens)

    @n_tokens.setter
    def n_tokens(self, count: int) -> None:
        self._memory.tokens = self._memory.tokens[: arguments.integer("n_tokens", count, 0, self.n_tokens)]

    @property
    def input_ids(self) -> Ids:
        """The tokens that have been evaluated."""
        return np.array(self._memory.tokens, np.intc)

    @property
    def scores(self) -> Logits:
        """[n_tokens, n_vocab]: the logits after each token. Those that were not kept are computed now."""
        return self._memory.all_logits(self._memory.tokens)

    _input_ids, _scores = input_ids, scores  # Many programs read these.

    @property
    def eval_tokens(self) -> deque[int]:
        """`input_ids` as a deque."""
        return deque(self._memory.tokens, self.n_ctx())

    @property
    def eval_logits(self) -> deque[list[float]]:
        """`scores` as a deque of lists. Without `logits_all` it has only the last."""
        if self._logits_all or not self.n_tokens:
            return deque(self.scores.tolist())
        return deque([self._memory.last_logits(self._memory.tokens).tolist()])

    def reset(self) -> None:
        """Forget the tokens that have been evaluated."""
        self._memory.tokens = []

    def eval(self, tokens: Sequence[int]) -> None:
        """Evaluate more tokens."""
        if added := self._checked(tokens):
            self._evaluate(self._memory.tokens, added)

    def sample(
        self,
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        temp: float = 0.8,
        repeat_penalty: float = 1.0,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_eta: float = 0.1,
        mirostat_tau: float = 5.0,
        penalize_nl: bool = True,
        logits_processor: Sequence[LogitsProcessor] | None = None,
        grammar: LlamaGrammar | None = None,
        idx: int | None = None,
    ) -> int:
        """Choose a token to follow the last that was evaluated, or the one at `idx`. Each call starts a new chain."""
        given, tokens = dict(locals()), self._memory.tokens
        if not tokens:
            raise StateError("there is nothing to sample from: call eval first")
        position = len(tokens) - 1 if idx is None else arguments.integer("idx", idx, 0, len(tokens) - 1)
        logits = self._memory.last_logits(tokens) if idx is None else self.scores[position]
        return _choose(self._new_chain(given), given, tokens[: position + 1], logits)

    def generate(
        self,
        tokens: Sequence[int],
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        temp: float = 0.8,
        repeat_penalty: float = 1.0,
        reset: bool = True,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        penalize_nl: bool = True,
        logits_processor: Sequence[LogitsProcessor] | None = None,
        stopping_criteria: Sequence[StoppingCriteria] | None = None,
        grammar: LlamaGrammar | None = None,
    ) -> Generator[int, Sequence[int] | None]:
        """Yield tokens without end, end tokens too. Those that are sent in are evaluated after the latest."""
        given = dict(locals())
        chain = self._new_chain(given)
        should_stop = StoppingCriteriaList(functions("stopping_criteria", stopping_criteria))
        earlier, added = [] if reset else self._memory.tokens, self._checked(tokens)
        if not earlier and not added:
            raise ArgumentError("the prompt is empty: there must be at least one token")
        while True:
            logits = self._evaluate(earlier, added)
            if should_stop and should_stop(self.input_ids, logits.copy()):
                return
            token = _choose(chain, given, self._memory.tokens, logits)
            sent = yield token
            earlier, added = self._memory.tokens, [token, *self._checked([] if sent is None else sent)]

    def save_state(self) -> LlamaState:
        """The tokens of the latest completion or of `eval`, with their keys and values, and the seed."""
        data = self._memory.save() if self.n_tokens else b""
        scores = np.empty((0, self.n_vocab()), np.float32)
        return LlamaState(self.input_ids, scores, self.n_tokens, data, len(data), self._seed)

    def load_state(self, state: LlamaState) -> None:
        """Go back to a saved state. A prompt that starts with its tokens does not have them computed again."""
        if not isinstance(state, LlamaState):
            raise ArgumentError(f"load_state takes what save_state gave, not {reprlib.repr(state)}")
        if state.n_tokens:
            self._memory.restore(state.llama_state)
        else:
            self.reset()
        self._seed = state.seed

    def _checked(self, tokens: Sequence[int]) -> list[int]:
        ids = listed(tokens)
        return [] if ids == [] else list(arguments.token_ids(ids, self.n_vocab()).tolist())

    def _evaluate(self, earlier: list[int], added: list[int]) -> Logits:
        """Returns the last logits. The others are kept only if that means reading nothing twice."""
        if self._logits_all and self._memory.has_all_logits(earlier):
            self._memory.all_logits(earlier + added)
        return self._memory.last_logits(earlier + added)

    def _new_chain(self, given: Mapping[str, Any]) -> pyllm.SamplerChain:
        links = built_in_samplers(given, given["temp"], self.last_n_tokens_size, self._next_seed())
        return pyllm.SamplerChain(links, tokenizer=self._tokenizer)


def _choose(chain: pyllm.SamplerChain, given: Mapping[str, Any], tokens: list[int], logits: Logits) -> int:
    if processors := LogitsProcessorList(functions("logits_processor", given["logits_processor"])):
        logits = processors(np.array(tokens, np.intc), logits.copy())
    token = chain.sample(logits)
    assert isinstance(token, int)
    return token
