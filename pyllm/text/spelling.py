"""How each kind of vocabulary spells bytes in its tokens."""

import re

SPACE_MARK = "▁"

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# GPT-2's alphabet keeps Latin-1's visible characters and numbers the other bytes from U+0100.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_LETTER = {chr(byte): byte for byte in range(256) if byte not in _INVISIBLE}
_BYTE_OF_LETTER |= {chr(0x100 + index): byte for index, byte in enumerate(_INVISIBLE)}
_LETTER_OF_BYTE = {byte: letter for letter, byte in _BYTE_OF_LETTER.items()}


def literal(piece: str) -> bytes:
    """The token is its own text. A file's invalid UTF-8 arrives as escapes, and becomes its bytes again."""
    return piece.encode("utf-8", "surrogateescape")


def byte_level(piece: str) -> bytes:
    """One character of GPT-2's alphabet for each byte."""
    try:
        return bytes([_BYTE_OF_LETTER[letter] for letter in piece])
    except KeyError:
        return literal(piece)


def to_byte_level(data: bytes) -> str:
    """The inverse of `byte_level`."""
    return data.decode("latin-1").translate(_LETTER_OF_BYTE)


def sentencepiece(piece: str) -> bytes:
    """A mark for the space, and `<0xNN>` for a single byte."""
    if match := _BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(match[1])
    return literal(piece.replace(SPACE_MARK, " "))


def wordpiece(piece: str) -> bytes:
    """Every token starts a word, unless it starts with `##` or with a mark that ends a clause."""
    return literal(piece.removeprefix("##") if piece.startswith(("##", *".,?!")) else " " + piece)
