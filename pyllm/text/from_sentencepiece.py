"""Reads a vocabulary from SentencePiece's `tokenizer.model`, a protocol buffer of which few fields matter."""

import io
import struct
from collections import defaultdict
from pathlib import Path
from typing import Any

from pyllm.errors import UnsupportedError
from pyllm.text.from_gguf import TokenType, sentencepiece_vocabulary
from pyllm.text.vocabulary import Vocabulary, blaming

# Field numbers, from sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_ALGORITHM, _UNIGRAM, _BPE = 3, 1, 2
_CHARACTER_MAP, _ADD_SPACE, _COLLAPSE_SPACES = 2, 3, 4


def read_sentencepiece_model(path: Path) -> Vocabulary:
    """The vocabulary of a BPE model that leaves its text unnormalized, as language models' do."""
    with blaming(str(path)):
        model = _fields(path.read_bytes())
        entries = [_fields(entry) for entry in model[_PIECES]]
        if not entries:
            raise ValueError("it holds no tokens")
        trainer, normalizer = _fields(b"".join(model[_TRAINER])), _fields(b"".join(model[_NORMALIZER]))
        if (
            _last(trainer, _ALGORITHM, _UNIGRAM) != _BPE
            or _last(normalizer, _CHARACTER_MAP, b"")
            or _last(normalizer, _COLLAPSE_SPACES, True)
        ):
            raise UnsupportedError(
                f"{path} is not plain BPE without normalization; put the model's tokenizer.json beside it"
            )
        return sentencepiece_vocabulary(
            [_last(entry, _TEXT, b"").decode() for entry in entries],
            [_last(entry, _TYPE, TokenType.NORMAL) for entry in entries],
            [struct.unpack("<f", _last(entry, _SCORE, bytes(4)))[0] for entry in entries],
            bool(_last(normalizer, _ADD_SPACE, True)),
        )


def _last(fields: dict[int, list[Any]], number: int, default: Any) -> Any:
    return fields.get(number, [default])[-1]


def _fields(message: bytes) -> dict[int, list[Any]]:
    """A message's values by field number: integers for varints, bytes for the rest."""
    stream = io.BytesIO(message)

    def take(size: int) -> bytes:
        if size > len(message) - stream.tell():
            raise ValueError("it is cut short, or is not a SentencePiece model")
        return stream.read(size)

    def varint() -> int:
        value = 0
        for shift in range(0, 70, 7):
            (byte,) = take(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        return value

    fields: dict[int, list[Any]] = defaultdict(list)
    while stream.tell() < len(message):
        number, wire_type = divmod(varint(), 8)
        match wire_type:
            case 0:
                fields[number].append(varint())
            case 1 | 5:
                fields[number].append(take(8 if wire_type == 1 else 4))
            case 2:
                fields[number].append(take(varint()))
            case _:
                raise ValueError("it is not a SentencePiece model")
    return fields
