"""Reading small files, replacing files, and saying what a file is when it is not what it should be."""

import codecs
import errno
import json
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import Any, BinaryIO

from pyllm.errors import Error, ModelFileError

StrPath = str | os.PathLike[str]

MAX_TEXT_BYTES = 256 << 20
MAX_JSON_VALUES = 1 << 22

PICKLE_ADVICE = (
    "loading a pickle can run code, so convert it to safetensors first, with transformers: "
    "AutoModelForCausalLM.from_pretrained(folder).save_pretrained(new_folder)"
)

NOT_TEXT = "holds NUL characters, so it is not text, or is UTF-16 without its mark"

_WEB_PAGE = "is a web page, not the file itself; use the download link"
# No list of tokens and no template starts like these.
_TEXT_SIGNATURES = {
    rb"version https://git-lfs": "is a Git LFS pointer, not the file itself; run `git lfs pull`",
    rb"(?i)\s*<(!doctype html|html lang=|html>\s*<head)": _WEB_PAGE,
}
_SIGNATURES = _TEXT_SIGNATURES | {
    rb"\Z": "is empty; download it again",
    rb"\0{16}": "starts with zeros, as an unfinished download does; download it again",
    rb"(?i)\s*<(!doctype|html|head|\?xml|!--)": _WEB_PAGE,
    rb'Entry not found|Repository not found|Invalid username or|Access to model |\{"error":': (
        "holds a server's error message, not the file itself; check the link, and that you may download it"
    ),
    rb"lmgg|fmgg|tjgg|algg": "is in GGML, the format that GGUF replaced; download a GGUF version",
    rb"PK\x03\x04|\x80[\x02-\x05][\x8a\x95}c]": f"is a zip archive or a pickled checkpoint; {PICKLE_ADVICE}",
}


def quoted(path: StrPath) -> str:
    """A path as errors show it: on one line, and free of terminal escapes."""
    return repr(os.fspath(path))


def some_of(names: Sequence[str], shown: int = 1) -> str:
    """The first names, quoted, and how many more there are."""
    return ", ".join(map(repr, names[:shown])) + (f" and {len(names) - shown} more" if names[shown:] else "")


@contextmanager
def opened(path: Path, kind: type[Error] = ModelFileError) -> Iterator[BufferedReader]:
    """Opens a file for reading. The system's errors, while opening or reading, become errors of that `kind`."""
    if re.search(r"[\0\ud800-\udc7f\udd00-\udfff]", os.fspath(path)):  # The other surrogates stand for bytes.
        raise kind(f"{quoted(path)} cannot be the name of a file")
    try:
        # Opening a pipe would wait for ever.
        if path.exists() and not path.is_file():
            raise kind(f"{quoted(path)} is not a regular file")
        with path.open("rb") as file:
            yield file
    except FileNotFoundError:
        raise kind(f"file not found: {quoted(path)}") from None
    except OSError as error:
        raise kind(f"cannot read {quoted(path)}: {error.strerror}") from None


def wrong_content(path: Path, start: bytes, otherwise: str) -> ModelFileError:
    """The exception for a file that begins with `start`. It names the usual impostors, and else says `otherwise`."""
    return ModelFileError(f"{quoted(path)} {_cause(_SIGNATURES, start) or otherwise}")


def refuse_impostor(path: Path) -> None:
    """For a file that could hold any text, and so might be read as if it were right."""
    with opened(path) as file:
        if cause := _cause(_TEXT_SIGNATURES, file.read(256)):
            raise ModelFileError(f"{quoted(path)} {cause}")


def _cause(signatures: Mapping[bytes, str], start: bytes) -> str | None:
    if (encoding := json.detect_encoding(start)) in ("utf-8-sig", "utf-16"):
        start = start.decode(encoding, "replace").encode()
    return next((cause for signature, cause in signatures.items() if re.match(signature, start)), None)


def read_bytes(path: Path, limit: int) -> bytes:
    with opened(path) as file:
        if (size := os.fstat(file.fileno()).st_size) > limit:
            raise ModelFileError(f"{quoted(path)} has {size:,} bytes, and the limit for such a file is {limit:,}")
        return file.read()


def read_text(path: StrPath) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file, with no byte order mark and with every line ending as "\\n"."""
    data = read_bytes(Path(path), MAX_TEXT_BYTES)
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        name = codecs.lookup(error.encoding).name.upper()
        raise ModelFileError(f"{quoted(path)} is not valid {name} text at line {line}") from None


def is_too_much_json(text: str, limit: int = MAX_JSON_VALUES) -> bool:
    """A value takes 30 times as much memory as text, so they are counted first. Marks within strings count too."""
    return len(text) > limit and sum(map(text.count, ",:[{")) > limit


def read_json_text(path: StrPath, limit: int = MAX_JSON_VALUES) -> str:
    """The text of a file, if it is safe to parse as JSON."""
    if is_too_much_json(text := read_text(path), limit):
        raise ModelFileError(f"{quoted(path)} holds more than the limit of {limit:,} keys and values")
    return text


def read_json(path: StrPath) -> dict[str, Any]:
    """The object in a JSON file, in any encoding that `read_text` accepts."""
    text = read_json_text(path)
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        cause = f"is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}"
        raise wrong_content(Path(path), text[:64].encode(), cause) from None
    except (RecursionError, ValueError):
        raise ModelFileError(f"{quoted(path)} holds JSON that is nested too deeply, or a number too long") from None
    if not isinstance(value, dict):
        raise ModelFileError(f"{quoted(path)} must hold a JSON object, not a {type(value).__name__}")
    return value


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Opens a file that takes the place of `path` only once it is whole and on the disk. It raises `OSError`."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "it is not a regular file")
    aside = target.with_name(f".pyllm-{os.urandom(8).hex()}.partial")
    try:
        with aside.open("xb") as file:
            if target.exists():
                aside.chmod(stat.S_IMODE(target.stat().st_mode))
            yield file
            if not file.closed:  # Whoever closes it sees to this.
                file.flush()
                os.fsync(file.fileno())
        aside.replace(target)
    finally:
        with suppress(OSError):
            aside.unlink()
