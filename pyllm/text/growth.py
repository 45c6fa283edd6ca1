"""Bounds what a pipeline makes of a text. If `tokenizers` is refused the memory for it, it ends the process."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tokenizers import Tokenizer

_MOST_GROWTH = 10_000
_LONGEST_REPLACEMENT = 64  # In bytes. Unicode's longest has 33.
_LARGEST_FRAME = 100_000
_MOST_NORMALIZED = 1 << 22


def steps_of(component: Any) -> Iterator[dict[str, Any]]:
    """The settings of a pipeline component, then those of its parts in order."""
    pending = [json.loads(component.__getstate__())] if component is not None else []
    while pending:
        step = pending.pop()
        for key in ("decoders", "pretokenizers", "normalizers", "processors"):
            pending += reversed(step.get(key, []))
        yield step


def check_pipeline(pipeline: Tokenizer) -> None:
    """A few steps can each double a text, and a few lines can put a billion tokens around it."""
    _growth(pipeline.normalizer, pipeline.pre_tokenizer)
    size = 0
    for step in steps_of(pipeline.post_processor):
        sizes = {name: len(str(token)) for name, token in step.get("special_tokens", {}).items()}
        pieces = [*step.get("single", ()), *step.get("pair", ())]
        size += sum(sizes.get(piece.get("SpecialToken", {}).get("id"), 1) for piece in pieces)
    if size > _LARGEST_FRAME:
        raise ValueError(f"its post-processor, written out, is longer than the limit of {_LARGEST_FRAME:,} characters")


def check_normalized(texts: Sequence[str], normalizer: Any) -> None:
    """For the added tokens that are matched after normalizing. The library normalizes them as they are added."""
    if normalizer is None or not texts:
        return
    left, growth = _MOST_NORMALIZED, _growth(normalizer)
    for text in texts:
        if len(text) * growth > left:
            raise ValueError(f"its added tokens could grow beyond the limit of {_MOST_NORMALIZED:,} characters")
        left -= len(normalizer.normalize_str(text))


def check_character_map(data: bytes) -> None:
    """SentencePiece's map is the size of a trie, the trie, and replacements that each end in a NUL."""
    if not 0 < (size := int.from_bytes(data[:4], "little")) < len(data) - 4:
        raise ValueError("its precompiled_charsmap is cut short")
    if max(map(len, data[4 + size :].split(b"\0"))) > _LONGEST_REPLACEMENT:
        raise ValueError(f"its precompiled_charsmap has a replacement beyond the limit of {_LONGEST_REPLACEMENT} bytes")


def _growth(*components: Any) -> int:
    """About the most that these can multiply the length of a text by."""
    growth = 1
    for step in (step for component in components for step in steps_of(component)):
        match step:
            case {"type": "Replace", "pattern": pattern, "content": content}:
                may_match_nothing = "" in pattern.values() or re.search(
                    r"[*?{|^$]|\\[bBAzZG]", pattern.get("Regex", "")
                )
                growth *= max(len(content) + bool(may_match_nothing), 1)
            case {"type": "Prepend", "prepend": text}:
                growth += len(text)
            case {"type": "Metaspace"}:  # After a split, each character could get a space.
                growth *= 2
            case {"type": "ByteLevel" | "BertNormalizer"}:
                growth *= 4
            case {"type": "Precompiled"}:
                growth *= _LONGEST_REPLACEMENT
        if growth > _MOST_GROWTH:
            raise ValueError(f"its steps could make a text longer by more than the limit of {_MOST_GROWTH:,} times")
    return growth
