"""Builds `tokenizers` pipelines from bare lists of tokens."""

import functools
import itertools
import operator
import re
import tomllib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from pyllm.errors import ModelFileError
from pyllm.text.growth import check_character_map
from pyllm.text.spelling import SPACE_MARK
from pyllm.text.split_patterns import linear
from pyllm.text.vocabulary import check_pieces

AVOIDED_SCORE = -1e4  # Below the sum of any real tokens' scores.


@dataclass(frozen=True)
class PreTokenizer:
    """One value of `tokenizer.ggml.pre`. `pre_tokenizers.toml` describes the fields; `nfc` composes accents."""

    split: tuple[str, ...]
    replace: tuple[tuple[str, str], ...]
    whole_words: bool
    add_bos: bool
    characters: bool
    lowercase: bool
    drop_blanks: bool
    nfc: bool = False
    is_preferred: bool = False
    is_recent: bool = False


@functools.cache
def known_pre_tokenizers() -> dict[str, PreTokenizer]:
    """Every pre-tokenizer type, by name."""
    table = tomllib.loads(Path(__file__).with_name("pre_tokenizers.toml").read_text(encoding="utf-8"))

    @functools.cache
    def expand(pattern: str) -> str:
        return re.sub(r"<<(\w+)>>", lambda match: expand(table["fragments"][match[1]]), pattern)

    return {
        name: PreTokenizer(
            split=tuple(map(expand, family["split"])),
            replace=tuple(map(tuple, family.get("replace", ()))),
            whole_words=name in family.get("whole_words", ()),
            add_bos=name in family.get("add_bos", ()),
            characters=family.get("characters", False),
            lowercase=family.get("lowercase", False),
            drop_blanks=family.get("drop_blanks", False),
            is_preferred=name in table["preferred"],
            is_recent=name in table["recent"],
        )
        for family in table["family"]
        for name in family["names"]
    }


def index_pieces(pieces: Sequence[str]) -> dict[str, int]:
    """The id of each piece. Duplicates and invalid UTF-8 keep their ids under names that no text can produce."""
    check_pieces(pieces)
    ids = dict(zip(pieces, range(len(pieces)), strict=True))
    if len(ids) == len(pieces) and _is_unicode("".join(pieces)):
        return ids
    ids = {}
    for token_id, piece in enumerate(pieces):
        ids[piece if piece not in ids and _is_unicode(piece) else unreachable(token_id)] = token_id
    return ids


def unreachable(token_id: int) -> str:
    """A name for a token that no text must produce."""
    return f"\0 unreachable {token_id}"


def pieces_in_order(ids: Mapping[str, int]) -> list[str]:
    """The piece of each id. An id that the numbering skips has an empty one."""
    size = max(ids.values(), default=-1) + 1
    if not 0 < size <= 2 * len(ids) + 1024 or min(ids.values()) < 0:
        raise ValueError(f"its {len(ids)} tokens are not numbered from 0 up")
    pieces = [""] * size
    for piece, token_id in ids.items():
        pieces[token_id] = piece
    return pieces


def merge_pipeline(
    ids: dict[str, int], merges: Sequence[str], pre: PreTokenizer, unknown: str | None = None
) -> Tokenizer:
    """BPE from a list of merges, each two tokens with a space between them."""
    pairs = []
    for merge in merges:
        left, _, right = merge.partition(" ")
        if left + right not in ids:
            raise ModelFileError(f"the tokenizer's merge {merge!r} makes a token that is not in its vocabulary")
        pairs.append((left, right))
    pipeline = Tokenizer(
        models.BPE(
            ids,
            pairs,
            ignore_merges=pre.whole_words,
            byte_fallback=pre.characters,
            unk_token=unknown if pre.characters else None,
        )
    )
    cleaning: list[normalizers.Normalizer] = [normalizers.NFC()] if pre.nfc else []
    cleaning += [normalizers.Lowercase()] if pre.lowercase else []
    cleaning += [normalizers.Replace(Regex(pattern), text) for pattern, text in pre.replace]
    if cleaning:
        pipeline.normalizer = normalizers.Sequence(cleaning)
    splitting: list[pre_tokenizers.PreTokenizer] = list(map(_split, pre.split))
    if pre.drop_blanks:
        splitting.append(pre_tokenizers.WhitespaceSplit())
    if not pre.characters:
        splitting.append(_to_byte_level())
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(splitting)
    return pipeline


def rank_pipeline(ids: dict[str, int], ranks: Mapping[str, int], split: Iterable[str]) -> Tokenizer:
    """tiktoken's BPE over bytes, which joins whichever two neighbours make the token with the lowest rank."""
    pipeline = Tokenizer(models.BPE(ids, _every_merge(sorted(ranks, key=ranks.__getitem__)), ignore_merges=True))
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([*map(_split, split), _to_byte_level()])
    return pipeline


def score_pipeline(ids: dict[str, int], scores: Mapping[str, float], unknown: str) -> Tokenizer:
    """SentencePiece's BPE, which joins whichever two neighbours make the token with the best score."""
    merges = _every_merge(sorted(scores, key=scores.__getitem__, reverse=True))
    return Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))


def unigram_pipeline(ids: dict[str, int], scores: Mapping[str, float], unknown: str, has_bytes: bool) -> Tokenizer:
    """SentencePiece's Unigram, which takes the split with the best sum of scores. Tokens without one are avoided."""
    entries = [(piece, scores.get(piece, AVOIDED_SCORE)) for piece in pieces_in_order(ids)]
    return Tokenizer(models.Unigram(entries, ids[unknown], has_bytes))


def sentencepiece_normalizer(
    *, add_space: bool, collapse_spaces: bool = False, character_map: bytes = b""
) -> normalizers.Normalizer:
    """What SentencePiece does to a text before either algorithm."""
    steps: list[normalizers.Normalizer] = []
    if character_map:
        check_character_map(character_map)
        steps.append(normalizers.Precompiled(character_map))
    if collapse_spaces:
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Replace(Regex(r"\A | \z"), "")]
    if add_space:
        # Not the Metaspace pre-tokenizer: it adds no space to a text that starts with one, and SentencePiece does.
        steps.append(normalizers.Prepend(SPACE_MARK))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE_MARK)])


def wordpiece_pipeline(
    ids: dict[str, int], unknown: str, *, lowercase: bool = True, strip_accents: bool | None = None
) -> Tokenizer:
    """BERT's WordPiece. By default it strips accents if it lowercases."""
    pipeline = Tokenizer(models.WordPiece(ids, unk_token=unknown))
    pipeline.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    pipeline.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return pipeline


def longest_match_pipeline(ids: dict[str, int], pieces: Collection[str], unknown: str | None = None) -> Tokenizer:
    """RWKV's rule: at each place, the longest of `pieces` that fits. They are spelled in GPT-2's byte alphabet."""
    if not any(pieces):
        raise ValueError("it has no ordinary tokens")
    pipeline = Tokenizer(models.WordLevel(ids, unk_token=unknown))
    longest = pre_tokenizers.Split(Regex(_trie_pattern(sorted(set(pieces) - {""}))), "isolated")
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([_to_byte_level(), longest])
    return pipeline


def _trie_pattern(pieces: list[str], depth: int = 0) -> str:
    """A pattern for the longest of some sorted pieces, from the end of the `depth` characters that they share."""
    if len(pieces) == 1:
        return re.escape(pieces[0][depth:])
    may_end = len(pieces[0]) == depth
    branches = itertools.groupby(pieces[may_end:], operator.itemgetter(depth))
    choices = "|".join(re.escape(letter) + _trie_pattern(list(group), depth + 1) for letter, group in branches)
    return f"(?:{choices}){'?' * may_end}"


def _every_merge(pieces: Sequence[str]) -> list[tuple[str, str]]:
    """Each way to make each piece from two others, in the order of the pieces."""
    check_pieces(pieces)
    known = set(pieces)
    return [
        (left, right)
        for piece in pieces
        for cut in range(len(piece) - 1, 0, -1)
        if (right := piece[cut:]) in known and (left := piece[:cut]) in known
    ]


def _split(pattern: str) -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Split(Regex(linear(pattern)), "isolated")


def _to_byte_level() -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
