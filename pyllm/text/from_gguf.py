"""Reads a vocabulary from GGUF metadata."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any

from tokenizers import AddedToken, pre_tokenizers

from pyllm.errors import ModelFileError, ModelWarning, UnsupportedError
from pyllm.formats import Metadata
from pyllm.text import pipelines, spelling
from pyllm.text.vocabulary import Vocabulary, blaming

_HOW_TO_OVERRIDE = (
    'name the one that the model uses with overrides={"tokenizer.ggml.pre": "llama-bpe"} '
    "or --override-kv tokenizer.ggml.pre=llama-bpe"
)


class TokenType(IntEnum):
    """The values of `tokenizer.ggml.token_type`, which are SentencePiece's."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def read_gguf_vocabulary(metadata: Metadata) -> Vocabulary | None:
    """The vocabulary that the metadata describes, or None if the model has none."""
    kind = metadata.string("tokenizer.ggml.model", "none")
    if kind in ("none", "no_vocab"):
        return None
    if kind not in _READERS:
        raise UnsupportedError(
            f"the vocabulary kind {kind!r} (tokenizer.ggml.model) is not supported; these are: {', '.join(_READERS)}"
        )
    pieces = metadata.strings("tokenizer.ggml.tokens")
    if not pieces:
        raise ModelFileError("tokenizer.ggml.tokens is empty")
    types = _per_token(metadata, "tokenizer.ggml.token_type", len(pieces), TokenType.NORMAL)
    with blaming("the vocabulary in the GGUF metadata"):
        vocabulary = _READERS[kind](metadata, pieces, types)
    _restore_stripping(vocabulary, metadata)
    return vocabulary


def sentencepiece_vocabulary(
    pieces: Sequence[str], types: Sequence[int], scores: Sequence[float], add_space: bool
) -> Vocabulary:
    """A SentencePiece BPE vocabulary, with that library's usual roles until the file says otherwise."""
    ids = pipelines.index_pieces(pieces)
    unmergeable = {TokenType.UNKNOWN, TokenType.CONTROL, TokenType.BYTE}
    mergeable = {piece: scores[token_id] for piece, token_id in ids.items() if types[token_id] not in unmergeable}
    unknown = types.index(TokenType.UNKNOWN) if TokenType.UNKNOWN in types else 0
    roles = {role: token_id for role, token_id in [("unk", unknown), ("bos", 1), ("eos", 2)] if token_id < len(pieces)}
    return Vocabulary(
        pipelines.score_pipeline(ids, mergeable, pieces[unknown], add_space),
        pieces,
        spelling.sentencepiece,
        adds_space=add_space,
        added=_added_tokens(ids, types),
        roles=roles,
        prefix=[1],
    )


def _read_sentencepiece(metadata: Metadata, pieces: Sequence[str], types: Sequence[int]) -> Vocabulary:
    scores = _per_token(metadata, "tokenizer.ggml.scores", len(pieces), 0.0)
    return sentencepiece_vocabulary(pieces, types, scores, metadata.flag("tokenizer.ggml.add_space_prefix", True))


def _read_bpe(metadata: Metadata, pieces: Sequence[str], types: Sequence[int]) -> Vocabulary:
    name = metadata.string("tokenizer.ggml.pre", "")
    if not name:
        message = f"the file names no pre-tokenizer, so text may be split unlike in training; {_HOW_TO_OVERRIDE}"
        warnings.warn(message, ModelWarning, stacklevel=2)
    pre = pipelines.known_pre_tokenizers().get(name or "default")
    if pre is None:
        raise UnsupportedError(f"the pre-tokenizer type {name!r} is unknown; {_HOW_TO_OVERRIDE}")
    pre = replace(
        pre,
        nfc=metadata.flag("tokenizer.ggml.normalizer.nfc", False),
        lowercase=metadata.flag("tokenizer.ggml.normalizer.lowercase", pre.lowercase),
    )

    ids = pipelines.index_pieces(pieces)
    unknown = metadata.integer("tokenizer.ggml.unknown_token_id", -1)
    merges = metadata.strings("tokenizer.ggml.merges")
    pipeline = pipelines.merge_pipeline(ids, merges, pre, pieces[unknown] if 0 <= unknown < len(pieces) else None)
    adds_space = pre.characters and metadata.string("tokenizer.ggml.metaspace.prepend_scheme", "never") == "first"
    if adds_space:
        first_space = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        pipeline.pre_tokenizer = pre_tokenizers.Sequence([first_space, pipeline.pre_tokenizer])
    vocabulary = Vocabulary(
        pipeline,
        pieces,
        spelling.sentencepiece if pre.characters else spelling.byte_level,
        adds_space=adds_space,
        added=_added_tokens(ids, types),
    )
    if pre.add_bos and "tokenizer.ggml.bos_token_id" in metadata:
        vocabulary.roles["bos"] = metadata.integer("tokenizer.ggml.bos_token_id")
        vocabulary.prefix = vocabulary.ids_of("bos")
    return vocabulary


_READERS = {"llama": _read_sentencepiece, "gpt2": _read_bpe, "whitespace": _read_bpe}


def _per_token(metadata: Metadata, key: str, count: int, default: float) -> list[Any]:
    if key not in metadata:
        return [default] * count
    values: list[Any] = metadata.array(key).tolist()
    if len(values) != count:
        raise ModelFileError(f"{key} has {len(values)} entries for {count} tokens")
    return values


def _added_tokens(ids: dict[str, int], types: Sequence[int]) -> dict[int, AddedToken]:
    matched_whole = {TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED}
    return {
        token_id: AddedToken(piece, special=types[token_id] != TokenType.USER_DEFINED, normalized=False)
        for piece, token_id in ids.items()
        if types[token_id] in matched_whole and piece
    }


def _restore_stripping(vocabulary: Vocabulary, metadata: Metadata) -> None:
    """Phi-3's added tokens swallow the blanks after them. GGUF has no key for that, so the model's name must tell."""
    name = metadata.string("general.name", "").lower()
    if vocabulary.spelling is spelling.sentencepiece and ("phi-3" in name or "phi3" in name):
        for token_id, token in vocabulary.added.items():
            if token.content not in ("<unk>", "<s>", "<|endoftext|>"):
                vocabulary.added[token_id] = AddedToken(
                    token.content, special=token.special, normalized=False, rstrip=True
                )
