"""`Model.embed` and `Model.rerank`."""

import dataclasses
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pyllm import arguments
from pyllm._graph import WHOLE_SEQUENCE
from pyllm.arguments import TokensOrEmbeddings
from pyllm.engine.adapter import Lora, parse_mix
from pyllm.engine.forks import mend_after_forks
from pyllm.engine.network import Entry, Network
from pyllm.engine.options import CacheType, ContextSettings
from pyllm.engine.pooler import Pooler
from pyllm.engine.runner import Runner
from pyllm.engine.texts import TextEncoder
from pyllm.errors import ArgumentError, ModelWarning, OutOfMemoryError, StateError, UnsupportedError
from pyllm.formats import F32
from pyllm.nn import Decoder
from pyllm.text import Tokenizer

Texts: TypeAlias = str | Sequence[str | TokensOrEmbeddings]


class Embedder:
    """Checks a call's arguments and gives its texts to a model's pooler, which the first call creates."""

    def __init__(
        self, network: Network, tokenizer: Tokenizer | None, backend_name: str, options: Mapping[str, Any]
    ) -> None:
        self._network: Network | None = network
        self._encoder = TextEncoder(network, tokenizer, options.get("n_ctx"))
        self._backend_name, self._options = backend_name, options
        self._pooler: Pooler | None = None
        self._sees_ahead = False
        self._lock = threading.RLock()  # A signal's handler may call `close` in a thread that holds it.
        mend_after_forks(self)

    def embed(
        self, texts: Texts, *, normalize: bool, pooling: str | None, truncate: bool, lora: Lora
    ) -> NDArray[np.float32] | list[NDArray[np.float32]]:
        finish = _normalized if arguments.flag("normalize", normalize) else lambda rows: rows
        network, pooler = self._open()
        pooling = self._pooling(network, pooling)
        is_lone = _is_one_text(texts)
        items = [texts] if is_lone else _listed("texts", texts)
        encoded = self._encoder.encode(items, truncate=arguments.flag("truncate", truncate))
        head = network.head
        groups = map(finish, pooler.run(encoded, pooling, head.project if head.projections else None, parse_mix(lora)))
        if pooling == "none":
            ends = np.cumsum([0, *(len(text.tokens) for text in encoded)])
            rows = np.split(_gathered(groups, ends[-1], head.size), ends)[1:-1]
            return rows[0] if is_lone else rows
        embeddings = _gathered(groups, len(encoded), head.size)
        return embeddings[0] if is_lone else embeddings

    def rerank(self, query: str, documents: Sequence[str], *, truncate: bool, lora: Lora) -> NDArray[np.float32]:
        network, pooler = self._open()
        classifier = network.head.classifier
        if classifier is None:
            raise UnsupportedError("the model has no scoring head, so it cannot rerank: compare embeddings instead")
        if classifier.label_count > 2:
            raise UnsupportedError(f"the model chooses among {classifier.label_count} labels, so it has no one score")
        # A decoder's head reads the last token, also if its tokens see ahead.
        reads_first = self._sees_ahead and not isinstance(network.architecture, Decoder)
        if reads_first and not classifier.pooler:
            message = (
                "the scoring head lacks its first layer, 'cls.weight', which llama.cpp's converter drops from BERT; "
                "for the scores that the model was trained to give, load its Hugging Face folder"
            )
            warnings.warn(message, ModelWarning, stacklevel=3)
        truncate = arguments.flag("truncate", truncate)
        encoded = self._encoder.encode_pairs(query, _listed("documents", documents), truncate=truncate)
        groups = pooler.run(encoded, "first" if reads_first else "last", classifier.score, parse_mix(lora))
        return _gathered(groups, len(encoded), 1).ravel()

    def measure(self, texts: Sequence[Any], query: str | None = None, *, truncate: bool) -> list[int]:
        """The tokens that each text has for `embed`, or with a query for `rerank`."""
        if query is None:
            return [len(text.tokens) for text in self._encoder.encode(texts, truncate=truncate)]
        return [len(text.tokens) for text in self._encoder.encode_pairs(query, texts, truncate=truncate)]

    def close(self) -> None:
        """Calls that have begun run to their end."""
        with self._lock:
            self._network = self._pooler = None

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        if self._pooler and self._pooler.is_busy:
            self._pooler = None

    def _open(self) -> tuple[Network, Pooler]:
        with self._lock:
            if (network := self._network) is not None:
                pooler = self._pooler = self._pooler or self._make_pooler(network)
            if network is None or self._network is None:  # Perhaps only since that was made.
                self.close()
                raise StateError("the model is closed")
            return network, pooler

    def _make_pooler(self, network: Network) -> Pooler:
        settings = ContextSettings.parse(self._options, network.config.context_length)
        self._sees_ahead = network.trace(settings, Entry(logits=False)).batch.graph.block == WHOLE_SEQUENCE
        if self._sees_ahead and "kv_type" not in self._options:
            # Nothing is kept beyond one step.
            settings = dataclasses.replace(settings, kv_type=CacheType(F32, F32))
        return Pooler(Runner.of(network, self._backend_name, settings, logits=False), self._backend_name)

    def _pooling(self, network: Network, given: str | None) -> str:
        if given is not None:
            return arguments.choice("pooling", given, ["none", "mean", "first", "last"])
        if network.head.pooling == "rank":
            raise UnsupportedError("the model scores pairs of texts: rerank with it, or name a pooling")
        usual = network.architecture.pooling or ("mean" if self._sees_ahead else "last")
        return network.head.pooling or usual


def _is_one_text(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return arguments.is_embeddings(value) or (value.ndim == 1 and value.size > 0 and value.dtype.kind in "iu")
    if isinstance(value, list | tuple):
        return len(value) > 0 and isinstance(value[0], int | np.integer)
    return isinstance(value, str)


def _listed(name: str, items: Any) -> list[Any]:
    if isinstance(items, str | bytes | Mapping | Set) or not np.iterable(items):
        raise ArgumentError(f"{name} must be a list, not {type(items).__name__}")
    return list(items)


def _gathered(groups: Iterable[NDArray[np.float32]], count: int, size: int) -> NDArray[np.float32]:
    try:
        results, done = np.empty((count, size), np.float32), 0
    except MemoryError:
        raise OutOfMemoryError(f"no memory for {count:,} embeddings of size {size:,}") from None
    for rows in groups:
        results[done : done + len(rows)] = rows
        done += len(rows)
    return results


def _normalized(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    """A row of zeros stays as it is."""
    lengths = np.sqrt(np.square(rows, dtype=np.float64).sum(axis=1, keepdims=True))
    rows /= np.where(lengths > 0, lengths, 1)
    return rows
