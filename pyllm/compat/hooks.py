"""A program's own functions of the tokens so far and the next token's logits."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Ids: TypeAlias = NDArray[np.intc]
Logits: TypeAlias = NDArray[np.float32]

LogitsProcessor: TypeAlias = Callable[[Ids, Logits], Logits]
StoppingCriteria: TypeAlias = Callable[[Ids, Logits], bool]


class LogitsProcessorList(list[LogitsProcessor]):
    """Functions that each get the logits that the one before has returned."""

    def __call__(self, input_ids: Ids, scores: Logits) -> Logits:
        for process in self:
            scores = process(input_ids, scores)
        return scores


class StoppingCriteriaList(list[StoppingCriteria]):
    """Functions of which any can end a generation. All are called each time, as they may be counting."""

    def __call__(self, input_ids: Ids, logits: Logits) -> bool:
        return True in [bool(criterion(input_ids, logits)) for criterion in self]


class MinTokensLogitsProcessor:
    """Rules out an end token until there are `min_tokens`. It serves one generation."""

    def __init__(self, min_tokens: int, token_eos: int) -> None:
        self._least, self._token = min_tokens, token_eos
        self._earliest_end: int | None = None

    def __call__(self, input_ids: Ids, scores: Logits) -> Logits:
        if self._earliest_end is None:
            self._earliest_end = len(input_ids) + self._least
        if len(input_ids) < self._earliest_end:
            scores[self._token] = -np.inf
        return scores
