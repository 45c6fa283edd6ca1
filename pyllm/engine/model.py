"""A loaded model, and the calls that most programs need."""

import functools
import gc
import os
import reprlib
import sys
import threading
import types
import weakref
from collections.abc import Container, Mapping, Sequence
from typing import Any, Literal, Self, TypeVar, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from pyllm import arguments, formats
from pyllm._graph import Backend
from pyllm.arguments import TokenIds
from pyllm.engine.adapter import Adapter, Lora, checked_scale, parse_mix, scales_of
from pyllm.engine.adapter_loader import load_factors
from pyllm.engine.calls import Call, Calls, Prompt
from pyllm.engine.cleanup import clear_frames
from pyllm.engine.collector import Collector
from pyllm.engine.context import Context
from pyllm.engine.draft_model import DraftModel
from pyllm.engine.drafts import NGRAMS
from pyllm.engine.embedder import Embedder, Texts
from pyllm.engine.forks import mend_after_forks
from pyllm.engine.generator import Generator, Shape
from pyllm.engine.network import Network
from pyllm.engine.observer import Observer, OnEval, Patterns, checked_patterns
from pyllm.engine.options import Batching, ContextOptions, ContextSettings, given
from pyllm.engine.placement import Placement, describe_placement
from pyllm.engine.runner import Runner
from pyllm.engine.scorer import Scorer
from pyllm.engine.states import Saved
from pyllm.engine.steering import Directions, load_directions
from pyllm.engine.unmasking import Unmasker
from pyllm.errors import ArgumentError, OutOfMemoryError, StateError, UnsupportedError
from pyllm.formats.files import StrPath
from pyllm.nn import EncoderDecoder
from pyllm.text import Tokenizer, encode_continuation, encode_prompt

_Member = TypeVar("_Member", Adapter, Context, Generator)


class Model(Calls):
    """Weights and a tokenizer. Get one from `pyllm.load`. Any number of threads may use it at once."""

    def __init__(
        self,
        network: Network,
        tokenizer: Tokenizer | None,
        backend: Backend,
        options: Mapping[str, Any],
        batching: Batching,
        reason: str,
    ) -> None:
        """`backend` holds the packed weights, and `reason` is that of the placement."""
        self._network: Network | None = network
        self._checkpoint = network.checkpoint
        self._config = network.config
        self._tokenizer = tokenizer
        self._backend_name = backend_name = backend.name
        self._gpu_memory = weakref.ref(backend) if network.layout.gpus else None
        self._placement_reason = reason
        self._options = options
        self._settings = settings = ContextSettings.parse(options, network.config.context_length)
        make_runner = functools.partial(Runner.of, network, backend_name, settings)
        self._batching = batching
        self._generator = self._make_generator(network, None)
        self._observed_generators: weakref.WeakSet[Generator] = weakref.WeakSet()
        self._as_draft = DraftModel(network, tokenizer, settings)
        self._scorer = Scorer(network, settings.n_ctx, make_runner)
        self._embedder = Embedder(network, tokenizer, backend_name, options)
        self._generates = network.generates
        self._has_encoder = isinstance(network.architecture, EncoderDecoder)
        self._contexts: weakref.WeakSet[Context] = weakref.WeakSet()
        self._adapters: weakref.WeakSet[Adapter] = weakref.WeakSet()
        self._lock = threading.RLock()  # A signal's handler may close the model in a thread that holds it.
        mend_after_forks(self)

    @property
    def architecture(self) -> str:
        """The family's name in GGUF, such as "llama"."""
        return self._checkpoint.architecture

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The model's keys and values, under GGUF's names whatever the file format."""
        return types.MappingProxyType(self._checkpoint.metadata)

    @property
    def vocab_size(self) -> int:
        """The number of logits for each token."""
        return self._config.vocabulary_size

    @property
    def n_ctx(self) -> int:
        """The most tokens that a prompt and its completion can have together."""
        return self._settings.n_ctx

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer. It is an error to ask for that of a model without a vocabulary."""
        if self._tokenizer is None:
            raise UnsupportedError("the model has no vocabulary, so it works on token ids only")
        return self._tokenizer

    def placement(self) -> Placement:
        """Where each layer runs, the memory on each device, and which ops stay on the CPU and why."""
        return describe_placement(self._open_network(), self._settings, self._placement_reason)

    def score(self, prompt: Prompt, candidates: Sequence[str | TokenIds], *, lora: Lora = None) -> NDArray[np.float64]:
        """For each candidate, the sum of the log-probabilities of its tokens, as the continuation of the prompt."""
        self._require_generation("score")
        self._require_own(lora)
        if not isinstance(candidates, list | tuple | np.ndarray):
            raise ArgumentError(f"candidates must be a list of texts or of token ids, not {type(candidates).__name__}")
        encode = Tokenizer.encode if self._has_encoder else encode_continuation
        targets = [encode(self.tokenizer, each) if isinstance(each, str) else each for each in candidates]
        return self._scorer.score(self._encode(prompt) if isinstance(prompt, str) else prompt, targets, parse_mix(lora))

    @overload
    def embed(  # type: ignore[overload-overlap]
        self,
        texts: Texts,
        normalize: bool = True,
        *,
        pooling: Literal["none"],
        truncate: bool = False,
        lora: Lora = None,
    ) -> list[NDArray[np.float32]]: ...
    @overload
    def embed(
        self,
        texts: Texts,
        normalize: bool = True,
        *,
        pooling: str | None = None,
        truncate: bool = False,
        lora: Lora = None,
    ) -> NDArray[np.float32]: ...
    def embed(
        self,
        texts: Texts,
        normalize: bool = True,
        *,
        pooling: str | None = None,
        truncate: bool = False,
        lora: Lora = None,
    ) -> NDArray[np.float32] | list[NDArray[np.float32]]:
        """Embed a list of texts or of lists of token ids, as [texts, size].

        Args:
            normalize: Give each embedding a length of 1.
            pooling: "mean", "first" or "last", in place of the model's own. "none" gives [tokens, size] for each text.
            truncate: Shorten a text that is too long for the model. Otherwise that is an error.
            lora: The adapters for this call.
        """
        self._require_own(lora)
        return self._embedder.embed(texts, normalize=normalize, pooling=pooling, truncate=truncate, lora=lora)

    def rerank(
        self, query: str, documents: Sequence[str], *, truncate: bool = False, lora: Lora = None
    ) -> NDArray[np.float32]:
        """How well each document answers the query, by the model's scoring head. Higher is better."""
        self._require_own(lora)
        return self._embedder.rerank(query, documents, truncate=truncate, lora=lora)

    @overload
    def save_prefix(self, prompt: str | TokenIds, path: StrPath, *, lora: Lora = None) -> None: ...
    @overload
    def save_prefix(self, prompt: str | TokenIds, path: None = None, *, lora: Lora = None) -> bytes: ...
    def save_prefix(self, prompt: str | TokenIds, path: StrPath | None = None, *, lora: Lora = None) -> bytes | None:
        """Write the state after a prompt to a file, or return it. What is cached of it is not computed again."""
        self._require_generation("save a prefix")
        self._require_own(lora)
        tokens = arguments.token_ids(self._encode(prompt) if isinstance(prompt, str) else prompt, self.vocab_size)
        network = self._open_network()
        return self._generator.with_prefixes(network, parse_mix(lora), lambda states: states.save(tokens, path))

    def restore_prefix(self, path: Saved, *, lora: Lora = None) -> list[int]:
        """Put a state, from a file or from bytes, in the cache of `generate` and `chat`, and return its tokens."""
        self._require_generation("restore a prefix")
        self._require_own(lora)
        return self._generator.with_prefixes(self._open_network(), parse_mix(lora), lambda states: states.restore(path))

    def load_lora(self, path: str | os.PathLike[str], scale: float = 1.0) -> Adapter:
        """Load a LoRA adapter from a .gguf file, a PEFT folder or "org/repo". Calls use it if it is their `lora=`."""
        scale = checked_scale(scale)
        network, found = self._open_network(), formats.resolve(path, adapter=True)
        try:
            adapter = Adapter(load_factors(found, network, self._settings, self._backend_name), scale, found)
        except OutOfMemoryError as error:
            clear_frames(error)
            raise
        return self._own(adapter, self._adapters)

    def load_control_vector(
        self, source: Directions, scale: float = 1.0, *, layers: Container[int] | None = None
    ) -> Adapter:
        """An adapter that adds a direction to the residual stream after some blocks. Give it as `lora=`.

        `source` is a GGUF file, or `{block's number: array}`. With `layers`, only those blocks' directions are used.
        """
        scale = checked_scale(scale)
        factors, origin = load_directions(source, layers, self._open_network(), self._settings)
        return self._own(Adapter(factors, scale, origin), self._adapters)

    def context(
        self,
        *,
        lora: Lora = None,
        on_eval: OnEval | None = None,
        eval_names: Patterns | None = None,
        **options: Unpack[ContextOptions],
    ) -> Context:
        """A new context, for direct work with sequences and logits.

        `on_eval` gets an `Activation` for each tensor whose name matches `eval_names`, and may return new values. It
        can also be a function in C, as docs/c.md describes.
        """
        self._require_own(lora)
        observer = Observer.of(on_eval, eval_names)
        settings = ContextSettings.parse({**self._options, **given(options)}, self._config.context_length)
        with self._lock:
            network, adapters = self._open_network(), parse_mix(lora)
            runner = Runner.of(network, self._backend_name, settings, logits=network.has_logits, observer=observer)
            context = self._own(Context(network, runner, self._tokenizer, observer, adapters), self._contexts)
        if options.get("n_ctx") is not None:
            settings.warn_beyond(self._config.context_length)
        return context

    def trace(self, ids: Prompt, names: Patterns = "*", *, lora: Lora = None) -> dict[str, NDArray[Any]]:
        """Run a text or token ids from an empty context, and return the tensors whose names match shell patterns.

        In a model with an encoder, the ids go to that, and the decoder takes its first step.
        """
        collector = Collector()
        self._observe(ids, collector.add, checked_patterns(names), lora)
        return collector.joined()

    def hidden_states(self, ids: Prompt, *, lora: Lora = None) -> NDArray[np.float32]:
        """[blocks + 1, tokens, width]: the residual stream before the first block, and after each.

        The last has not been through the final norm. In a model with an encoder, they are the encoder's.
        """
        stack = "enc." if "enc.output_norm.weight" in self._checkpoint.tensors else ""
        return np.stack(list(self.trace(ids, [f"{stack}blk.0.in", f"{stack}blk.*.out"], lora=lora).values()))

    def close(self) -> None:
        """Close its contexts and adapters, and free its weights once running calls end. Closing twice is harmless."""
        with self._lock:
            self._network = None
        for generator in [self._generator, *self._observed_generators]:
            generator.close()
        self._as_draft.close()
        self._scorer.close()
        self._embedder.close()
        for context in list(self._contexts):
            context.close()
        for adapter in list(self._adapters):
            adapter.close()
        if self._gpu_memory and self._gpu_memory():
            # The next load would find it taken. It is held by layers that refer to each other, or by a failed call.
            if isinstance(error := sys.exception(), OutOfMemoryError):
                clear_frames(error)
            gc.collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Model {self.architecture} from {os.fspath(self._checkpoint.path)!r}>"

    def _prepare_completion(self, prompt: Any, shape: Shape, options: Mapping[str, Any]) -> Call:
        options, is_list = self._checked("generate", options), _is_list_of(prompt, str | Sequence | np.ndarray)
        encoded = [self._encode(each) if isinstance(each, str) else each for each in (prompt if is_list else [prompt])]
        generator = self._generator_for(options)
        return Call(generator.complete(encoded, shape, options), generator, is_list)

    def _prepare_reply(self, messages: Any, shape: Shape, options: Mapping[str, Any]) -> Call:
        options, is_list = self._checked("chat", options), _is_list_of(messages, list | tuple)
        generator = self._generator_for(options)
        job = generator.reply(self.tokenizer, messages if is_list else [messages], shape, options)
        return Call(job, generator, is_list)

    def _generator_for(self, options: Mapping[str, Any]) -> Generator:
        """A call with a callback gets steps and a cache of its own, so that it sees and changes nobody else's."""
        if (observer := Observer.of(options.get("on_eval"), options.get("eval_names"))) is None:
            return self._generator
        return self._own(self._make_generator(self._open_network(), observer), self._observed_generators)

    def _make_generator(self, network: Network, observer: Observer | None) -> Generator:
        kind = Unmasker if network.architecture.unmasks else Generator
        make_runner = functools.partial(Runner.of, network, self._backend_name, self._settings, observer=observer)
        batching = self._batching._replace(prefix_bytes=0) if observer else self._batching
        return kind(network, self._tokenizer, self.n_ctx, make_runner, batching, is_observed=observer is not None)

    def _observe(
        self, prompt: Prompt, on_eval: OnEval, names: Patterns, lora: Lora = None, n_ctx: int | None = None
    ) -> None:
        """Runs a prompt from an empty context, with every row wanted."""
        ids = self._encode(prompt) if isinstance(prompt, str) else prompt
        with self.context(n_ctx=n_ctx, lora=lora, on_eval=on_eval, eval_names=names) as context:
            if isinstance(architecture := self._open_network().architecture, EncoderDecoder):
                context.encode(ids)
                ids = [architecture.start_token]
            context._append({0: ids}, "all")

    def _own(self, member: _Member, members: weakref.WeakSet[_Member]) -> _Member:
        """Has it closed with the model, also if that happens just now."""
        with self._lock:
            if self._network is not None:
                members.add(member)
            if self._network is None:
                member.close()
                raise StateError("the model is closed")
        return member

    def _checked(self, call: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """Sees to the options that name adapters and other models."""
        self._require_generation(call)
        self._require_own(options.get("lora"))
        if (draft := options.get("draft")) is None:
            return options
        if isinstance(draft, Model):
            draft._as_draft.check_serves(self._as_draft)
            return {**options, "draft": draft._as_draft}
        if not isinstance(draft, str) or draft != "ngram":
            raise ArgumentError(f'draft must be "ngram" or a loaded model, not {reprlib.repr(draft)}')
        return {**options, "draft": NGRAMS}

    def _after_fork(self) -> None:
        self._lock = threading.RLock()

    def _open_network(self) -> Network:
        if (network := self._network) is None:
            raise StateError("the model is closed")
        return network

    def _require_own(self, lora: Lora) -> None:
        for adapter in scales_of(lora):
            if adapter not in self._adapters:
                raise ArgumentError(f"{adapter} belongs to another Model; load it again with this one's load_lora")

    def _require_generation(self, call: str) -> None:
        if not self._generates:
            raise UnsupportedError(f"this {self.architecture} model cannot {call}: call embed, or rerank if it scores")

    def _encode(self, prompt: str) -> list[int]:
        # Some tokenizers would turn no text into a lone BOS, and others into nothing. It is an error for all alike.
        if not prompt:
            return []
        if self._has_encoder or not self._generates:  # An encoder expects the closing token too.
            return self.tokenizer.encode(prompt, add_special=True, parse_special=True)
        return encode_prompt(self.tokenizer, prompt)


def _is_list_of(value: object, kinds: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == (3 if value.dtype.kind == "f" else 2)
    return isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], kinds)
