"""From prompts and options to the chunks of their completions."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pyllm.engine.loop import StepLoop
from pyllm.engine.network import Network
from pyllm.engine.request import Outbox, Prompt, Request
from pyllm.engine.results import Chunk
from pyllm.engine.runner import Runner
from pyllm.engine.sampling import GenerateSettings, recommended_sampling
from pyllm.engine.work import parse_input
from pyllm.errors import ContextFullError, StateError, UnsupportedError
from pyllm.nn import EncoderDecoder
from pyllm.text import TextStream, Tokenizer


class Generator:
    """Checks a call's prompts and submits them to a model's step loop, which the first call creates."""

    _loop_class = StepLoop

    def __init__(
        self, network: Network, tokenizer: Tokenizer | None, n_ctx: int, make_runner: Callable[[], Runner]
    ) -> None:
        metadata = network.checkpoint.metadata
        end_id = metadata.integer("tokenizer.ggml.eos_token_id", None)
        self._end_ids = tokenizer.end_ids if tokenizer else frozenset([] if end_id is None else [end_id])
        self._recommended = recommended_sampling(metadata, greedy=isinstance(network.architecture, EncoderDecoder))
        self._sizes = network.config.vocabulary_size, network.input_width
        self._decoder_start: Prompt | None = None
        if isinstance(network.architecture, EncoderDecoder):
            self._decoder_start = Prompt(np.array([network.architecture.start_token], np.int32), {})
        self._tokenizer = tokenizer
        self._n_ctx = n_ctx
        self._make_runner: Callable[[], Runner] | None = make_runner
        self._loop: StepLoop | None = None
        self._lock = threading.Lock()

    def stream(self, prompts: Sequence[object], options: Mapping[str, Any], *, continues_text: bool) -> Iterator[Chunk]:
        """Bad arguments raise at once. The work starts when the first chunk is asked for."""
        return self._submit(prompts, GenerateSettings.parse(options, self._recommended), Request, continues_text)

    def _submit(
        self, prompts: Sequence[object], settings: GenerateSettings, make: Callable[..., Request], continues_text: bool
    ) -> Iterator[Chunk]:
        outbox = Outbox()
        if settings.stop and not self._tokenizer:
            raise UnsupportedError("the model has no vocabulary, so it cannot watch for stop strings")
        requests = []
        for index, given in enumerate(prompts):
            prompt, source, text = self._checked(given), None, None
            if self._decoder_start:
                prompt, source = self._decoder_start, prompt
            if self._tokenizer:
                before = prompt.tokens.tolist() if continues_text and not source and not prompt.extras else ()
                text = TextStream(self._tokenizer, stop=settings.stop, prompt=before)
            requests.append(
                make(
                    prompt,
                    settings,
                    source=source,
                    n_ctx=self._n_ctx,
                    end_ids=self._end_ids,
                    text=text,
                    outbox=outbox,
                    index=index,
                )
            )
        return self._step_loop().stream(requests, outbox)

    def close(self) -> None:
        with self._lock:
            if self._loop is not None:
                self._loop.close()
            self._make_runner = self._loop = None

    def _checked(self, given: object) -> Prompt:
        prompt = Prompt(*parse_input(given, *self._sizes))
        # An encoder's input does not share its sequence with the completion.
        if len(prompt.tokens) > self._n_ctx - (self._decoder_start is None):
            raise ContextFullError(
                f"the prompt's {len(prompt.tokens)} tokens leave no room in a context of n_ctx={self._n_ctx}"
            )
        return prompt

    def _step_loop(self) -> StepLoop:
        with self._lock:
            if self._make_runner is None:
                raise StateError("the model is closed")
            if self._loop is None:
                self._loop = self._loop_class(self._make_runner())
            return self._loop
