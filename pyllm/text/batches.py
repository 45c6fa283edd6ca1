"""Encodes many texts, or pairs of texts, as the input of an embedding or scoring model."""

from collections.abc import Sequence

from pyllm.arguments import check_text
from pyllm.errors import ArgumentError
from pyllm.text.tokenizer import Tokenizer
from pyllm.text.vocabulary import FIRST_TEXT, SECOND_TEXT


def encode_texts(tokenizer: Tokenizer, texts: Sequence[str], *, limit: int | None = None) -> list[list[int]]:
    """The ids of each text, between the model's special tokens. Control strings stay text.

    With `limit`, a longer text loses its end, and keeps its closing special tokens.
    """
    prefix, suffix = tokenizer._vocabulary.prefix, tokenizer._vocabulary.suffix
    room = _room(limit, len(prefix) + len(suffix))
    _check_list(texts, "texts")
    for index, text in enumerate(texts):
        check_text(text, f"text {index}")
    return [prefix + ids[:room] + suffix for ids in tokenizer._encoder.encode_batch(texts)]


def encode_pairs(
    tokenizer: Tokenizer, pairs: Sequence[tuple[str, str]], *, limit: int | None = None
) -> list[tuple[list[int], list[int]]]:
    """The ids of each pair of texts in the model's template, and each id's segment. Control strings stay text.

    With `limit`, the longer text loses its end first.
    """
    template = tokenizer._vocabulary.pair_template()
    room = _room(limit, len(template) - 2)
    _check_list(pairs, "pairs")
    for index, pair in enumerate(pairs):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ArgumentError(f"pair {index} must be two strings")
        for text in pair:
            check_text(text, f"each text of pair {index}")

    distinct = list({text: None for pair in pairs for text in pair})  # Reranking repeats its query.
    encoded = dict(zip(distinct, tokenizer._encoder.encode_batch(distinct), strict=True))
    results = []
    for first, second in pairs:
        texts = dict(zip((FIRST_TEXT, SECOND_TEXT), _fitted(encoded[first], encoded[second], room), strict=True))
        ids: list[int] = []
        segments: list[int] = []
        for entry, segment in template:
            part = texts.get(entry, [entry])
            ids += part
            segments += [segment] * len(part)
        results.append((ids, segments))
    return results


def _fitted(first: list[int], second: list[int], room: int | None) -> tuple[list[int], list[int]]:
    """The shorter text gets up to half of the room, and the longer one the rest."""
    if room is None:
        return first, second
    if len(first) > len(second):
        second = second[: room // 2]
        return first[: room - len(second)], second
    first = first[: room // 2]
    return first, second[: room - len(first)]


def _room(limit: int | None, special_count: int) -> int | None:
    if limit is None:
        return None
    if limit <= special_count:
        raise ArgumentError(f"a limit of {limit} tokens leaves no room for text beside {special_count} special tokens")
    return limit - special_count


def _check_list(items: object, name: str) -> None:
    if isinstance(items, str | bytes) or not isinstance(items, Sequence):
        raise ArgumentError(f"{name} must be a list, not {type(items).__name__}")
