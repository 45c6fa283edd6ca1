"""Reads a vocabulary from a SentencePiece model, a protocol buffer of which few fields matter."""

import io
import struct
from collections import defaultdict
from pathlib import Path
from typing import Any

from pyllm.errors import UnsupportedError
from pyllm.formats.files import read_bytes
from pyllm.text.from_gguf import TokenType, sentencepiece_vocabulary
from pyllm.text.vocabulary import Vocabulary

_MOST_BYTES = 32 << 20  # The largest are of 5 MB.

# Field numbers, from sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_ALGORITHM, _UNIGRAM, _BPE = 3, 1, 2
_SPACE_AS_SUFFIX, _BOS_PIECE, _EOS_PIECE = 24, 46, 47
_CHARACTER_MAP, _ADD_SPACE, _COLLAPSE_SPACES = 2, 3, 4


def read_sentencepiece_model(path: Path, *, fairseq_ids: bool = False) -> Vocabulary:
    """The vocabulary of a BPE or Unigram model. `fairseq_ids` numbers the tokens as XLM-RoBERTa does."""
    model = _fields(read_bytes(path, _MOST_BYTES))
    tokens = [
        (_last(entry, _TEXT, b"").decode(), _last(entry, _TYPE, TokenType.NORMAL), _score(entry))
        for entry in map(_fields, model[_PIECES])
    ]
    if not tokens:
        raise ValueError("it holds no tokens")
    if fairseq_ids:
        *first, mask = [(piece, TokenType.CONTROL, 0.0) for piece in ("<s>", "<pad>", "</s>", "<mask>")]
        tokens = [*first, ("<unk>", TokenType.UNKNOWN, 0.0), *tokens[3:], mask]
    trainer, normalizer = _fields(b"".join(model[_TRAINER])), _fields(b"".join(model[_NORMALIZER]))
    algorithm = _last(trainer, _ALGORITHM, _UNIGRAM)
    if algorithm not in (_UNIGRAM, _BPE) or _last(trainer, _SPACE_AS_SUFFIX, False):
        raise UnsupportedError(f"{path} is not plain BPE or Unigram; put the model's tokenizer.json beside it")

    pieces, types, scores = zip(*tokens, strict=True)
    vocabulary = sentencepiece_vocabulary(
        pieces,
        types,
        scores,
        unigram=algorithm == _UNIGRAM,
        add_space=bool(_last(normalizer, _ADD_SPACE, True)),
        collapse_spaces=bool(_last(normalizer, _COLLAPSE_SPACES, True)),
        character_map=_last(normalizer, _CHARACTER_MAP, b""),
    )
    for role, number, default in [("bos", _BOS_PIECE, b"<s>"), ("eos", _EOS_PIECE, b"</s>")]:
        if (piece := _last(trainer, number, default).decode()) in pieces:
            vocabulary.roles[role] = pieces.index(piece)
    vocabulary.prefix = vocabulary.ids_of("bos")
    return vocabulary


def _score(entry: dict[int, list[Any]]) -> float:
    return float(struct.unpack("<f", _last(entry, _SCORE, bytes(4)))[0])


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
