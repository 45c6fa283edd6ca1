"""Reads a vocabulary from the tokenizer.json of Hugging Face's `tokenizers` library."""

import contextlib
import json
import re
from base64 import b64decode
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models

from pyllm.errors import UnsupportedError
from pyllm.formats.files import read_json_text
from pyllm.text import growth, pipelines, spelling
from pyllm.text.split_patterns import with_linear_splits
from pyllm.text.vocabulary import FIRST_TEXT, SECOND_TEXT, Vocabulary, check_pieces

_MOST_VALUES = 1 << 24  # The largest have about two million.
_STEPS = ("normalizer", "pre_tokenizer", "post_processor")
_SETTINGS = (*_STEPS, "added_tokens")


def read_tokenizer_json(path: Path) -> Vocabulary:
    """The vocabulary that the file describes, with the tokens that it puts around a text and a pair of texts."""
    pipeline, unknown = _load(with_linear_splits(read_json_text(path, _MOST_VALUES)))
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
    # Parsing twice is slow, and only Unigram needs it. Its vocabulary is a list, and any key could be in escapes.
    may_be_unigram = re.search(r'"vocab"\s*:\s*\[', source) or re.search(r"\\u00[5-7]", source)
    content = _parsed(source) if may_be_unigram else None
    _check_settings(content or _settings(source))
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


def _settings(source: str) -> Any:
    """At least the `_SETTINGS` of a file. They usually come before the model, which is slow to parse."""
    if model := re.search(r'"model"\s*:', source):
        with contextlib.suppress(json.JSONDecodeError):
            if all(source.find(f'"{key}"', model.end()) < 0 for key in _SETTINGS):
                return _parsed(source[: model.end()] + "null}")
    return _parsed(source)


def _parsed(source: str) -> Any:
    """Each object is looked at, because the library also builds those that a repeated key replaces."""

    def checked(fields: dict[str, Any]) -> dict[str, Any]:
        if isinstance(encoded := fields.get("precompiled_charsmap"), str):
            growth.check_character_map(b64decode(encoded + "=="))
        return fields

    return json.loads(source, object_hook=checked)


def _check_settings(settings: Any) -> None:
    """The library runs the steps while it loads, so they are first built apart from any token."""
    steps = {key: settings.get(key) for key in _STEPS}
    bare = Tokenizer.from_str(json.dumps(steps | {"model": {"type": "BPE", "vocab": {}, "merges": []}}))
    growth.check_pipeline(bare)
    added = [token["content"] for token in settings.get("added_tokens", []) if token["normalized"]]
    growth.check_normalized(added, bare.normalizer)


def _spelling_of(pipeline: Tokenizer, path: Path) -> tuple[Callable[[str], bytes], bool]:
    """How tokens are spelled and whether a space is added. The file's decoder cannot stream, so it is not run."""
    steps = {step["type"]: step for step in growth.steps_of(pipeline.decoder or pipeline.pre_tokenizer)}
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
