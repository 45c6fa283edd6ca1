"""Builds `tokenizers` pipelines from bare lists of tokens."""

import functools
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from pyllm.errors import ModelFileError
from pyllm.text.spelling import SPACE_MARK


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
        )
        for family in table["family"]
        for name in family["names"]
    }


def index_pieces(pieces: Sequence[str]) -> dict[str, int]:
    """The id of each piece. Duplicates and invalid UTF-8 keep their ids under names that no text can produce."""
    ids = dict(zip(pieces, range(len(pieces)), strict=True))
    if len(ids) == len(pieces) and _is_unicode("".join(pieces)):
        return ids
    ids = {}
    for token_id, piece in enumerate(pieces):
        ids[piece if piece not in ids and _is_unicode(piece) else f"\0 unreachable {token_id}"] = token_id
    return ids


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
    splitting: list[pre_tokenizers.PreTokenizer] = [pre_tokenizers.Split(Regex(rule), "isolated") for rule in pre.split]
    if pre.drop_blanks:
        splitting.append(pre_tokenizers.WhitespaceSplit())
    if not pre.characters:
        splitting.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(splitting)
    return pipeline


def score_pipeline(ids: dict[str, int], scores: Mapping[str, float], unknown: str | None, add_space: bool) -> Tokenizer:
    """SentencePiece's BPE, which joins whichever two neighbours make the token with the best score."""
    pairs = [
        (left, right)
        for piece in sorted(scores, key=scores.__getitem__, reverse=True)
        for cut in range(len(piece) - 1, 0, -1)
        if (right := piece[cut:]) in scores and (left := piece[:cut]) in scores
    ]
    pipeline = Tokenizer(models.BPE(ids, pairs, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    # Not the Metaspace pre-tokenizer: it adds no space to a text that starts with one, and SentencePiece does.
    steps: list[normalizers.Normalizer] = [normalizers.Prepend(SPACE_MARK)] if add_space else []
    pipeline.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE_MARK)])
    return pipeline


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
