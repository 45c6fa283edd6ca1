"""Reads a vocabulary from GGUF metadata."""

import re
import warnings
from collections.abc import Mapping, Sequence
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
_ESCAPE = re.compile(rb"\\(?:x([0-9A-Fa-f]{2})|(.))", re.DOTALL)  # As in Python's literals of bytes.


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
    vocabulary.segment_count = metadata.integer("tokenizer.ggml.token_type_count", vocabulary.segment_count)
    _restore_stripping(vocabulary, metadata)
    return vocabulary


def sentencepiece_vocabulary(
    pieces: Sequence[str],
    types: Sequence[int],
    scores: Sequence[float],
    *,
    unigram: bool,
    add_space: bool,
    collapse_spaces: bool = False,
    character_map: bytes = b"",
) -> Vocabulary:
    """A vocabulary for one of SentencePiece's two algorithms. Of the roles, it knows only the unknown token."""
    ids = pipelines.index_pieces(pieces)
    unscored = {TokenType.UNKNOWN, TokenType.CONTROL, TokenType.BYTE, *[TokenType.UNUSED] * unigram}
    scored = {piece: scores[token_id] for piece, token_id in ids.items() if types[token_id] not in unscored}
    unknown = types.index(TokenType.UNKNOWN) if TokenType.UNKNOWN in types else 0
    if unigram:
        pipeline = pipelines.unigram_pipeline(ids, scored, pieces[unknown], TokenType.BYTE in types)
    else:
        pipeline = pipelines.score_pipeline(ids, scored, pieces[unknown])
    pipeline.normalizer = pipelines.sentencepiece_normalizer(
        add_space=add_space, collapse_spaces=collapse_spaces, character_map=character_map
    )
    added = _added_tokens(ids, types)
    return Vocabulary(pipeline, pieces, spelling.sentencepiece, add_space, added, roles={"unk": unknown})


def _read_sentencepiece(metadata: Metadata, pieces: Sequence[str], types: Sequence[int]) -> Vocabulary:
    scores = _per_token(metadata, "tokenizer.ggml.scores", len(pieces), 0.0)
    add_space = metadata.flag("tokenizer.ggml.add_space_prefix", True)
    vocabulary = sentencepiece_vocabulary(pieces, types, scores, unigram=False, add_space=add_space)
    vocabulary.roles |= _roles_within(pieces, {"bos": 1, "eos": 2})
    vocabulary.prefix = vocabulary.ids_of("bos")
    return vocabulary


def _read_unigram(metadata: Metadata, pieces: Sequence[str], types: Sequence[int]) -> Vocabulary:
    character_map = metadata.array("tokenizer.ggml.precompiled_charsmap", None)
    collapse_spaces = metadata.flag("tokenizer.ggml.remove_extra_whitespaces", False)
    if TokenType.UNKNOWN not in types:
        unknown = _token_id(metadata, "unknown", pieces, "<unk>", 2)
        types = [*types[:unknown], TokenType.UNKNOWN, *types[unknown + 1 :]]
    vocabulary = sentencepiece_vocabulary(
        pieces,
        types,
        _per_token(metadata, "tokenizer.ggml.scores", len(pieces), 0.0),
        unigram=True,
        # Files rely on the second key implying the first, as it does in llama.cpp.
        add_space=metadata.flag("tokenizer.ggml.add_space_prefix", False) or collapse_spaces,
        collapse_spaces=collapse_spaces,
        character_map=b"" if character_map is None else character_map.astype("uint8").tobytes(),
    )
    vocabulary.roles |= _roles_within(pieces, {"pad": 0, "eos": 1})
    vocabulary.suffix = vocabulary.ids_of("eos")
    return vocabulary


def _read_wordpiece(metadata: Metadata, pieces: Sequence[str], types: Sequence[int]) -> Vocabulary:
    roles = {
        "bos": _token_id(metadata, "bos" if "tokenizer.ggml.bos_token_id" in metadata else "cls", pieces, "[CLS]", 101),
        "sep": _token_id(metadata, "seperator", pieces, "[SEP]", 102),
        "unk": _token_id(metadata, "unknown", pieces, "[UNK]", 100),
    }
    types = [TokenType.CONTROL if token_id in roles.values() else kind for token_id, kind in enumerate(types)]
    pieces = [_as_wordpiece(piece, kind) for piece, kind in zip(pieces, types, strict=True)]
    # Older files do not say whether the model is cased, but its tokens do.
    is_cased = sum(len(piece) > 2 and piece.istitle() for piece in pieces) > len(pieces) / 20
    ids = pipelines.index_pieces(pieces)
    pipeline = pipelines.wordpiece_pipeline(
        ids,
        pieces[roles["unk"]],
        lowercase=metadata.flag("tokenizer.ggml.normalizer.lowercase", not is_cased),
        strip_accents=metadata.flag("tokenizer.ggml.normalizer.strip_accents", None),
    )
    added = _added_tokens(ids, types)
    added |= {token_id: AddedToken(token.content) for token_id, token in added.items() if not token.special}
    return Vocabulary(
        pipeline,
        pieces,
        spelling.wordpiece,
        adds_space=True,
        added=added,
        roles=roles,
        prefix=[roles["bos"]],
        suffix=[roles["sep"]],
        fixed_frame=True,
        doubles_separator=False,
        segment_count=2,
    )


def _as_wordpiece(piece: str, kind: int) -> str:
    """GGUF marks the tokens that start a word, where BERT marks the others."""
    if len(piece) > 1 and piece.startswith(spelling.SPACE_MARK):
        return piece[1:]
    return "##" + piece if kind == TokenType.NORMAL else piece


def _read_rwkv(metadata: Metadata, pieces: Sequence[str], types: Sequence[int]) -> Vocabulary:
    ordinary = {
        token_id: spelling.to_byte_level(_ESCAPE.sub(_unescape, spelling.literal(piece)))
        for token_id, piece in enumerate(pieces)
        if types[token_id] in (TokenType.NORMAL, TokenType.BYTE)
    }
    pieces = [ordinary.get(token_id, piece) for token_id, piece in enumerate(pieces)]
    ids = pipelines.index_pieces(pieces)
    pipeline = pipelines.longest_match_pipeline(ids, ordinary.values(), _unknown_piece(metadata, pieces))
    roles = {"bos": 0, "eos": 0} if types[0] == TokenType.CONTROL else {}  # Older files leave these out.
    return Vocabulary(pipeline, pieces, spelling.byte_level, added=_added_tokens(ids, types), roles=roles)


def _unescape(escape: re.Match[bytes]) -> bytes:
    digits, letter = escape.groups()
    return bytes([int(digits, 16)]) if digits else {b"n": b"\n", b"r": b"\r", b"t": b"\t"}.get(letter, letter)


def _read_gemma4(metadata: Metadata, pieces: Sequence[str], types: Sequence[int]) -> Vocabulary:
    vocabulary = _bpe_vocabulary(metadata, pieces, types, "gemma4")
    vocabulary.fixed_frame = True  # The first files say wrongly that the model wants no BOS.
    return vocabulary


def _read_bpe(metadata: Metadata, pieces: Sequence[str], types: Sequence[int]) -> Vocabulary:
    name = metadata.string("tokenizer.ggml.pre", "")
    if not name:
        message = f"the file names no pre-tokenizer, so text may be split unlike in training; {_HOW_TO_OVERRIDE}"
        warnings.warn(message, ModelWarning, stacklevel=2)
    return _bpe_vocabulary(metadata, pieces, types, name or "default")


def _bpe_vocabulary(metadata: Metadata, pieces: Sequence[str], types: Sequence[int], name: str) -> Vocabulary:
    pre = pipelines.known_pre_tokenizers().get(name)
    if pre is None:
        raise UnsupportedError(f"the pre-tokenizer type {name!r} is unknown; {_HOW_TO_OVERRIDE}")
    pre = replace(
        pre,
        nfc=metadata.flag("tokenizer.ggml.normalizer.nfc", False),
        lowercase=metadata.flag("tokenizer.ggml.normalizer.lowercase", pre.lowercase),
    )

    ids = pipelines.index_pieces(pieces)
    if name == "kimi-k2" and "tokenizer.ggml.merges" not in metadata:
        ranks = {piece: token_id for piece, token_id in ids.items() if types[token_id] == TokenType.NORMAL}
        pipeline = pipelines.rank_pipeline(ids, ranks, pre.split)
    else:
        merges = metadata.strings("tokenizer.ggml.merges")
        pipeline = pipelines.merge_pipeline(ids, merges, pre, _unknown_piece(metadata, pieces))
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


_READERS = {
    "llama": _read_sentencepiece,
    "gpt2": _read_bpe,
    "whitespace": _read_bpe,
    "gemma4": _read_gemma4,
    "bert": _read_wordpiece,
    "t5": _read_unigram,
    "rwkv": _read_rwkv,
}


def _token_id(metadata: Metadata, role: str, pieces: Sequence[str], usual_piece: str, usual_id: int) -> int:
    """The id of a token that the vocabulary cannot work without."""
    key = f"tokenizer.ggml.{role}_token_id"
    token_id = metadata.integer(key, pieces.index(usual_piece) if usual_piece in pieces else usual_id)
    if not 0 <= token_id < len(pieces):
        raise metadata.invalid(key, f"the id of one of the {len(pieces)} tokens")
    return token_id


def _roles_within(pieces: Sequence[str], roles: Mapping[str, int]) -> dict[str, int]:
    return {role: token_id for role, token_id in roles.items() if token_id < len(pieces)}


def _unknown_piece(metadata: Metadata, pieces: Sequence[str]) -> str | None:
    unknown = metadata.integer("tokenizer.ggml.unknown_token_id", -1)
    return pieces[unknown] if 0 <= unknown < len(pieces) else None


def _per_token(metadata: Metadata, key: str, count: int, default: float) -> list[Any]:
    if key not in metadata:
        return [default] * count
    if len(array := metadata.array(key)) != count:
        raise ModelFileError(f"{key} has {len(array)} entries for {count} tokens")
    values: list[Any] = array.tolist()
    return values


def _added_tokens(ids: dict[str, int], types: Sequence[int]) -> dict[int, AddedToken]:
    matched_whole = {TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED}
    return {
        token_id: AddedToken(piece, special=types[token_id] != TokenType.USER_DEFINED, normalized=False)
        for piece, token_id in ids.items()
        if types[token_id] in matched_whole and piece
    }


def _restore_stripping(vocabulary: Vocabulary, metadata: Metadata) -> None:
    """RoBERTa's mask swallows the blanks before it, and Phi-3's added tokens those after. GGUF has no key for that."""
    if vocabulary.spelling is spelling.byte_level and "tokenizer.ggml.seperator_token_id" in metadata:
        for token_id, token in vocabulary.added.items():
            if token.content == "<mask>":
                vocabulary.added[token_id] = AddedToken("<mask>", special=True, normalized=False, lstrip=True)
    # The name may be any that a fine-tune was given. Phi-3's architecture has no other SentencePiece vocabulary.
    names = " ".join(metadata.string(f"general.{key}", "") for key in ("architecture", "name", "basename"))
    if vocabulary.spelling is spelling.sentencepiece and re.search(r"(?<![a-z])phi[-_ ]?3", names.lower()):
        for token_id, token in vocabulary.added.items():
            if token.content not in ("<unk>", "<s>", "<|endoftext|>"):
                vocabulary.added[token_id] = AddedToken(
                    token.content, special=token.special, normalized=False, rstrip=True
                )
