"""Generation by iterative unmasking, for models whose tokens see ahead.

A completion starts as mask tokens, and is filled in one block after another. Each step proposes a token for every mask
of the block, and keeps the proposals that the model is surest of.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pyllm import _runtime, arguments
from pyllm._graph import WHOLE_SEQUENCE
from pyllm.engine.generate_options import GenerateSettings, UnmaskOptions, among
from pyllm.engine.generator import Generator
from pyllm.engine.network import Network
from pyllm.engine.options import Batching
from pyllm.engine.request import Request
from pyllm.engine.runner import Runner
from pyllm.engine.work import Input, Work
from pyllm.errors import ArgumentError, ModelFileError, UnsupportedError
from pyllm.samplers import LogitBias, Sampler
from pyllm.samplers.chain import Link
from pyllm.text import Tokenizer
from pyllm.text.vocabulary import MASK_TEXTS, ROLE_KEYS

if TYPE_CHECKING:
    from pyllm.text.grammar import Constraint

# The defaults that were published with LLaDA and LLaDA2.
_BLOCK = 32
_MASKS_AT_ONCE = 128
_THRESHOLD = 0.95

_UNORDERED = ("temperature", "top_k", "top_p", "min_p")  # The recommendations that need no history.

_MASK_KEY = ROLE_KEYS["mask"]


@dataclass(frozen=True)
class _Method:
    """How a call unmasks."""

    mask: int
    shift: int
    """How many rows before a token its logits are."""
    is_block_causal: bool
    """No token sees beyond its block, so a finished block is computed once. Otherwise every step computes all."""
    block: int
    steps: int
    threshold: float
    masks: int
    """How many a model that sees everything is given at a time."""


class _Canvas(Request):
    """A completion with masks in it. Its `tokens` end before the first, so they are final."""

    def __init__(self, prompt: Input, settings: GenerateSettings, method: _Method, *, n_ctx: int, **rest: Any) -> None:
        super().__init__(prompt, settings, n_ctx=n_ctx, **rest)
        self._stepped_at = 0.0
        self._method = method
        # A model that was trained on whole blocks gets them, even where `max_tokens` ends inside one.
        self._end = n_ctx if method.is_block_causal else self.limit
        self._ahead: dict[int, int] = {}  # Tokens beyond the first mask, by position.
        self._steps = self._draws = 0

    @property
    def usable(self) -> int:
        return self.settled

    def rank(self, position: int) -> float:
        """Every mask has a row of logits, so requests take turns."""
        return self._stepped_at

    def work(self, sequence: _runtime.Sequence, room: int) -> Work:
        """All that the model has to read next, whatever the room, with a proposal for each mask of the block."""
        method, known = self._method, len(self.tokens)
        end = self._block_end() if method.is_block_causal else self._next_multiple(method.masks, self._prompt_length)
        start = len(sequence)
        tokens = self.tokens[start:] + [self._ahead.get(position, method.mask) for position in range(known, end)]
        extras = {
            name: np.pad(values, [(0, end - len(values)), (0, 0)])[start:]
            for name, values in self.prompt.extras.items()
        }
        self.settled = (known - method.shift) // method.block * method.block if method.is_block_causal else 0
        self._stepped_at = time.perf_counter()
        nothing = _runtime.Samplers(self.pipeline.vocabulary_size, [])
        samplings = [_runtime.Sampling(nothing) for _ in range(end - known + method.shift)]
        for position in self._each_mask():
            samplings[position - known] = self.pipeline.begin(top=0)
        return Work(sequence, np.array(tokens, np.int32), len(samplings), extras, (), samplings)

    def advance(self, work: Work) -> None:
        """Unmask the proposals that the model is surest of, and pass on the tokens that have no mask before them."""
        method, known = self._method, len(self.tokens)
        proposals = {position: self._proposal(work.samplings[position - known]) for position in self._each_mask()}
        self._draws += len(proposals)
        quota = method.block // method.steps + (self._steps < method.block % method.steps)
        count = max(quota, sum(confidence > method.threshold for _, confidence in proposals.values()))
        for position in sorted(proposals, key=lambda position: -proposals[position][1])[:count]:
            self._ahead[position] = proposals[position][0]
        self._steps = self._steps + 1 if count < len(proposals) else 0
        while len(self.tokens) in self._ahead and not self.is_over:
            self._accept(self._ahead.pop(len(self.tokens)))

    def _each_mask(self) -> Iterator[int]:
        """The masked positions of the block. Meanwhile the chain is set to a draw of its own for each."""
        masked = [position for position in range(len(self.tokens), self._block_end()) if position not in self._ahead]
        for draw, position in enumerate(masked, self._draws):
            self.pipeline.memory.draw = draw
            yield position

    def _block_end(self) -> int:
        return self._next_multiple(self._method.block, 0 if self._method.is_block_causal else self._prompt_length)

    def _next_multiple(self, size: int, origin: int) -> int:
        return min(len(self.tokens) + size - (len(self.tokens) - origin) % size, self._end)

    def _proposal(self, sampling: _runtime.Sampling) -> tuple[int, float]:
        """A token, and its probability before any sampler."""
        token = self.pipeline.finish(sampling).token
        assert token is not None
        return token, math.exp(sampling.score(token))


class Unmasker(Generator):
    """A `Generator` for a model that unmasks."""

    def __init__(
        self,
        network: Network,
        tokenizer: Tokenizer | None,
        n_ctx: int,
        make_runner: Callable[[], Runner],
        batching: Batching,
        *,
        is_observed: bool = False,
    ) -> None:
        super().__init__(network, tokenizer, n_ctx, make_runner, batching, is_observed=is_observed)
        self._mask = _mask_token(network, tokenizer)
        self._shift = int(network.checkpoint.metadata.flag("diffusion.shift_logits", False))
        self._block_key = f"{network.checkpoint.architecture}.attention.block_length"
        self._attention_block = network.architecture.attention_block
        self._recommended = {name: self._recommended[name] for name in _UNORDERED if name in self._recommended}

    def _parse(self, options: Mapping[str, Any]) -> tuple[GenerateSettings, Callable[..., Request]]:
        own = among(UnmaskOptions, options)
        settings, _ = super()._parse({name: value for name, value in options.items() if name not in own})
        if settings.logprobs is not None or settings.prompt_logprobs is not None:
            raise UnsupportedError("the model does not predict one token after another, so it has no logprobs")
        if settings.draft:
            raise UnsupportedError("the model does not predict one token after another, so it takes no draft")
        method = self._method({name: value for name, value in own.items() if value is not None})
        if options.get("max_tokens") is not None:
            method = replace(method, masks=settings.max_tokens)
        return settings, functools.partial(_Canvas, method=method)

    def _links(self, settings: GenerateSettings, constraints: Sequence[Constraint]) -> list[Link]:
        assert self._mask is not None
        for link in (links := super()._links(settings, constraints)):
            if isinstance(link, Sampler) and link._follows_history:
                raise UnsupportedError(f"the model fills in tokens out of order, so {link!r} cannot follow its text")
        return [LogitBias({self._mask: -math.inf}), *links]

    def _method(self, options: Mapping[str, Any]) -> _Method:
        if self._mask is None:
            raise ModelFileError(f"the model does not say which token is its mask; give {_MASK_KEY!r} in overrides")
        is_block_causal = self._attention_block != WHOLE_SEQUENCE
        usual = self._attention_block if is_block_causal else _BLOCK
        block = arguments.integer("unmask_block", options.get("unmask_block", usual), 1)
        if is_block_causal and block != usual:
            raise ArgumentError(
                f"unmask_block is {block}, but the model attends in blocks of {usual}; "
                f"load it with overrides={{{self._block_key!r}: {block}}}"
            )
        threshold = options.get("unmask_threshold", _THRESHOLD if is_block_causal else 1)
        return _Method(
            mask=self._mask,
            shift=self._shift,
            is_block_causal=is_block_causal,
            block=block,
            steps=min(arguments.integer("unmask_steps", options.get("unmask_steps", block), 1), block),
            threshold=arguments.number("unmask_threshold", threshold, 0, 1),
            masks=-(-_MASKS_AT_ONCE // block) * block,
        )


def _mask_token(network: Network, tokenizer: Tokenizer | None) -> int | None:
    size = network.config.vocabulary_size
    for keys, key in [(network.checkpoint.metadata, _MASK_KEY), (network.config.keys, "mask_token_id")]:
        if key in keys:
            if not 0 <= keys.integer(key) < size:
                raise keys.invalid(key, f"one of the {size} token ids")
            return keys.integer(key)
    spellings = [tokenizer.encode(text, parse_special=True) for text in MASK_TEXTS] if tokenizer else []
    return next((ids[0] for ids in spellings if len(ids) == 1 and ids[0] < size), None)
