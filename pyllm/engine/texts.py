"""From what a caller gives `embed` and `rerank` to tokens that fit the model."""

import reprlib
from collections.abc import Iterator, Sequence

import numpy as np

from pyllm.arguments import check_text
from pyllm.engine.network import Network
from pyllm.engine.work import Input, parse_input
from pyllm.errors import ArgumentError, ContextFullError, ModelFileError, UnsupportedError
from pyllm.text import Tokenizer, encode_pairs, encode_texts

_TEMPLATE_KEY = "tokenizer.chat_template.rerank"

# Texts for each call of the tokenizer, whose results are many times larger than the ids that are kept.
_SLICE = 1024


class TextEncoder:
    """Encodes a whole list before any of it runs, so that a bad text is reported at once."""

    def __init__(self, network: Network, tokenizer: Tokenizer | None, n_ctx: int | None) -> None:
        config = network.config
        self._tokenizer = tokenizer
        self._sizes = config.vocabulary_size, network.input_width
        self._lowercase = config.keys.flag("text.lowercase", False)
        self._prompt = config.keys.string("text.prompt", "")
        self._template = network.checkpoint.metadata.string(_TEMPLATE_KEY, None)
        trained = min(config.count("text.max_length", config.context_length), config.context_length)
        self._limit = n_ctx or trained
        if "position_embd.weight" in network.weights:
            self._limit = min(self._limit, config.context_length)

    def encode(self, items: Sequence[object], *, truncate: bool) -> list[Input]:
        """Each item is a string, token ids or embeddings."""
        strings = [self._prepared(item, f"text {index}") for index, item in enumerate(items) if isinstance(item, str)]
        encoded = self._encode_strings(strings, self._limit if truncate else None)
        texts = [
            next(encoded) if isinstance(item, str) else self._parse(item, index, truncate)
            for index, item in enumerate(items)
        ]
        return self._checked(texts, "text {}")

    def encode_pairs(self, query: str, documents: Sequence[str], *, truncate: bool) -> list[Input]:
        """The query with each document."""
        query = self._prepared(query, "the query")
        documents = [self._cased(document, f"document {index}") for index, document in enumerate(documents)]
        if self._template is None:
            texts = self._joined(query, documents, self._limit if truncate else None)
        else:
            texts = self._templated(self._template, query, documents, truncate)
        return self._checked(list(texts), "document {} with the query")

    @property
    def _vocabulary(self) -> Tokenizer:
        if self._tokenizer is None:
            raise UnsupportedError("the model has no vocabulary, so it works on token ids only")
        return self._tokenizer

    def _prepared(self, text: str, name: str) -> str:
        return self._cased(self._prompt, "the model's prompt") + self._cased(text, name)

    def _cased(self, text: str, name: str) -> str:
        check_text(text, name)
        return text.lower() if self._lowercase else text

    def _encode_strings(self, strings: list[str], limit: int | None) -> Iterator[Input]:
        for start in range(0, len(strings), _SLICE):
            for ids in encode_texts(self._vocabulary, strings[start : start + _SLICE], limit=limit):
                yield Input(np.array(ids, np.int32))

    def _parse(self, item: object, index: int, truncate: bool) -> Input:
        if isinstance(item, bytes) or not isinstance(item, Sequence | np.ndarray):
            raise ArgumentError(f"text {index} must be a string or a list of token ids, not {reprlib.repr(item)}")
        try:
            tokens, extras = parse_input(item, *self._sizes)
        except ArgumentError as error:
            raise ArgumentError(f"in text {index}, {error}") from None
        kept = np.r_[: self._limit - 1, -1] if truncate and len(tokens) > self._limit else slice(None)
        return Input(tokens[kept], {name: rows[kept] for name, rows in extras.items()})

    def _joined(self, query: str, documents: Sequence[str], limit: int | None) -> Iterator[Input]:
        for start in range(0, len(documents), _SLICE):
            pairs = [(query, document) for document in documents[start : start + _SLICE]]
            for ids, segments in encode_pairs(self._vocabulary, pairs, limit=limit):
                yield Input(np.array(ids, np.int32), {"segments": np.array(segments, np.int32)})

    def _templated(self, template: str, query: str, documents: Sequence[str], truncate: bool) -> Iterator[Input]:
        """Only the template's own control strings become tokens. Truncation shortens the document."""
        if "{query}" not in template or template.count("{document}") != 1:
            raise ModelFileError(f"{_TEMPLATE_KEY!r} must have a {{query}} and one {{document}}")
        encoder = self._vocabulary._encoder
        before, after = (part.replace("{query}", encoder.shield(query)) for part in template.split("{document}"))
        opening, closing = len(encoder.encode_shielded(before)), len(encoder.encode_shielded(after))
        if truncate and opening + closing >= self._limit:
            raise ContextFullError(
                f"the query in its template has {opening + closing} tokens, and the limit is {self._limit}"
            )
        for document in documents:
            ids = encoder.encode_shielded(before + encoder.shield(document) + after)
            if truncate and len(ids) > self._limit:
                del ids[self._limit - closing : len(ids) - closing]
            yield Input(np.array(ids, np.int32))

    def _checked(self, texts: list[Input], name: str) -> list[Input]:
        for index, (tokens, _) in enumerate(texts):
            if len(tokens) == 0:
                raise ArgumentError(f"{name.format(index)} has no tokens")
            if len(tokens) > self._limit:
                raise ContextFullError(
                    f"{name.format(index)} has {len(tokens)} tokens, and the limit is {self._limit}; "
                    "shorten it, or set truncate"
                )
        return texts
