"""Reads a vocabulary from the tokenizer.json of Hugging Face's `tokenizers` library."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models

from pyllm.errors import UnsupportedError
from pyllm.formats import read_text
from pyllm.text import pipelines, spelling
from pyllm.text.vocabulary import FIRST_TEXT, SECOND_TEXT, Vocabulary


def read_tokenizer_json(path: Path) -> Vocabulary:
    """The vocabulary that the file describes, with the tokens that it puts around a text and a pair of texts."""
    pipeline, unknown = _load(read_text(path))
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
    content = json.loads(source) if '"unk_id"' in source else None  # Parsing twice is slow, and only Unigram needs it.
    if content is None or "unk_id" not in content["model"]:
        pipeline = Tokenizer.from_str(source)
        unknown = getattr(pipeline.model, "unk_token", None)
        return pipeline, pipeline.token_to_id(unknown) if unknown else None
    # Here control tokens have the best score, so text would reach them. In SentencePiece it cannot.
    controls = {token["content"] for token in content.get("added_tokens", []) if token["special"]}
    for entry in content["model"]["vocab"]:
        if entry[0] in controls:
            entry[1] = pipelines.AVOIDED_SCORE
    return Tokenizer.from_str(json.dumps(content)), content["model"]["unk_id"]


def _steps(component: Any) -> Iterator[dict[str, Any]]:
    """The settings of a pipeline component, or of each of its parts if it is a sequence."""
    pending = [json.loads(component.__getstate__())] if component is not None else []
    while pending:
        step = pending.pop()
        pending += step.get("decoders", []) + step.get("pretokenizers", [])
        yield step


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
