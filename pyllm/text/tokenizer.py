"""The public tokenizer."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyllm.arguments import check_text
from pyllm.errors import ArgumentError, ModelFileError
from pyllm.formats.files import quoted
from pyllm.text import spelling
from pyllm.text.vocabulary import Vocabulary, blaming

if TYPE_CHECKING:
    from pyllm.formats import Metadata

_LONER = "\N{SNOWMAN}"


class Tokenizer:
    """Converts between text and a model's token ids. Any number of threads may share one.

    Get one from `Tokenizer.load` or `model.tokenizer`.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        from pyllm.text.encoder import Encoder

        self._vocabulary = vocabulary
        self._encoder = Encoder(vocabulary)
        self._end_ids = frozenset(vocabulary.end_ids)
        self._control_ids = frozenset(vocabulary.controls.values())
        self._hidden_ids = vocabulary.hidden_ids()
        self._bytes: dict[int, bytes] = {}  # Filled on demand: spelling out a whole vocabulary would delay the start.

    @classmethod
    def load(cls, source: str | os.PathLike[str], *, overrides: Mapping[str, Any] | None = None) -> Tokenizer:
        """Load the tokenizer of a GGUF file, a Hugging Face folder or a hub name, without the model's weights.

        `overrides` replaces metadata values by their GGUF keys, such as `{"tokenizer.ggml.pre": "llama-bpe"}`.
        """
        from pyllm import formats

        path = formats.resolve(source, weights=False)
        metadata = formats.Metadata({}) if path.is_dir() else formats.open_gguf(path, tensors=False).metadata
        metadata = metadata.overridden(overrides or {})
        tokenizer = load_tokenizer(path, metadata)
        if tokenizer is None:
            raise ModelFileError(f"{path} has no vocabulary, so its model works on token ids only")
        if unused := metadata.unused_overrides():
            raise ArgumentError(f"overriding {', '.join(unused)} would have no effect on this tokenizer")
        return tokenizer

    @property
    def vocab_size(self) -> int:
        """The number of tokens. A model may have more rows of logits than this, as padding."""
        return len(self._vocabulary.pieces)

    @property
    def bos_id(self) -> int | None:
        """The beginning-of-sequence token, if there is one. Not every model that has one wants it added."""
        return self._vocabulary.roles.get("bos")

    @property
    def eos_id(self) -> int | None:
        """The end-of-sequence token, if there is one."""
        return self._vocabulary.roles.get("eos")

    @property
    def end_ids(self) -> frozenset[int]:
        """Every token with which the model ends its turn."""
        return self._end_ids

    @property
    def chat_template(self) -> str | None:
        """The Jinja source of the model's default chat template, if it has one."""
        return self._vocabulary.templates.get("default")

    def encode(self, text: str, add_special: bool = False, parse_special: bool = False) -> list[int]:
        """The token ids of a text.

        `add_special` adds the tokens that the model wants around a text, such as BOS, but never a second BOS.
        `parse_special` turns control strings such as `<|im_end|>` into their tokens; otherwise they are text.
        """
        check_text(text, "the text")
        ids = self._encoder.encode(text, parse_special=parse_special)
        return self._with_prefix(ids) + self._vocabulary.suffix if add_special else ids

    def decode(self, ids: Iterable[int], *, show_special: bool = False) -> str:
        """The text of some token ids, without control tokens unless `show_special`. Invalid UTF-8 becomes U+FFFD."""
        if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
            raise ArgumentError(f"decode takes a sequence of token ids, not {type(ids).__name__}")
        hidden = () if show_special else self._hidden_ids
        data = b"".join([self._spell(token_id) for token_id in map(self._checked, ids) if token_id not in hidden])
        return data.removeprefix(b" " if self._vocabulary.adds_space else b"").decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """The bytes that a token adds to the text: perhaps part of a character, and none for a control token."""
        token_id = self._checked(token_id)
        return b"" if token_id in self._hidden_ids else self._spell(token_id)

    def piece(self, token_id: int) -> str:
        """A token for display: its text or a control token's name, with `\\xNN` for parts of characters."""
        return self._spell(self._checked(token_id)).decode(errors="backslashreplace")

    def __repr__(self) -> str:
        return f"<Tokenizer of {self.vocab_size} tokens>"

    def _checked(self, token_id: int) -> int:
        try:
            token_id = operator.index(token_id)
        except TypeError:
            raise ArgumentError(f"a token id must be an integer, not {type(token_id).__name__}") from None
        if not 0 <= token_id < len(self._vocabulary.pieces):
            raise ArgumentError(f"token id {token_id} is outside the vocabulary of {self.vocab_size} tokens")
        return token_id

    def _spell(self, token_id: int) -> bytes:
        data = self._bytes.get(token_id)
        if data is None:
            spell = self._vocabulary.spelling
            if token_id in self._control_ids or (spell is spelling.byte_level and token_id in self._vocabulary.added):
                spell = spelling.literal
            data = self._bytes[token_id] = spell(self._vocabulary.pieces[token_id])
        return data

    def _with_prefix(self, ids: list[int]) -> list[int]:
        prefix = self._vocabulary.prefix
        first = next((token_id for token_id in ids if not self._spell(token_id).isspace()), None)
        return ids if prefix[:1] == [first] else prefix + ids


def load_tokenizer(path: Path, metadata: Metadata) -> Tokenizer | None:
    """The tokenizer of a GGUF file or a Hugging Face folder, or None if the model has no vocabulary.

    `metadata` is the model's, with overrides applied. For a folder it can only set roles, framing and templates.
    """
    if path.is_dir():
        from pyllm.text.from_folder import read_folder_vocabulary

        vocabulary = read_folder_vocabulary(path)
    else:
        from pyllm.text.from_gguf import read_gguf_vocabulary

        vocabulary = read_gguf_vocabulary(metadata)
    if vocabulary is None:
        return None
    with blaming(f"the vocabulary of {quoted(path)}"):
        vocabulary.configure(metadata)
        return Tokenizer(vocabulary)


def encode_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of a prompt to be continued: control strings parsed, one BOS if the model wants one, and no EOS."""
    check_text(text, "the prompt")
    return tokenizer._with_prefix(tokenizer._encoder.encode(text, parse_special=True))


def encode_continuation(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of a text that follows others, so without the space that some vocabularies put at the start."""
    if not tokenizer._vocabulary.adds_space:
        return tokenizer.encode(text)
    # The space goes to a character that merges with nothing, and then away with it.
    lead, ids = tokenizer.encode(_LONER), tokenizer.encode(_LONER + text)
    return ids[len(lead) :] if ids[: len(lead)] == lead else tokenizer.encode(text)


def starts_text(tokenizer: Tokenizer, before: Sequence[int]) -> bool:
    """Whether what follows some tokens is where encoding puts its space: at the start, or after a control token."""
    return len(before) == 0 or before[-1] in tokenizer._control_ids
