"""Generation by iterative unmasking, for models whose tokens see ahead.

A completion starts as mask tokens, and is filled in one block after another. Each step proposes a token for every mask
of the block, and keeps the proposals that the model is surest of.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict, cast

import numpy as np
from numpy.typing import NDArray

from pyllm import _runtime
from pyllm._graph import WHOLE_SEQUENCE
from pyllm.engine import arguments
from pyllm.engine.generator import Generator
from pyllm.engine.loop import StepLoop
from pyllm.engine.network import Network
from pyllm.engine.request import Outbox, Prompt, Request
from pyllm.engine.results import Chunk
from pyllm.engine.runner import Runner
from pyllm.engine.sampling import GenerateSettings
from pyllm.engine.work import Work
from pyllm.errors import (
    ArgumentError,
    CancelledError,
    ContextFullError,
    Error,
    ModelFileError,
    StateError,
    UnsupportedError,
)
from pyllm.text import TextStream, Tokenizer

# The defaults that were published with LLaDA and LLaDA2.
_BLOCK = 32
_MASKS = 128
_THRESHOLD = 0.95

_MASK_KEY = "tokenizer.ggml.mask_token_id"
_MASK_TEXTS = ("<|mask|>", "<|mdm_mask|>")


class UnmaskOptions(TypedDict, total=False):
    """The options that only models that unmask take. None means the default."""

    unmask_block: int | None
    """The tokens in a block."""
    unmask_steps: int | None
    """The most steps for a block. By default there is one for each token."""
    unmask_threshold: float | None
    """A step also keeps every proposal whose probability is above this."""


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

    def __init__(self, prompt: Prompt, settings: GenerateSettings, method: _Method, *, n_ctx: int, **rest: Any) -> None:
        super().__init__(prompt, settings, n_ctx=n_ctx, **rest)
        self.settled = 0
        """How many tokens of its sequence need not be computed again."""
        self.stepped_at = 0.0
        self._method = method
        # A model that was trained on whole blocks gets them, even where `max_tokens` ends inside one.
        self._end = n_ctx if method.is_block_causal else self._limit
        self._ahead: dict[int, int] = {}  # Tokens beyond the first mask, by position.
        self._steps = self._draws = 0

    def work(self, sequence: _runtime.Sequence) -> Work:
        """What the model has to read next, with outputs from the first mask on."""
        method, known = self._method, len(self.tokens)
        end = self._block_end() if method.is_block_causal else self._next_multiple(method.masks, self._prompt_length)
        start = len(sequence)
        tokens = self.tokens[start:] + [self._ahead.get(position, method.mask) for position in range(known, end)]
        extras = {
            name: np.pad(values, [(0, end - len(values)), (0, 0)])[start:]
            for name, values in self.prompt.extras.items()
        }
        self.settled = (known - method.shift) // method.block * method.block if method.is_block_causal else 0
        self.stepped_at = time.perf_counter()
        return Work(sequence, np.array(tokens, np.int32), end - known + method.shift, extras, self.adapters)

    def advance(self, sampler: _runtime.Sampler, logits: NDArray[np.float32]) -> None:
        """Unmask some tokens, given the outputs of `work`, and pass on those that have no mask before them."""
        method, known, end = self._method, len(self.tokens), self._block_end()
        masked = [position for position in range(known, end) if position not in self._ahead]
        proposals, confidences = zip(*(self._propose(sampler, logits[at - known]) for at in masked), strict=True)
        quota = method.block // method.steps + (self._steps < method.block % method.steps)
        count = max(quota, sum(confidence > method.threshold for confidence in confidences))
        for index in np.argsort(np.negative(confidences), kind="stable")[:count]:
            self._ahead[masked[index]] = proposals[index]
        self._steps = self._steps + 1 if count < len(masked) else 0
        while len(self.tokens) in self._ahead and not self.is_over:
            self._accept(self._ahead.pop(len(self.tokens)))

    def _block_end(self) -> int:
        return self._next_multiple(self._method.block, 0 if self._method.is_block_causal else self._prompt_length)

    def _next_multiple(self, size: int, origin: int) -> int:
        return min(len(self.tokens) + size - (len(self.tokens) - origin) % size, self._end)

    def _propose(self, sampler: _runtime.Sampler, logits: NDArray[np.float32]) -> tuple[int, float]:
        """A token other than the mask, and its probability before any temperature or filter."""
        settings = self._settings
        logits[self._method.mask] = -np.inf
        self._draws += 1
        token = sampler.choose(
            logits, settings.temperature, settings.top_k, settings.top_p, settings.min_p, self._seed, self._draws
        )
        shares = np.exp(logits - logits.max())
        return token, float(shares[token] / shares.sum(dtype=np.float64))

    def _accept(self, token: int) -> None:
        if self.generated == 0:
            self._answered = time.perf_counter()
        if token in self._end_ids:
            self.finish("stop")
            return
        self.tokens.append(token)
        self._outbox.append(Chunk(self._text.push(token) if self._text else "", [token], self._index))
        if self._text and self._text.stopped:
            self.finish("stop")
        elif len(self.tokens) >= self._limit:
            self.finish("length")


class _UnmaskingLoop(StepLoop):
    """A step loop in which a request reads its masks, and then takes them back."""

    def _step(self, runner: Runner) -> None:
        running = cast(dict[_Canvas, _runtime.Sequence], self._running)
        for canvas, sequence in running.items():
            sequence.rewind(min(len(sequence), canvas.settled))
        self._retire()
        self._admit(runner)
        works: dict[_Canvas, Work] = {}
        room = runner.settings.batch_size  # Every mask has a row of logits, so requests take turns.
        for canvas in sorted(running, key=lambda canvas: canvas.stepped_at):
            if room > 0:
                works[canvas] = canvas.work(running[canvas])
                room -= len(works[canvas].tokens)
        try:
            logits = runner.run(list(works.values()))
        except ContextFullError as error:
            self._make_room(error)
            return
        for canvas, work in works.items():
            try:
                canvas.advance(self._sampler, logits[: work.wanted])
            except Error as error:
                canvas.fail(error)
            except BaseException:  # Such as Ctrl-C. The request may be another caller's, and is now half updated.
                canvas.fail(CancelledError("the generation was interrupted"))
                raise
            logits = logits[work.wanted :]

    def _first_sequence(self, runner: Runner, request: Request) -> _runtime.Sequence:
        assert isinstance(request, _Canvas)
        if self._latest:  # Only whole blocks can be taken over.
            tokens, sequence = self._latest
            limit = min(len(sequence), len(request.tokens) - 1)
            common = next((i for i in range(limit) if tokens[i] != request.tokens[i]), limit)
            sequence.rewind(common // runner.block * runner.block)
        sequence = super()._first_sequence(runner, request)
        request.settled = len(sequence)
        return sequence


class Unmasker(Generator):
    """A `Generator` for a model that unmasks."""

    def __init__(
        self, network: Network, tokenizer: Tokenizer | None, n_ctx: int, make_runner: Callable[[], Runner]
    ) -> None:
        super().__init__(network, tokenizer, n_ctx, make_runner)
        self._mask = _mask_token(network, tokenizer)
        self._shift = int(network.checkpoint.metadata.flag("diffusion.shift_logits", False))
        self._block_key = f"{network.checkpoint.architecture}.attention.block_length"
        self._attention_block: int = getattr(network.architecture, "attention_block", WHOLE_SEQUENCE)

    def stream(self, prompts: Sequence[object], options: Mapping[str, Any], *, continues_text: bool) -> Iterator[Chunk]:
        """Bad arguments raise at once. The work starts when the first chunk is asked for."""
        rest = dict(options)
        own = {name: rest.pop(name, None) for name in UnmaskOptions.__annotations__}
        settings, outbox = GenerateSettings.parse(rest, self._recommended), Outbox()
        method = self._method({name: value for name, value in own.items() if value is not None})
        if rest.get("max_tokens") is not None:
            method = replace(method, masks=settings.max_tokens)
        if settings.stop and not self._tokenizer:
            raise UnsupportedError("the model has no vocabulary, so it cannot watch for stop strings")
        requests: list[Request] = []
        for index, given in enumerate(prompts):
            prompt, text = self._checked(given), None
            if self._tokenizer:
                before = prompt.tokens.tolist() if continues_text and not prompt.extras else ()
                text = TextStream(self._tokenizer, stop=settings.stop, prompt=before)
            requests.append(
                _Canvas(
                    prompt,
                    settings,
                    method,
                    n_ctx=self._n_ctx,
                    end_ids=self._end_ids,
                    text=text,
                    outbox=outbox,
                    index=index,
                )
            )
        return self._step_loop().stream(requests, outbox)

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
            masks=-(-_MASKS // block) * block,
        )

    def _step_loop(self) -> StepLoop:
        with self._lock:
            if self._make_runner is None:
                raise StateError("the model is closed")
            if self._loop is None:
                self._loop = _UnmaskingLoop(self._make_runner())
            return self._loop


def _mask_token(network: Network, tokenizer: Tokenizer | None) -> int | None:
    size = network.config.vocabulary_size
    for keys, key in [(network.checkpoint.metadata, _MASK_KEY), (network.config.keys, "mask_token_id")]:
        if key in keys:
            if not 0 <= keys.integer(key) < size:
                raise keys.invalid(key, f"one of the {size} token ids")
            return keys.integer(key)
    spellings = [tokenizer.encode(text, parse_special=True) for text in _MASK_TEXTS] if tokenizer else []
    return next((ids[0] for ids in spellings if len(ids) == 1 and ids[0] < size), None)
