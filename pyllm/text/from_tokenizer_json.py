"""Reads a vocabulary from the tokenizer.json of Hugging Face's `tokenizers` library."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models

from pyllm.errors import UnsupportedError
from pyllm.formats.files import read_json_text
from pyllm.text import pipelines, spelling
from pyllm.text.split_patterns import with_linear_splits
from pyllm.text.vocabulary import FIRST_TEXT, SECOND_TEXT, Vocabulary, check_pieces

_MOST_VALUES = 1 << 24  # The largest have about two million.
_MOST_GROWTH = 10_000


def read_tokenizer_json(path: Path) -> Vocabulary:
    """The vocabulary that the file describes, with the tokens that it puts around a text and a pair of texts."""
    pipeline, unknown = _load(with_linear_splits(read_json_text(path, _MOST_VALUES)))
    _check_growth(pipeline)
    # Left over from training, these would cut, pad or randomize the prompt.
    pipeline.no_truncation()
    pipeline.no_padding()
    if isinstance(pipeline.model, models.BPE):
        pipeline.model.dropout = None

    pieces = pipelines.pieces_in_order(pipeline.get_vocab())
    spell, adds_space = _spelling_of(pipeline, path)
    vocabulary = Vocabulary(pipeline, pieces, spell, adds_space, pipeline.get_added_tokens_decoder())
    if unknown is not None:
        vocabulary.roles["unk"] = unknown

    # The post-processor comes in many forms, so see what it does to texts of one token.
    probe = Tokenizer(models.WordLevel({"first": 0, "second": 1}, "first"))
    probe.post_processor = pipeline.post_processor
    single, pair = probe.encode("first"), probe.encode("first", "second")
    place = single.special_tokens_mask.index(0)
    vocabulary.prefix, vocabulary.suffix = single.ids[:place], single.ids[place + 1 :]
    vocabulary.pair = [
        (token_id if special else (FIRST_TEXT, SECOND_TEXT)[token_id], segment)
        for token_id, special, segment in zip(pair.ids, pair.special_tokens_mask, pair.type_ids, strict=True)
    ]
    if max(single.ids + [entry for entry, _ in vocabulary.pair]) >= len(pieces):
        raise ValueError("its post-processor adds a token that is not in the vocabulary")
    return vocabulary


def _load(source: str) -> tuple[Tokenizer, int | None]:
    """The pipeline and its unknown token, which many folders name nowhere else."""
    # Parsing twice is slow, and only Unigram needs it. Its vocabulary is a list, whose key could be spelled in escapes.
    may_be_unigram = re.search(r'"vocab"\s*:\s*\[', source) or re.search(r"\\u00[67]", source)
    content = json.loads(source) if may_be_unigram else None
    if content is None or not isinstance(content["model"].get("vocab"), list):
        pipeline = Tokenizer.from_str(source)
        unknown = getattr(pipeline.model, "unk_token", None)
        return pipeline, pipeline.token_to_id(unknown) if unknown else None
    # Here control tokens have the best score, so text would reach them. In SentencePiece it cannot.
    controls = {token["content"] for token in content.get("added_tokens", []) if token["special"]}
    check_pieces([entry[0] for entry in content["model"]["vocab"]])
    for entry in content["model"]["vocab"]:
        if entry[0] in controls:
            entry[1] = pipelines.AVOIDED_SCORE
    return Tokenizer.from_str(json.dumps(content)), content["model"].get("unk_id")


def _steps(component: Any) -> Iterator[dict[str, Any]]:
    """The settings of a pipeline component, or of each of its parts if it is a sequence."""
    pending = [json.loads(component.__getstate__())] if component is not None else []
    while pending:
        step = pending.pop()
        pending += step.get("decoders", []) + step.get("pretokenizers", []) + step.get("normalizers", [])
        yield step


def _check_growth(pipeline: Tokenizer) -> None:
    """A few steps that each double a text would have the library ask for all memory, and end the process."""
    growth = 1
    for step in (*_steps(pipeline.normalizer), *_steps(pipeline.pre_tokenizer)):
        match step:
            case {"type": "Replace", "pattern": pattern, "content": content}:
                may_match_nothing = "" in pattern.values() or re.search(
                    r"[*?{|^$]|\\[bBAzZG]", pattern.get("Regex", "")
                )
                growth *= max(len(content) + bool(may_match_nothing), 1)
            case {"type": "Prepend", "prepend": text}:
                growth += len(text)
            case {"type": "ByteLevel" | "BertNormalizer" | "Precompiled"}:
                growth *= 4
        if growth > _MOST_GROWTH:
            raise ValueError(f"its steps could make a text longer by more than the limit of {_MOST_GROWTH:,} times")


def _spelling_of(pipeline: Tokenizer, path: Path) -> tuple[Callable[[str], bytes], bool]:
    """How tokens are spelled and whether a space is added. The file's decoder cannot stream, so it is not run."""
    steps = {step["type"]: step for step in _steps(pipeline.decoder or pipeline.pre_tokenizer)}
    if "ByteLevel" in steps:
        return spelling.byte_level, False
    if "Metaspace" in steps:
        return spelling.sentencepiece, steps["Metaspace"]["prepend_scheme"] != "never"
    if "ByteFallback" in steps or "Replace" in steps:
        return spelling.sentencepiece, "Strip" in steps
    if "WordPiece" in steps or pipeline.decoder is None:
        return spelling.wordpiece, True
    if "Fuse" in steps:
        return spelling.literal, False
    raise UnsupportedError(f"{path} has a decoder that is not supported: {', '.join(steps)}")
