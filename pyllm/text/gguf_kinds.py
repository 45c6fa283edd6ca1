"""The ways in which GGUF might describe a pipeline of `tokenizers`. Whether one does is for the caller to check."""

import json
import re
from base64 import b64decode
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models

from pyllm.text import pipelines, probes, spelling
from pyllm.text.from_gguf import TokenType
from pyllm.text.vocabulary import Vocabulary

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_UNMERGED_SCORE = -1e9
# The known patterns may depart from a model's own in rare scripts, where no token spans the difference.
_MOST_OTHER_SPLITS = 2

Keys = dict[str, Any]
"""Less "tokenizer.ggml."."""


def descriptions(vocabulary: Vocabulary, architecture: str, pre: str | None) -> Iterator[Keys]:
    """The likeliest first. `pre` is the name of a pre-tokenizer, if the user has chosen one."""
    model, spell = vocabulary.pipeline.model, vocabulary.spelling
    saved = json.loads(vocabulary.pipeline.to_str())
    if isinstance(model, models.WordPiece):
        yield _wordpiece(vocabulary, saved)
    elif isinstance(model, models.Unigram) and spell is spelling.sentencepiece:
        yield from _unigram(vocabulary, saved)
    elif isinstance(model, models.WordLevel) and spell is spelling.byte_level:
        yield _rwkv(vocabulary)
    elif isinstance(model, models.BPE) and spell is spelling.sentencepiece and pre is None:
        by_merges = _merges(vocabulary, saved) | {"model": "gemma4"}
        by_scores = _scores(vocabulary, saved)
        yield from (by_merges, by_scores) if architecture == "gemma4" else (by_scores, by_merges)
    elif isinstance(model, models.BPE):
        keys = _merges(vocabulary, saved)
        names = [pre] if pre is not None else _pre_tokenizers(vocabulary, saved, keys, architecture)
        yield from (keys | {"pre": name} for name in names)


def _types(vocabulary: Vocabulary, *, marks_unknown: bool = False) -> list[int]:
    is_sentencepiece = vocabulary.spelling is spelling.sentencepiece
    types: list[int] = [
        TokenType.BYTE if is_sentencepiece and _BYTE_TOKEN.fullmatch(piece) else TokenType.NORMAL
        for piece in vocabulary.pieces
    ]
    for token_id, token in vocabulary.added.items():
        # llama.cpp would print the marks in Gemma's runs of spaces, were they added tokens. Merges reach them too.
        is_spaces = is_sentencepiece and not token.content.strip(spelling.SPACE_MARK)
        if token.special or not is_spaces:
            types[token_id] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    if marks_unknown and "unk" in vocabulary.roles:
        types[vocabulary.roles["unk"]] = TokenType.UNKNOWN
    return types


def _normalizers(saved: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The settings of each step, by its type."""
    pending, steps = [saved["normalizer"]] if saved["normalizer"] else [], {}
    while pending:
        step = pending.pop()
        pending += step.get("normalizers", [])
        steps[step["type"]] = step
    return steps


def _wordpiece(vocabulary: Vocabulary, saved: dict[str, Any]) -> Keys:
    def marked(piece: str) -> str:
        return piece[2:] if piece.startswith("##") and piece[2:] else piece and spelling.SPACE_MARK + piece

    types, steps = _types(vocabulary), _normalizers(saved)
    bert = steps.get("BertNormalizer", {"lowercase": "Lowercase" in steps, "strip_accents": "StripAccents" in steps})
    pairs = zip(vocabulary.pieces, types, strict=True)
    return {
        "model": "bert",
        "tokens": [marked(piece) if kind == TokenType.NORMAL else piece for piece, kind in pairs],
        "token_type": types,
        "normalizer.lowercase": bert["lowercase"],
        "normalizer.strip_accents": bert["lowercase"] if bert["strip_accents"] is None else bert["strip_accents"],
    }


def _unigram(vocabulary: Vocabulary, saved: dict[str, Any]) -> Iterator[Keys]:
    types, scores = _types(vocabulary, marks_unknown=True), [0.0] * len(vocabulary.pieces)
    for token_id, (_, score) in enumerate(saved["model"]["vocab"]):
        if score > pipelines.AVOIDED_SCORE:
            scores[token_id] = score
        elif types[token_id] == TokenType.NORMAL:
            types[token_id] = TokenType.UNUSED
    keys: Keys = {"model": "t5", "tokens": list(vocabulary.pieces), "token_type": types, "scores": scores}
    if character_map := _normalizers(saved).get("Precompiled", {}).get("precompiled_charsmap"):
        keys["precompiled_charsmap"] = np.frombuffer(b64decode(character_map), np.uint8)
    for collapses in (True, False):
        yield keys | {"add_space_prefix": vocabulary.adds_space, "remove_extra_whitespaces": collapses}


def _rwkv(vocabulary: Vocabulary) -> Keys:
    tokens = [
        piece if token_id in vocabulary.added else repr(spelling.byte_level(piece))[2:-1]
        for token_id, piece in enumerate(vocabulary.pieces)
    ]
    return {"model": "rwkv", "tokens": tokens, "token_type": _types(vocabulary)}


def _scores(vocabulary: Vocabulary, saved: dict[str, Any]) -> Keys:
    """SentencePiece's BPE, in which a token scores better the earlier it is merged."""
    ranks = {piece: rank for rank, piece in enumerate(dict.fromkeys(map("".join, saved["model"]["merges"])), 1)}
    return {
        "model": "llama",
        "tokens": list(vocabulary.pieces),
        "token_type": _types(vocabulary, marks_unknown=True),
        "scores": [-float(ranks[piece]) if piece in ranks else _UNMERGED_SCORE for piece in vocabulary.pieces],
        "add_space_prefix": vocabulary.adds_space,
    }


def _merges(vocabulary: Vocabulary, saved: dict[str, Any]) -> Keys:
    keys = {"model": "gpt2", "tokens": list(vocabulary.pieces), "token_type": _types(vocabulary)}
    keys |= {"merges": list(map(" ".join, saved["model"]["merges"]))}
    steps = _normalizers(saved)
    return keys | {f"normalizer.{step.lower()}": True for step in ("NFC", "Lowercase") if step in steps}


def _pre_tokenizers(vocabulary: Vocabulary, saved: dict[str, Any], keys: Keys, architecture: str) -> list[str]:
    """The names that split texts into the same words, the best first, and one for each behaviour."""
    expected, known = _words(vocabulary.pipeline), pipelines.known_pre_tokenizers()
    misses: dict[tuple[object, ...], int] = {}
    ranked = []
    for name, pre in known.items():
        if pre.characters == (vocabulary.spelling is spelling.byte_level):
            continue
        rules = (pre.split, pre.replace, pre.lowercase, pre.drop_blanks)
        if rules not in misses:
            lowercase = pre.lowercase or "normalizer.lowercase" in keys
            found = _words(
                pipelines.merge_pipeline({}, [], replace(pre, nfc="normalizer.nfc" in keys, lowercase=lowercase))
            )
            misses[rules] = sum(ours != theirs for ours, theirs in zip(found, expected, strict=True))
        merges_differently = pre.whole_words != saved["model"]["ignore_merges"]
        is_family_name = name in (architecture, f"{architecture}-2", architecture.removesuffix("moe"))
        rank = (misses[rules], pre.is_recent, not is_family_name, merges_differently, not pre.is_preferred)
        if misses[rules] <= _MOST_OTHER_SPLITS:
            ranked.append((rank, name, (rules, pre.whole_words)))
    best: dict[object, str] = {}
    for _, name, behaviour in sorted(ranked, key=lambda entry: entry[0]):
        best.setdefault(behaviour, name)
    return list(best.values())


def _words(pipeline: Tokenizer) -> list[Sequence[str]]:
    normalizer, splitter = pipeline.normalizer, pipeline.pre_tokenizer
    texts = [normalizer.normalize_str(text) if normalizer else text for text in probes.TEXTS]
    return [[word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text] for text in texts]
